"""Takes a norm's neighbours into its chain."""
