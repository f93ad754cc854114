"""What lets a region choose its tensors' strides, dtypes and channel counts. Only `fuse` calls these."""
