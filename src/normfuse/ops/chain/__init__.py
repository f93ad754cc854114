"""The fused chain: `[convolution] -> norm -> [+ residual] -> [activation] -> [pool]`, and what runs it."""
