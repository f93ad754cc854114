"""Everything that normfuse uses of PyTorch and Triton beyond their documented interfaces."""
