"""What the passes know about a graph and its nodes."""
