"""Fused GPU operators for PyTorch. `normfuse.fuse(model)` makes a stock model train faster."""

from normfuse import nn, stored
from normfuse.functional import (
    Branch,
    add_layer_norm,
    add_rms_norm,
    batch_norm,
    batch_norm_max_pool,
    conv_batch_norm,
    group_norm,
    instance_norm,
    layer_norm,
    linear_batch_norm,
    residual_unit,
    rms_norm,
)
from normfuse.graph.capture.install import fuse, unfuse
from normfuse.graph.explain import explain
from normfuse.graph.report import Report
from normfuse.graph.status import status
from normfuse.ops.finalize import batch_norm_finalize
from normfuse.ops.small.leaky_relu.leaky_relu import leaky_relu
from normfuse.ops.small.normalize.normalize import gate_blend_normalize, normalize
from normfuse.ops.small.soft_margin.soft_margin import soft_margin_loss
from normfuse.runtime.switches import disabled
from normfuse.verification.verdict import Verdict
from normfuse.verification.verify import verify

stored.register_moved_types()

__version__ = "0.1.0"

__all__ = [
    "Branch",
    "Report",
    "Verdict",
    "add_layer_norm",
    "add_rms_norm",
    "batch_norm",
    "batch_norm_finalize",
    "batch_norm_max_pool",
    "conv_batch_norm",
    "disabled",
    "explain",
    "fuse",
    "gate_blend_normalize",
    "group_norm",
    "instance_norm",
    "layer_norm",
    "leaky_relu",
    "linear_batch_norm",
    "nn",
    "normalize",
    "residual_unit",
    "rms_norm",
    "soft_margin_loss",
    "status",
    "unfuse",
    "verify",
]
