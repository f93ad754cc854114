"""The kinds of norm. A row of `NORMS` says what one is in PyTorch, and a route runs it."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from normfuse.ops.chain import rows
from normfuse.ops.chain.operands import Operands
from normfuse.ops.shared import checks
from normfuse.runtime.compat.modules import buffer_slots, is_batch_norm, is_instance_norm
from normfuse.runtime.compat.tensors import group_norm_keeps_format
from normfuse.runtime.plans import accumulator


class Norm(NamedTuple):
    kind: str
    """A key of `NORMS`."""
    training: bool
    """Whether the statistics are the input's own."""
    cumulative: bool = False
    """Whether the running statistics are plain averages, as with `momentum=None`."""
    synchronized: bool = False
    """Whether the statistics span the ranks of `Operands.group`."""
    groups: Any = 0
    float32_out: bool = False
    """Whether its result is float32 for half-precision input, as group norm's is under autocast."""
    rounded: str | None = None
    """The name of the dtype to which a model casts the normalized values, before it applies the weight."""

    @property
    def row(self) -> "Row":
        return NORMS[self.kind]

    @property
    def normalizes(self) -> bool:
        return self.kind not in ("no", "identity")

    @property
    def by_sample(self) -> bool:
        """Whether each sample has statistics of its own."""
        return self.training and self.row.by_sample


class Row(NamedTuple):
    check: Callable[[Norm, Operands], None]
    """Of the input and the running statistics."""
    reference: Callable[[Norm, Operands], Tensor]
    is_module: Callable[[nn.Module], bool]
    spellings: dict[Any, Callable[..., tuple[Norm, Operands]]]
    """For each function of PyTorch's that computes it, what reads that function's arguments."""
    keeps_format: Callable[[torch.device], bool] = lambda device: True
    """Whether PyTorch's result is channels-last if its input is."""
    by_sample: bool = False
    counts_batches: bool = False
    copies_weight: bool = False
    """Whether PyTorch's backward reads a copy of the weight."""
    is_frozen: bool = False
    """Whether its weight and bias are buffers, which have no gradient and may be overwritten before backward."""
    is_trailing: bool = False
    """Whether its channels are the last dimension, over which it normalizes."""


def check(norm: Norm, t: Operands) -> None:
    checks.number("momentum", t.momentum)
    checks.number("eps", t.eps)
    checks.number("negative_slope", t.slope)
    norm.row.check(norm, t)
    if norm.row.is_trailing:
        return
    vectors = {"weight": t.weight, "bias": t.bias, "running_mean": t.running_mean, "running_var": t.running_var}
    _check_per_channel(t.x, norm.float32_out and not norm.row.is_frozen, **vectors)


def over_positions(values: Tensor, x: Tensor) -> Tensor:
    """Values for each channel, or for each sample and channel, in a shape that broadcasts against `x`."""
    return values.reshape(*values.shape, *[1] * (x.dim() - 2))


def check_scalars(training: bool, momentum: Any, eps: Any) -> None:
    checks.number("momentum", momentum)
    checks.number("eps", eps)
    if eps < 0 or (training and eps == 0):
        raise ValueError(f"eps is {eps}, but must be {'positive in training' if training else 'non-negative'}")


def check_running_statistics(running_mean: Any, running_var: Any, training: bool) -> None:
    if not training and (running_mean is None or running_var is None):
        name = "running_mean" if running_mean is None else "running_var"
        raise RuntimeError(f"{name} is None, but must be defined in evaluation mode")
    if (running_mean is None) != (running_var is None):
        raise ValueError("running_mean and running_var must either both be None or neither be None")
    for name, buffer in (("running_mean", running_mean), ("running_var", running_var)):
        if training and isinstance(buffer, Tensor) and buffer.numel() > 1 and not any(buffer.stride()):
            raise RuntimeError(f"{name} is an expanded tensor, but needs memory for each channel to be updated")


def _check_per_channel(input: Tensor, any_dtype: bool, **tensors: Any) -> None:
    """With `any_dtype`, autocast casts them all."""
    given = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    allowed = {input.dtype, torch.float32} if input.element_size() == 2 else {input.dtype}
    allowed = set(checks.CAST_BY_AUTOCAST) if any_dtype else allowed
    for name, tensor in given.items():
        checks.floating(name, tensor)
        checks.same_device(name, tensor, "input", input)
        if input.dim() > 1 and tensor.shape != input.shape[1:2]:
            raise RuntimeError(
                f"{name} has shape {tuple(tensor.shape)}, but needs ({input.shape[1]},): one value for each channel"
            )
        if tensor.dtype not in allowed:
            needs = " or ".join(sorted(map(str, allowed)))
            raise RuntimeError(f"{name} has dtype {tensor.dtype}, but needs {needs} for input of {input.dtype}")
        if name.startswith("running") and tensor.requires_grad and torch.is_grad_enabled():
            raise RuntimeError(f"{name} requires grad, but must not: the norm has no derivative for it")
    # On a GPU, PyTorch lets the running statistics differ in dtype from the weight and bias.
    names = list(tensors)
    for group in [] if any_dtype else [names] if input.device.type == "cpu" else [names[:2], names[2:]]:
        present = [name for name in group if name in given]
        for name in present[1:]:
            if given[name].dtype != given[present[0]].dtype:
                raise RuntimeError(
                    f"{name} has dtype {given[name].dtype}, but needs that of {present[0]}, {given[present[0]].dtype}"
                )


def _check_rank(input: Tensor) -> None:
    if input.dim() < 2:
        raise RuntimeError(f"input has shape {tuple(input.shape)}, but needs at least 2 dimensions: (N, C, ...)")


def _check_batch(norm: Norm, t: Operands) -> None:
    input, alone = t.x, not norm.synchronized
    check_scalars(norm.training, t.momentum, t.eps)
    # PyTorch returns an input of shape (0,) as it is. That has no channels for the other tensors to match.
    if input.dim() == 1 and input.shape[0] == 0 and alone:
        return
    _check_rank(input)
    if norm.training and alone and input.shape[0] * math.prod(input.shape[2:]) == 1:
        raise ValueError(f"Expected more than 1 value per channel when training, got input size {input.shape}")
    check_running_statistics(t.running_mean, t.running_var, norm.training)


def _check_group(norm: Norm, t: Operands) -> None:
    _check_rank(t.x)
    shape, groups = t.x.shape, norm.groups
    if groups < 1 or shape[1] % groups:
        raise RuntimeError(f"num_groups is {groups}, but must be a positive divisor of the {shape[1]} channels")
    if math.prod(shape) == groups:
        raise ValueError(f"Expected more than 1 value per channel when training, got input size {shape}")


def _check_instance(norm: Norm, t: Operands) -> None:
    _check_rank(t.x)
    if norm.training and math.prod(t.x.shape[2:]) == 1:
        raise ValueError(f"Expected more than 1 spatial element when training, got input size {t.x.shape}")
    check_running_statistics(t.running_mean, t.running_var, norm.training)


def _batch(norm: Norm, t: Operands) -> Tensor:
    return F.batch_norm(t.x, t.running_mean, t.running_var, t.weight, t.bias, norm.training, t.momentum, t.eps)


def _instance(norm: Norm, t: Operands) -> Tensor:
    return F.instance_norm(t.x, t.running_mean, t.running_var, t.weight, t.bias, norm.training, t.momentum, t.eps)


def _frozen(norm: Norm, t: Operands) -> Tensor:
    weight, bias = 1 if t.weight is None else t.weight, 0 if t.bias is None else t.bias
    x, scale = t.x, weight * (t.running_var.to(accumulator(t.x.dtype)) + t.eps).rsqrt()
    return x * over_positions(scale, x).to(x.dtype) + over_positions(bias - t.running_mean * scale, x).to(x.dtype)


def _identity(norm: Norm, t: Operands) -> Tensor:
    y = t.x.clone() if t.weight is None else t.x * over_positions(t.weight, t.x).to(t.x.dtype)
    return y if t.bias is None else y + over_positions(t.bias, t.x).to(t.x.dtype)


def _group(norm: Norm, t: Operands) -> Tensor:
    # On a GPU, PyTorch takes no float32 parameters with half-precision input.
    mixed = norm.float32_out or any(v is not None and v.dtype != t.x.dtype for v in (t.weight, t.bias))
    x, weight, bias = [v.float() if mixed and v is not None else v for v in (t.x, t.weight, t.bias)]
    y = F.group_norm(x, norm.groups, weight, bias, t.eps)
    return y.to(t.x.dtype) if mixed else y


def _layer(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], weight, bias, eps)


def _rms(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    y = F.rms_norm(x, x.shape[-1:], weight, eps)
    return y if bias is None else y + bias


def _no(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    y = x if weight is None else x * weight
    return y if bias is None else y + bias


def _read_batch(
    input: Any, running_mean: Any = None, running_var: Any = None, weight: Any = None, bias: Any = None,
    training: Any = False, momentum: Any = 0.1, eps: Any = 1e-5,
) -> tuple[Norm, Operands]:  # fmt: skip
    return Norm("batch", training), Operands(
        input, weight=weight, bias=bias, running_mean=running_mean, running_var=running_var, momentum=momentum, eps=eps
    )


def _read_instance(
    input: Any, running_mean: Any = None, running_var: Any = None, weight: Any = None, bias: Any = None,
    use_input_stats: Any = True, momentum: Any = 0.1, eps: Any = 1e-5,
) -> tuple[Norm, Operands]:  # fmt: skip
    _, operands = _read_batch(input, running_mean, running_var, weight, bias, momentum=momentum, eps=eps)
    return Norm("instance", use_input_stats), operands


def _read_group(
    input: Any, num_groups: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5
) -> tuple[Norm, Operands]:
    return Norm("group", True, groups=num_groups), Operands(input, weight=weight, bias=bias, eps=eps)


def _read_layer(
    input: Any, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5, cudnn_enable: Any = True
) -> tuple[Norm, Operands]:
    return Norm("layer", True), Operands(input, weight=weight, bias=bias, eps=eps)


def _read_rms(input: Any, normalized_shape: Any, weight: Any = None, eps: Any = None) -> tuple[Norm, Operands]:
    return Norm("rms", True), Operands(input, weight=weight, eps=eps)


NORMS = {
    "batch": Row(_check_batch, _batch, is_batch_norm, {F.batch_norm: _read_batch}, counts_batches=True),
    "instance": Row(
        _check_instance, _instance, is_instance_norm, {F.instance_norm: _read_instance},
        keeps_format=lambda device: False, by_sample=True, copies_weight=True,
    ),
    "group": Row(
        _check_group, _group, lambda module: isinstance(module, nn.GroupNorm), {F.group_norm: _read_group},
        keeps_format=group_norm_keeps_format, by_sample=True,
    ),
    "frozen_batch": Row(
        _check_batch, _frozen, lambda module: {"running_mean", "running_var"} <= set(buffer_slots(module).keys()),
        spellings={}, is_frozen=True,
    ),
    "identity": Row(lambda norm, t: _check_rank(t.x), _identity, lambda module: False, spellings={}),
    "layer": Row(
        rows.check, rows.normalizer(_layer), lambda module: isinstance(module, nn.LayerNorm),
        dict.fromkeys((F.layer_norm, torch.layer_norm), _read_layer), is_trailing=True,
    ),
    "rms": Row(
        rows.check, rows.normalizer(_rms), lambda module: isinstance(module, nn.RMSNorm),
        dict.fromkeys((F.rms_norm, torch.rms_norm), _read_rms), is_trailing=True,
    ),
    "no": Row(rows.check, rows.normalizer(_no), lambda module: False, spellings={}, is_trailing=True),
}  # fmt: skip
"""A module is of the first kind that claims it.

Two stand for no norm: "identity" after a convolution, whose bias it adds, and "no" along rows.
"""
