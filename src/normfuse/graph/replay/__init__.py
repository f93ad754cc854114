"""Spares the CPU a graph's Python, by CUDA graphs or by launch lists, where calls of one kind repeat."""
