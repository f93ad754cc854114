"""The benchmark: cases, timing and reports."""
