"""Layer norm, RMS norm, and chains with no norm: what works along the last dimension."""
