"""Thin modules over the fused operators."""

from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from normfuse.ops import activations
from normfuse.ops.batch_norm import chain
from normfuse.ops.batch_norm.twin import add_and_activate
from normfuse.ops.leaky_relu import leaky_relu
from normfuse.ops.normalize import check_eps_mode, gate_blend_normalize, normalize
from normfuse.ops.soft_margin import check_reduction, soft_margin_loss
from normfuse.runtime import torch_private

__all__ = ["BatchNormAct", "GateBlendNormalize", "LeakyReLU", "Normalize", "SoftMarginLoss"]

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


class GateBlendNormalize(nn.Module):
    """`normfuse.gate_blend_normalize` as a module."""

    def __init__(self, dim: int = -1, eps: float = 1e-12, *, eps_mode: str = "add") -> None:
        super().__init__()
        check_eps_mode(eps_mode)
        self.dim, self.eps, self.eps_mode = dim, eps, eps_mode

    def forward(self, a: Tensor, b: Tensor, gate: Tensor | float) -> Tensor:
        return gate_blend_normalize(a, b, gate, self.dim, self.eps, eps_mode=self.eps_mode)

    def extra_repr(self) -> str:
        return f"dim={self.dim}, eps={self.eps}, eps_mode={self.eps_mode!r}"


class Normalize(nn.Module):
    """`normfuse.normalize` as a module."""

    def __init__(self, p: float = 2.0, dim: int = 1, eps: float = 1e-12) -> None:
        super().__init__()
        self.p, self.dim, self.eps = p, dim, eps

    def forward(self, input: Tensor) -> Tensor:
        return normalize(input, self.p, self.dim, self.eps)

    def extra_repr(self) -> str:
        return f"p={self.p}, dim={self.dim}, eps={self.eps}"


class LeakyReLU(nn.LeakyReLU):
    """`torch.nn.LeakyReLU` on `normfuse.leaky_relu`."""

    def forward(self, input: Tensor) -> Tensor:
        return leaky_relu(input, self.negative_slope, self.inplace)


class SoftMarginLoss(nn.Module):
    """`normfuse.soft_margin_loss` as a module."""

    def __init__(self, reduction: str = "mean") -> None:
        super().__init__()
        check_reduction(reduction)
        self.reduction = reduction

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return soft_margin_loss(input, target, reduction=self.reduction)

    def extra_repr(self) -> str:
        return f"reduction={self.reduction!r}"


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
