"""Tensors' strides, dtypes and channel counts: how to read them, keep them and change them."""
