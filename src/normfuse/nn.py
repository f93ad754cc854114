"""Thin modules over the fused operators."""

from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from normfuse.ops import activations
from normfuse.ops.batch_norm import chain
from normfuse.ops.batch_norm.twin import add_and_activate
from normfuse.runtime import torch_private

__all__ = ["BatchNormAct"]

_DIMENSIONS = {nn.BatchNorm1d: (2, 3), nn.BatchNorm2d: (4,), nn.BatchNorm3d: (5,)}


class BatchNormAct(nn.Module):
    """`activation(bn(input) + residual)`, fused.

    `bn` is a stock batch norm module. It stays a child, so that code which looks for batch norms finds it. If it has
    hooks or a `forward` of its own it is called as it is, and the rest follows unfused.
    """

    def __init__(self, bn: nn.Module, activation: str | None = None, *, negative_slope: float = 0.01) -> None:
        super().__init__()
        if not torch_private.is_batch_norm(bn):
            raise TypeError(f"bn is a {type(bn).__name__}, but must be a batch norm module of torch.nn")
        activations.check(activation)
        self.bn = bn
        self.activation = activation
        self.negative_slope = negative_slope

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        bn: Any = self.bn
        if not _is_stock(bn):
            return add_and_activate(bn(input), residual, self.activation, self.negative_slope)
        dimensions = _DIMENSIONS.get(type(bn))
        if dimensions and isinstance(input, Tensor) and input.dim() not in dimensions:
            raise ValueError(f"expected {' or '.join(f'{n}D' for n in dimensions)} input (got {input.dim()}D input)")
        tracks = bn.training and bn.track_running_stats
        counter = bn.num_batches_tracked if tracks else None
        momentum = bn.momentum
        if momentum is None:
            momentum = 0.0 if counter is None else 1 / (int(counter) + 1)
        mean, variance = (bn.running_mean, bn.running_var) if tracks or not bn.training else (None, None)
        training = bn.training or (mean is None and variance is None)
        arguments = (input, mean, variance, bn.weight, bn.bias, training, momentum, bn.eps)
        return chain(*arguments, residual, self.activation, self.negative_slope, counter, group=_process_group(bn))

    def extra_repr(self) -> str:
        slope = f", negative_slope={self.negative_slope}" if self.activation == "leaky_relu" else ""
        return f"activation={self.activation!r}{slope}"


def _is_stock(bn: nn.Module) -> bool:
    """Whether calling `bn` would do no more than `F.batch_norm`. Lazy modules initialize in a hook."""
    forward = type(bn).forward
    return (
        forward is nn.BatchNorm2d.forward or forward is nn.SyncBatchNorm.forward
    ) and not torch_private.has_own_hooks(bn)


def _process_group(bn: nn.Module) -> Any:
    if isinstance(bn, nn.SyncBatchNorm) and bn.training and dist.is_available() and dist.is_initialized():
        return bn.process_group or dist.group.WORLD
    return None
