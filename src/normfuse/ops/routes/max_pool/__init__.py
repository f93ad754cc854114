"""Batch norm, an activation and a 2-D max-pool, with the activation never written to memory."""
