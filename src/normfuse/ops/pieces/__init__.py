"""Runs what Inductor compiles."""
