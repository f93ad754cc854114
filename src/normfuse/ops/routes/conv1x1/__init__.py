"""The routes that take in a linear layer or a 1x1 convolution."""
