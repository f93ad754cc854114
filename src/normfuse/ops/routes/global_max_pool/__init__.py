"""Batch norm, an activation and the maximum over all positions, with the activation never written to memory."""
