"""Thin modules over the fused operators."""

import functools
from typing import Any

from torch import Tensor, nn

from normfuse.ops import activations, product
from normfuse.ops.batch_norm.module import as_module, is_cumulative, norm_arguments, process_group
from normfuse.ops.batch_norm.twin import add_and_activate
from normfuse.ops.leaky_relu import leaky_relu
from normfuse.ops.normalize import check_eps_mode, gate_blend_normalize, normalize
from normfuse.ops.product.unit import unit
from normfuse.ops.soft_margin import check_reduction, soft_margin_loss
from normfuse.runtime import torch_private

__all__ = [
    "BatchNormAct",
    "ConvBatchNorm",
    "GateBlendNormalize",
    "LeakyReLU",
    "LinearBatchNorm",
    "Normalize",
    "ResidualUnit",
    "SoftMarginLoss",
]

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


class _Activated(nn.Module):
    def __init__(self, activation: str | None, negative_slope: float, **children: nn.Module) -> None:
        super().__init__()
        activations.check(activation)
        for name, child in children.items():
            kind = name.rpartition("_")[2]
            if kind == "bn" and not torch_private.is_batch_norm(child):
                raise TypeError(f"{name} is a {type(child).__name__}, but must be a batch norm module of torch.nn")
            if kind != "bn" and not isinstance(child, nn.Linear if kind == "linear" else _CONVOLUTIONS):
                needs = "Linear" if kind == "linear" else "Conv1d, Conv2d or Conv3d"
                raise TypeError(f"{name} is a {type(child).__name__}, but must be a {needs}")
            self.add_module(name, child)
        self.activation = activation
        self.negative_slope = negative_slope

    def _normalize(self, bn: Any, input: Tensor, residual: Tensor | None) -> Tensor:
        if not _is_stock(bn):
            return add_and_activate(bn(input), residual, self.activation, self.negative_slope)
        return as_module(bn, input, residual, self.activation, self.negative_slope)

    def _multiply_and_normalize(self, layer: Any, bn: Any, input: Tensor, residual: Tensor | None) -> Tensor:
        factors = _product_arguments(layer, input)
        if factors is None or not _is_stock(bn):
            return self._normalize(bn, layer(input), residual)
        run = functools.partial(product.chain, *factors)
        return as_module(bn, input, residual, self.activation, self.negative_slope, run)

    def extra_repr(self) -> str:
        slope = f", negative_slope={self.negative_slope}" if self.activation == "leaky_relu" else ""
        return f"activation={self.activation!r}{slope}"


class BatchNormAct(_Activated):
    """`activation(bn(input) + residual)`, fused.

    `bn` is a stock batch norm module. It stays a child, so that code which looks for batch norms finds it. If it has
    hooks or a `forward` of its own it is called as it is, and the rest follows unfused.
    """

    def __init__(self, bn: nn.Module, activation: str | None = None, *, negative_slope: float = 0.01) -> None:
        super().__init__(activation, negative_slope, bn=bn)

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        return self._normalize(self.bn, input, residual)


class LinearBatchNorm(_Activated):
    """`activation(bn(linear(input)) + residual)`, fused. Both children are treated as `BatchNormAct` treats its one."""

    def __init__(
        self, linear: nn.Module, bn: nn.Module, activation: str | None = None, *, negative_slope: float = 0.01
    ) -> None:
        super().__init__(activation, negative_slope, linear=linear, bn=bn)

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        return self._multiply_and_normalize(self.linear, self.bn, input, residual)


class ConvBatchNorm(_Activated):
    """`activation(bn(conv(input)) + residual)`, fused. Both children are treated as `BatchNormAct` treats its one."""

    def __init__(
        self, conv: nn.Module, bn: nn.Module, activation: str | None = None, *, negative_slope: float = 0.01
    ) -> None:
        super().__init__(activation, negative_slope, conv=conv, bn=bn)

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        return self._multiply_and_normalize(self.conv, self.bn, input, residual)


class ResidualUnit(_Activated):
    """`activation(bn(conv(input)) + shortcut_bn(shortcut_conv(shortcut_input)))`, fused."""

    def __init__(
        self,
        conv: nn.Module,
        bn: nn.Module,
        shortcut_conv: nn.Module,
        shortcut_bn: nn.Module,
        activation: str | None = None,
        *,
        negative_slope: float = 0.01,
    ) -> None:
        super().__init__(
            activation, negative_slope, conv=conv, bn=bn, shortcut_conv=shortcut_conv, shortcut_bn=shortcut_bn
        )

    def forward(self, input: Tensor, shortcut_input: Tensor | None = None) -> Tensor:
        """Without a `shortcut_input`, both branches read `input`."""
        branches: Any = (
            (self.conv, self.bn, input),
            (self.shortcut_conv, self.shortcut_bn, input if shortcut_input is None else shortcut_input),
        )
        sides = []
        for conv, bn, x in branches:
            factors = _product_arguments(conv, x)
            if factors is None or not _is_stock(bn) or is_cumulative(bn) or process_group(bn) is not None:
                return self._one_by_one(*branches[0], *branches[1])
            arguments, counter = norm_arguments(bn, x)
            sides.append((*factors, x, *arguments, counter))
        return unit(sides[0], sides[1], self.activation, self.negative_slope)

    def _one_by_one(self, conv: Any, bn: Any, x: Tensor, shortcut_conv: Any, shortcut_bn: Any, z: Tensor) -> Tensor:
        main = as_module(bn, conv(x)) if _is_stock(bn) else bn(conv(x))
        return self._normalize(shortcut_bn, shortcut_conv(z), main)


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


def _product_arguments(layer: Any, input: Tensor) -> tuple[Any, Any, Any] | None:
    """The matrix, offset and geometry of a stock layer, or None if it must be called as it is."""
    if type(layer) not in (nn.Linear, *_CONVOLUTIONS) or _is_customized(layer):
        return None
    if type(layer) is nn.Linear:
        return (layer.weight, layer.bias, None) if isinstance(input, Tensor) and input.dim() == 2 else None
    if layer.padding_mode != "zeros" or not isinstance(input, Tensor) or input.dim() != layer.weight.dim():
        return None
    return layer.weight, layer.bias, (layer.stride, layer.padding, layer.dilation, layer.groups)


def _is_stock(bn: nn.Module) -> bool:
    """Whether calling `bn` would do no more than `F.batch_norm`. Lazy modules initialize in a hook."""
    return type(bn).forward in (nn.BatchNorm2d.forward, nn.SyncBatchNorm.forward) and not _is_customized(bn)


def _is_customized(module: nn.Module) -> bool:
    return "forward" in vars(module) or torch_private.has_hooks(module)
