"""The ways in which kernels run a chain. Each folder has a plan, its tuning rules and its device code."""
