"""Rewrites of a captured graph. `pipeline.py` has their order."""
