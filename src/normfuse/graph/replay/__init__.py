"""Records a captured graph's forward and backward pass as CUDA graphs, and replays them while the step is CPU-bound."""
