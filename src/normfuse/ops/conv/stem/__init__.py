"""A network's first convolution."""
