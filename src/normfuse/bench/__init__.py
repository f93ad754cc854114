"""The benchmark: cases, timing and reports."""


class BenchError(Exception):
    """A fault that the command line reports in one line."""
