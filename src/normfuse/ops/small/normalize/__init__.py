"""L2 normalization, with or without a gated blend."""
