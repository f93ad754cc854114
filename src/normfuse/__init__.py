"""Fused GPU operators for PyTorch. `normfuse.fuse(model)` makes a stock model train faster."""

from normfuse.ops.batch_norm import batch_norm
from normfuse.ops.batch_norm.finalize import batch_norm_finalize

__version__ = "0.1.0"
