"""The Gram route, which never stores the product. In eval mode it folds the running statistics into the epilogue."""
