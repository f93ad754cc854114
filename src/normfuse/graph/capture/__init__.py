"""How `fuse` gets a model's graphs: what it puts on the model, and how that runs TorchDynamo."""
