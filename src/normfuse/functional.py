"""The public functions that are chains. Each only describes its call to the dispatcher."""

import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normfuse.ops.chain import checks, dispatch, ranks
from normfuse.ops.chain.norms import Norm
from normfuse.ops.chain.operands import Operands
from normfuse.ops.chain.spec import ChainSpec, Conv, Pool, literal
from normfuse.ops.shared.checks import autocasts, floating, real, tensor
from normfuse.runtime.compat.modes import AUTOCAST_WIDENS_RMS_NORM
from normfuse.runtime.plans import accumulator

Shape = int | Sequence[int]


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
    activation: str | None = None,
    negative_slope: float = 0.01,
    process_group: Any = None,
) -> Tensor:
    """`activation(F.batch_norm(...) + residual)`, fused.

    Args:
        input, running_mean, running_var, weight, bias, training, momentum, eps: as for `F.batch_norm`.
        residual: added before the activation. It broadcasts and promotes as `+` does.
        activation: None, or a name such as "relu", "leaky_relu" or "silu". An unknown one's error lists them all.
        negative_slope: the slope of "leaky_relu".
        process_group: in training, take the statistics over the data of all ranks of this group.
    """
    t = Operands(
        input, None, None, weight, bias, residual, running_mean, running_var, None, momentum, eps, negative_slope
    )
    return _run(t, training, activation, process_group)


def linear_batch_norm(
    input: Tensor,
    linear_weight: Tensor,
    linear_bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
    activation: str | None = None,
    negative_slope: float = 0.01,
    process_group: Any = None,
) -> Tensor:
    """`batch_norm(F.linear(input, linear_weight, linear_bias), ...)` for 2-D input, fused."""
    tensors = (input, linear_weight, linear_bias, weight, bias, residual, running_mean, running_var)
    t = Operands(*tensors, momentum=momentum, eps=eps, slope=negative_slope)
    return _run(t, training, activation, process_group, conv=Conv("linear"))


def conv_batch_norm(
    input: Tensor,
    conv_weight: Tensor,
    conv_bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    stride: int | tuple[int, ...] = 1,
    padding: int | tuple[int, ...] | str = 0,
    dilation: int | tuple[int, ...] = 1,
    groups: int = 1,
    residual: Tensor | None = None,
    activation: str | None = None,
    negative_slope: float = 0.01,
    process_group: Any = None,
) -> Tensor:
    """`batch_norm(F.convNd(...), ...)` for N = 1, 2 or 3. Channels-last 1x1, depthwise and narrow ones can be fused."""
    tensors = (input, conv_weight, conv_bias, weight, bias, residual, running_mean, running_var)
    t = Operands(*tensors, momentum=momentum, eps=eps, slope=negative_slope)
    return _run(
        t, training, activation, process_group, conv=Conv("conv", *literal((stride, padding, dilation, groups)))
    )


def batch_norm_max_pool(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    kernel_size: int | tuple[int, int],
    stride: int | tuple[int, int] | None = None,
    padding: int | tuple[int, int] = 0,
    dilation: int | tuple[int, int] = 1,
    ceil_mode: bool = False,
    activation: str | None = None,
    negative_slope: float = 0.01,
) -> Tensor:
    """`F.max_pool2d(batch_norm(..., activation=activation), ...)`. The pooling is fused for channels-last input."""
    t = Operands(input, None, None, weight, bias, None, running_mean, running_var, None, momentum, eps, negative_slope)
    return _run(t, training, activation, pool=Pool(*literal((kernel_size, stride, padding, dilation, ceil_mode))))


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
    activation: str | None = None,
    negative_slope: float = 0.01,
) -> Tensor:
    """`activation(F.group_norm(...) + residual)`, fused. The output has the input's memory format.

    The keyword arguments are those of `batch_norm`. Half-precision input may have float32 parameters.
    """
    float32_out = autocasts(input) and input.device.type != "cpu" and input.dtype != torch.float64
    norm = Norm("group", True, groups=checks.as_groups(num_groups), float32_out=float32_out)
    t = Operands(input, weight=weight, bias=bias, residual=residual, eps=eps, slope=negative_slope)
    return dispatch.run(ChainSpec(norm, None, residual is not None, activation, keeps_order=True), t)


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
    activation: str | None = None,
    negative_slope: float = 0.01,
) -> Tensor:
    """`activation(F.instance_norm(...) + residual)`, fused. The output has the input's memory format.

    The keyword arguments are those of `batch_norm`.
    """
    t = Operands(
        input, None, None, weight, bias, residual, running_mean, running_var, None, momentum, eps, negative_slope
    )
    norm = Norm("instance", checks.as_training(use_input_stats, "use_input_stats"))
    return dispatch.run(ChainSpec(norm, None, residual is not None, activation, keeps_order=True), t)


def _run(
    t: Operands, training: Any, activation: Any, group: Any = None, conv: Conv | None = None, pool: Pool | None = None
) -> Tensor:
    synchronized = group is not None and ranks.world_size(group, training) > 1
    norm = Norm("batch", checks.as_training(training), False, synchronized)
    spec = ChainSpec(norm, conv, t.residual is not None, activation, pool)
    return dispatch.run(spec, t._replace(group=group) if synchronized else t)


class Branch(NamedTuple):
    """One branch of `residual_unit`: the arguments of `conv_batch_norm`. A 2-D `conv_weight` is a linear layer's."""

    input: Tensor
    conv_weight: Tensor
    conv_bias: Tensor | None
    running_mean: Tensor | None
    running_var: Tensor | None
    weight: Tensor | None = None
    bias: Tensor | None = None
    training: bool = False
    momentum: float = 0.1
    eps: float = 1e-5
    stride: int | tuple[int, ...] = 1
    padding: int | tuple[int, ...] | str = 0
    dilation: int | tuple[int, ...] = 1
    groups: int = 1


def residual_unit(
    main: Branch, shortcut: Branch, *, activation: str | None = None, negative_slope: float = 0.01
) -> Tensor:
    """`activation(conv_batch_norm(*main) + conv_batch_norm(*shortcut))`: a block's end with a projection shortcut."""
    (spec, t), (shortcut_spec, shortcut_t) = _read_branch("main", main), _read_branch("shortcut", shortcut)
    spec = spec._replace(residual=True, activation=activation, shortcut=shortcut_spec)
    return dispatch.run(spec, t._replace(slope=negative_slope), shortcut_t)


def _read_branch(name: str, b: Branch) -> tuple[ChainSpec, Operands]:
    if not isinstance(b, Branch):
        raise TypeError(f"{name} is a {type(b).__name__}, but must be a normfuse.Branch")
    linear = isinstance(b.conv_weight, Tensor) and b.conv_weight.dim() == 2
    geometry = literal((b.stride, b.padding, b.dilation, b.groups))
    if linear and geometry != (1, 0, 1, 1):
        raise ValueError(f"{name} has a 2-D conv_weight, so it takes no stride, padding, dilation or groups")
    tensors = (b.input, b.conv_weight, b.conv_bias, b.weight, b.bias, None, b.running_mean, b.running_var)
    spec = ChainSpec(Norm("batch", checks.as_training(b.training)), Conv("linear" if linear else "conv", *geometry))
    return spec, Operands(*tensors, momentum=b.momentum, eps=b.eps)


def layer_norm(
    input: Tensor,
    normalized_shape: Shape,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    activation: str | None = None,
    negative_slope: float = 0.01,
) -> Tensor:
    """`activation(F.layer_norm(...))`, fused. Half-precision input may have float32 parameters."""
    t = Operands(input, weight=weight, bias=bias, eps=eps, slope=negative_slope)
    return _run_rows("layer", t, normalized_shape, activation)


def rms_norm(
    input: Tensor,
    normalized_shape: Shape,
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    activation: str | None = None,
    negative_slope: float = 0.01,
) -> Tensor:
    """`activation(F.rms_norm(...))`, fused."""
    t = Operands(input, weight=weight, eps=eps, slope=negative_slope)
    return _run_rows("rms", t, normalized_shape, activation)


def add_layer_norm(
    input: Tensor,
    residual: Tensor,
    normalized_shape: Shape,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> tuple[Tensor, Tensor]:
    """The layer norm of `input + residual`, and that sum. Both have gradients."""
    return _run_added("layer", Operands(input, weight=weight, bias=bias, eps=eps, stream=residual), normalized_shape)


def add_rms_norm(
    input: Tensor, residual: Tensor, normalized_shape: Shape, weight: Tensor | None = None, eps: float | None = None
) -> tuple[Tensor, Tensor]:
    """The RMS norm of `input + residual`, and that sum. Both have gradients."""
    return _run_added("rms", Operands(input, weight=weight, eps=eps, stream=residual), normalized_shape)


def _run_added(kind: str, t: Operands, shape: Shape) -> tuple[Tensor, Tensor]:
    x, stream = t.x, t.stream
    real("input", x)
    real("residual", stream)
    are_alike = (x.shape, x.device) == (stream.shape, stream.device) and x.is_contiguous() and stream.is_contiguous()
    if are_alike and x.is_floating_point() and stream.is_floating_point():
        return _run_rows(kind, t, shape, None)
    checks.check_residual(x, stream)
    total = x + stream
    return _run_rows(kind, t._replace(x=total, stream=None), shape, None), total


def _run_rows(kind: str, t: Operands, given: Shape, activation: str | None) -> Any:
    floating("input", x := t.x)
    shape, adds = _checked_shape(given, t), t.stream is not None
    dtype = torch.promote_types(x.dtype, t.stream.dtype) if adds else x.dtype
    widens = (kind == "layer" or AUTOCAST_WIDENS_RMS_NORM) and autocasts(x) and x.device.type != "cpu"
    norm = Norm(kind, True, float32_out=widens and dtype != torch.float64)
    spec = ChainSpec(norm, activation=activation, stream="right" if adds else None, returns_sum=adds)
    if kind == "rms" and t.eps is None:
        t = t._replace(eps=torch.finfo(accumulator(dtype)).eps)
    if len(shape) == 1:
        found = dispatch.run(spec, t)
        return _in_format_of(x, found) if kind == "rms" and not adds else found
    x, weight, bias, stream = [None if v is None else v.flatten(-len(shape)) for v in (x, t.weight, t.bias, t.stream)]
    found = dispatch.run(spec, t._replace(x=x, weight=weight, bias=bias, stream=stream))
    if adds:
        return found[0].reshape(t.x.shape), found[1].reshape(t.x.shape)
    return _in_format_of(t.x, found.reshape(t.x.shape)) if kind == "rms" else found.reshape(t.x.shape)


def _in_format_of(x: Tensor, out: Tensor) -> Tensor:
    """PyTorch's RMS norm of a channels-last tensor is channels-last."""
    if x.is_contiguous() or x.dim() not in (4, 5) or x.stride(1) != 1:
        return out
    return out.contiguous(memory_format=torch.channels_last if x.dim() == 4 else torch.channels_last_3d)


def _checked_shape(given: Any, t: Operands) -> tuple[int, ...]:
    shape = tuple(given) if isinstance(given, tuple | list) else (given,)
    if not all(isinstance(size, numbers.Integral | torch.SymInt) for size in shape):
        raise TypeError(f"normalized_shape is {given!r}, but must be an integer or a sequence of them")
    if not shape or t.x.shape[-len(shape) :] != shape:
        raise RuntimeError(f"normalized_shape is {shape}, but must be the last sizes of input's {tuple(t.x.shape)}")
    for name, value in (("weight", t.weight), ("bias", t.bias)):
        if value is not None:
            tensor(name, value)
            if value.shape != shape:
                raise RuntimeError(f"{name} has shape {tuple(value.shape)}, but needs normalized_shape, {shape}")
    return shape
