"""`fuse`, `unfuse`, `explain`, `status` and the torch.compile backend. TorchDynamo is imported on first use."""
