"""Chooses strides, dtypes and channel counts inside a graph. Whatever can see a tensor gets it as in eager."""
