"""The route that takes the statistics in the product's epilogue, and leaves the rest to batch norm and cuBLAS."""
