"""The operators that are not chains."""
