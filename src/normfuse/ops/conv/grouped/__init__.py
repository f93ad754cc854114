"""Groups of a width that is no power of two."""
