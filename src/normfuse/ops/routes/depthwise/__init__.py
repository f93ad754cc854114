"""The route that runs a depthwise convolution, and takes batch norm's statistics in its epilogue."""
