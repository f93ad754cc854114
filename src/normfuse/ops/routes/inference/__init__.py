"""Convolutions that need no gradient, with their bias, eval-mode norm, residual and activation in the epilogue."""
