"""Brings every spelling of an operator to one form."""
