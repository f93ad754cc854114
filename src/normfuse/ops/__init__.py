"""The operators, a folder for each family."""
