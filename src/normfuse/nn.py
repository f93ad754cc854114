"""Thin modules over the fused operators."""

from typing import Any

from torch import Tensor, nn

from normfuse import functional
from normfuse.ops import activations
from normfuse.ops.chain import dispatch
from normfuse.ops.chain.modules import STOCK_FORWARDS, is_special, read_norm
from normfuse.ops.chain.operands import Operands
from normfuse.ops.chain.spec import ChainSpec, Conv
from normfuse.ops.small.leaky_relu.leaky_relu import leaky_relu
from normfuse.ops.small.normalize.normalize import check_eps_mode, gate_blend_normalize, normalize
from normfuse.ops.small.soft_margin.plan import check_reduction
from normfuse.ops.small.soft_margin.soft_margin import soft_margin_loss
from normfuse.runtime.compat.modules import has_hooks, is_batch_norm, is_instance_norm

__all__ = [
    "BatchNormAct",
    "ConvBatchNorm",
    "GateBlendNormalize",
    "GroupNormAct",
    "InstanceNormAct",
    "LayerNormAct",
    "LeakyReLU",
    "LinearBatchNorm",
    "Normalize",
    "RMSNormAct",
    "ResidualUnit",
    "SoftMarginLoss",
]

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_INSTANCE_RANKS = {nn.InstanceNorm1d: 3, nn.InstanceNorm2d: 4, nn.InstanceNorm3d: 5}


class _Activated(nn.Module):
    def __init__(self, activation: str | None, negative_slope: float, **children: nn.Module) -> None:
        super().__init__()
        activations.check(activation)
        for name, child in children.items():
            kind = name.rpartition("_")[2]
            if kind == "bn" and not is_batch_norm(child):
                raise TypeError(f"{name} is a {type(child).__name__}, but must be a batch norm module of torch.nn")
            if kind in ("linear", "conv") and not isinstance(child, nn.Linear if kind == "linear" else _CONVOLUTIONS):
                needs = "Linear" if kind == "linear" else "Conv1d, Conv2d or Conv3d"
                raise TypeError(f"{name} is a {type(child).__name__}, but must be a {needs}")
            self.add_module(name, child)
        self.activation = activation
        self.negative_slope = negative_slope

    def _run(self, layer: Any, bn: Any, input: Tensor, residual: Tensor | None) -> Tensor:
        if not _is_stock(bn):
            return self._unfused(bn(input if layer is None else layer(input)), residual)
        spec, t = _read_chain(layer, bn, input)
        spec = spec._replace(residual=residual is not None, activation=self.activation)
        return dispatch.run(spec, t._replace(residual=residual, slope=self.negative_slope))

    def _unfused(self, y: Tensor, residual: Tensor | None) -> Tensor:
        return activations.reference(y if residual is None else y + residual, self.activation, self.negative_slope)

    def _ending(self, residual: Tensor | None) -> dict[str, Any]:
        return {"residual": residual, "activation": self.activation, "negative_slope": self.negative_slope}

    def extra_repr(self) -> str:
        has_slope = self.activation is not None and activations.ACTIVATIONS[self.activation].has_slope
        slope = f", negative_slope={self.negative_slope}" * has_slope
        return f"activation={self.activation!r}{slope}"


class BatchNormAct(_Activated):
    """`activation(bn(input) + residual)`, fused.

    `bn` is a stock batch norm module. It stays a child, so that code which looks for batch norms finds it. If it has
    hooks or a `forward` of its own it is called as it is, and the rest follows unfused.
    """

    def __init__(self, bn: nn.Module, activation: str | None = None, *, negative_slope: float = 0.01) -> None:
        super().__init__(activation, negative_slope, bn=bn)

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        return self._run(None, self.bn, input, residual)


class GroupNormAct(_Activated):
    """`activation(norm(input) + residual)` for a stock `GroupNorm`, which is treated as `BatchNormAct` treats `bn`."""

    def __init__(self, norm: nn.Module, activation: str | None = None, *, negative_slope: float = 0.01) -> None:
        if not isinstance(norm, nn.GroupNorm):
            raise TypeError(f"norm is a {type(norm).__name__}, but must be a GroupNorm")
        super().__init__(activation, negative_slope, norm=norm)

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        norm: Any = self.norm
        if type(norm).forward is not nn.GroupNorm.forward or _is_customized(norm):
            return self._unfused(norm(input), residual)
        return functional.group_norm(input, norm.num_groups, norm.weight, norm.bias, norm.eps, **self._ending(residual))


class InstanceNormAct(_Activated):
    """The same for a stock `InstanceNorm1d`, `InstanceNorm2d` or `InstanceNorm3d`."""

    def __init__(self, norm: nn.Module, activation: str | None = None, *, negative_slope: float = 0.01) -> None:
        if not is_instance_norm(norm):
            raise TypeError(f"norm is a {type(norm).__name__}, but must be an instance norm module of torch.nn")
        super().__init__(activation, negative_slope, norm=norm)

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        norm: Any = self.norm
        batched = isinstance(input, Tensor) and input.dim() == _INSTANCE_RANKS.get(type(norm))
        if not batched or input.shape[1] != norm.num_features or _is_customized(norm):
            return self._unfused(norm(input), residual)
        state = (norm.running_mean, norm.running_var, norm.weight, norm.bias)
        own_statistics, momentum = norm.training or not norm.track_running_stats, norm.momentum or 0.0
        return functional.instance_norm(input, *state, own_statistics, momentum, norm.eps, **self._ending(residual))


class LayerNormAct(_Activated):
    """`activation(norm(input))` for a stock `LayerNorm`, which is treated as `BatchNormAct` treats `bn`."""

    def __init__(self, norm: nn.Module, activation: str | None = None, *, negative_slope: float = 0.01) -> None:
        if not isinstance(norm, nn.LayerNorm):
            raise TypeError(f"norm is a {type(norm).__name__}, but must be a LayerNorm")
        super().__init__(activation, negative_slope, norm=norm)

    def forward(self, input: Tensor) -> Tensor:
        norm: Any = self.norm
        if type(norm).forward is not nn.LayerNorm.forward or _is_customized(norm):
            return self._unfused(norm(input), None)
        arguments = (norm.normalized_shape, norm.weight, norm.bias, norm.eps)
        return functional.layer_norm(input, *arguments, activation=self.activation, negative_slope=self.negative_slope)


class RMSNormAct(_Activated):
    """The same for a stock `RMSNorm`."""

    def __init__(self, norm: nn.Module, activation: str | None = None, *, negative_slope: float = 0.01) -> None:
        if not isinstance(norm, nn.RMSNorm):
            raise TypeError(f"norm is a {type(norm).__name__}, but must be an RMSNorm")
        super().__init__(activation, negative_slope, norm=norm)

    def forward(self, input: Tensor) -> Tensor:
        norm: Any = self.norm
        if type(norm).forward is not nn.RMSNorm.forward or _is_customized(norm):
            return self._unfused(norm(input), None)
        arguments = (norm.normalized_shape, norm.weight, norm.eps)
        return functional.rms_norm(input, *arguments, activation=self.activation, negative_slope=self.negative_slope)


class LinearBatchNorm(_Activated):
    """`activation(bn(linear(input)) + residual)`, fused. Both children are treated as `BatchNormAct` treats its one."""

    def __init__(
        self, linear: nn.Module, bn: nn.Module, activation: str | None = None, *, negative_slope: float = 0.01
    ) -> None:
        super().__init__(activation, negative_slope, linear=linear, bn=bn)

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        return self._run(self.linear, self.bn, input, residual)


class ConvBatchNorm(_Activated):
    """`activation(bn(conv(input)) + residual)`, fused. Both children are treated as `BatchNormAct` treats its one."""

    def __init__(
        self, conv: nn.Module, bn: nn.Module, activation: str | None = None, *, negative_slope: float = 0.01
    ) -> None:
        super().__init__(activation, negative_slope, conv=conv, bn=bn)

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        return self._run(self.conv, self.bn, input, residual)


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
        other = input if shortcut_input is None else shortcut_input
        if not (_is_stock(self.bn) and _is_stock(self.shortcut_bn)):
            return self._run(self.shortcut_conv, self.shortcut_bn, other, self.bn(self.conv(input)))  # type: ignore[operator]
        spec, t = _read_chain(self.conv, self.bn, input)
        if any(is_special(bn) for bn in (self.bn, self.shortcut_bn)):
            return self._run(self.shortcut_conv, self.shortcut_bn, other, dispatch.run(spec, t))
        shortcut, shortcut_t = _read_chain(self.shortcut_conv, self.shortcut_bn, other)
        spec = spec._replace(residual=True, activation=self.activation, shortcut=shortcut)
        return dispatch.run(spec, t._replace(slope=self.negative_slope), shortcut_t)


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


def _read_chain(layer: Any, bn: Any, input: Tensor) -> tuple[ChainSpec, Operands]:
    """`bn(layer(input))`. A layer that is not stock, or that gets odd input, is called now as it is."""
    stock = type(layer) in (nn.Linear, *_CONVOLUTIONS) and not _is_customized(layer)
    if stock and isinstance(input, Tensor) and input.dim() == layer.weight.dim():
        linear = type(layer) is nn.Linear
        if linear or layer.padding_mode == "zeros":
            conv = Conv("linear") if linear else Conv("conv", layer.stride, layer.padding, layer.dilation, layer.groups)
            norm, t = read_norm(bn, input)
            return ChainSpec(norm, conv), t._replace(conv_weight=layer.weight, conv_bias=layer.bias)
    norm, t = read_norm(bn, input if layer is None else layer(input))
    return ChainSpec(norm), t


def _is_stock(bn: Any) -> bool:
    """Whether calling `bn` would do no more than `F.batch_norm`. Lazy modules initialize in a hook."""
    return type(bn).forward in STOCK_FORWARDS and not _is_customized(bn)


def _is_customized(module: nn.Module) -> bool:
    return "forward" in vars(module) or has_hooks(module)
