"""Dynamo does not run Python, but imitates it. These say where that is exact, and `compat/watch.py` enforces them."""
