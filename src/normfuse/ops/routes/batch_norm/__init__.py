"""Batch norm with its residual and activation. Other routes build on it."""
