"""The soft margin loss."""
