"""`fuse`, `unfuse` and `explain`. TorchDynamo is imported on first use."""
