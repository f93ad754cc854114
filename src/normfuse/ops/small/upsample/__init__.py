"""Bilinear and trilinear upsampling in channels-last."""
