"""Copies convolutions' weights into the layout and dtype that cuDNN reads."""
