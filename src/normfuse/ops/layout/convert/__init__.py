"""Changes an activation's layout and dtype."""
