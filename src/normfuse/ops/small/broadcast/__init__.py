"""Squeeze and excite."""
