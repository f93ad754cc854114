"""Pickles of earlier releases name `unit.Branch` in this package."""
