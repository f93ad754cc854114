"""Leaky ReLU."""
