"""The route that runs a narrow convolution with its moments, and then batch norm."""
