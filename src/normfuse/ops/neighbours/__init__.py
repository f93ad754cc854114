"""What stands next to a chain, and that PyTorch runs slowly. Only the passes call these."""
