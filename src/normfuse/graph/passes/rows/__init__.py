"""Finds the chains along rows: layer norm, RMS norm, and the sums and biases around a transformer's products."""
