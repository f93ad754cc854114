"""Finds what Inductor compiles."""
