"""Convolutions in forms that run faster than the model's own."""
