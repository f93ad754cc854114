"""Launch lists: the calls of a graph that is not replayed, as straight-line code."""
