"""Narrow and grouped convolutions, whose filter stays on chip."""
