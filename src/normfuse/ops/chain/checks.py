"""What a chain asks of its arguments. Each error names the argument, what it got and what it needs."""

import math
import numbers
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from normfuse.ops import activations
from normfuse.ops.chain.spec import GLOBAL_POOL, ChainSpec, Conv, Operands
from normfuse.ops.shared import checks
from normfuse.runtime.backend import FLOATS
from normfuse.runtime.compat.modes import size_hint


def check(spec: ChainSpec, t: Operands) -> None:
    """A convolution changes nothing, so what follows one is checked only once its result is known."""
    if t.slopes is None:
        activations.check(spec.activation)
    if spec.conv is not None:
        return _check_conv(spec.conv, t.x, t.conv_weight, t.conv_bias)
    checks.floating("input", t.x)
    if spec.pool not in (None, GLOBAL_POOL):
        if t.x.dim() != 4:
            raise RuntimeError(f"input has shape {tuple(t.x.shape)}, but needs 4 dimensions: (N, C, H, W)")
        if not torch.compiler.is_dynamo_compiling():
            F.max_pool2d(torch.empty(tuple(map(size_hint, t.x.shape)), device="meta"), *spec.pool or ())
    _NORMS[spec.norm.kind](spec, t)
    if t.residual is not None:
        check_residual(t.x, t.residual)


def fault(spec: ChainSpec, t: Operands) -> str | None:
    """What `check` would raise, as a reason to let PyTorch raise it."""
    try:
        check(spec, t)
    except (TypeError, ValueError, RuntimeError) as error:
        return str(error)
    return None


def as_training(training: Any, name: str = "training") -> bool:
    if training is None:
        raise TypeError(f"{name} is None, but must be a bool")
    return bool(training)


def as_groups(groups: Any) -> int:
    if not isinstance(groups, numbers.Integral | torch.SymInt) or isinstance(groups, bool):
        raise TypeError(f"num_groups is {groups!r}, but must be an integer")
    return int(groups)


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


def check_residual(input: Tensor, residual: Any) -> None:
    checks.real("residual", residual)
    if not checks.is_host_scalar(residual):
        checks.same_device("residual", residual, "input", input)
    checks.broadcast_shape(input=input, residual=residual)


def _check_batch_norm(spec: ChainSpec, t: Operands) -> None:
    input, training, alone = t.x, spec.norm.training, not spec.norm.synchronized
    check_scalars(training, t.momentum, t.eps)
    checks.number("negative_slope", t.slope)
    # PyTorch returns an input of shape (0,) as it is. That has no channels for the other tensors to match.
    no_channels = input.dim() == 1 and input.shape[0] == 0 and alone
    if input.dim() < 2 and not no_channels:
        raise RuntimeError(f"input has shape {tuple(input.shape)}, but needs at least 2 dimensions: (N, C, ...)")
    if training and alone and input.shape[0] * math.prod(input.shape[2:]) == 1:
        raise ValueError(f"Expected more than 1 value per channel when training, got input size {input.shape}")
    if not no_channels:
        check_running_statistics(t.running_mean, t.running_var, training)
    _check_per_channel(input, weight=t.weight, bias=t.bias, running_mean=t.running_mean, running_var=t.running_var)


def _check_group_norm(spec: ChainSpec, t: Operands) -> None:
    input, groups = t.x, spec.norm.groups
    checks.number("eps", t.eps)
    checks.number("negative_slope", t.slope)
    if input.dim() < 2:
        raise RuntimeError(f"input has shape {tuple(input.shape)}, but needs at least 2 dimensions: (N, C, ...)")
    if groups < 1 or input.shape[1] % groups:
        raise RuntimeError(f"num_groups is {groups}, but must be a positive divisor of the {input.shape[1]} channels")
    if input.shape[0] * math.prod(input.shape[2:]) * input.shape[1] == groups:
        raise ValueError(f"Expected more than 1 value per channel when training, got input size {input.shape}")
    if not spec.modulated:
        _check_per_channel(input, any_dtype=spec.norm.float32_out, weight=t.weight, bias=t.bias)


def _check_instance_norm(spec: ChainSpec, t: Operands) -> None:
    input, training = t.x, spec.norm.training
    checks.number("momentum", t.momentum)
    checks.number("eps", t.eps)
    checks.number("negative_slope", t.slope)
    if input.dim() < 2:
        raise RuntimeError(f"input has shape {tuple(input.shape)}, but needs at least 2 dimensions: (N, C, ...)")
    if training and math.prod(input.shape[2:]) == 1:
        raise ValueError(f"Expected more than 1 spatial element when training, got input size {input.shape}")
    check_running_statistics(t.running_mean, t.running_var, training)
    weight, bias = (None, None) if spec.modulated else (t.weight, t.bias)
    _check_per_channel(input, weight=weight, bias=bias, running_mean=t.running_mean, running_var=t.running_var)


_NORMS = {
    "batch": _check_batch_norm,
    "frozen_batch": _check_batch_norm,
    "group": _check_group_norm,
    "instance": _check_instance_norm,
}


def _check_conv(conv: Conv, input: Any, weight: Any, bias: Any) -> None:
    """PyTorch's own checks follow, where it runs the convolution."""
    kind, groups = conv.kind, conv.groups
    checks.floating("input", input)
    checks.floating(f"{kind}_weight", weight)
    shape = tuple(weight.shape)
    if weight.dim() not in ((2,) if kind == "linear" else (3, 4, 5)):
        needs = "2 dimensions" if kind == "linear" else "3, 4 or 5 dimensions"
        raise RuntimeError(f"{kind}_weight has shape {shape}, but needs {needs}")
    if not isinstance(groups, int) or groups < 1:
        raise ValueError(f"groups is {groups!r}, but must be a positive integer")
    if input.dim() != weight.dim() or input.shape[1] != shape[1] * groups:
        raise RuntimeError(
            f"input has shape {tuple(input.shape)}, but needs {weight.dim()} dimensions and {shape[1] * groups} "
            f"channels for {kind}_weight of shape {shape}"
        )
    if bias is not None:
        checks.floating(f"{kind}_bias", bias)
        broadcasts = kind == "linear" and bias.dim() <= 2 and bias.shape[-1:] in ((), (1,), shape[:1])
        if bias.shape != shape[:1] and not broadcasts:
            raise RuntimeError(f"{kind}_bias has shape {tuple(bias.shape)}, but needs ({shape[0]},)")
    for name, tensor in ((f"{kind}_weight", weight), (f"{kind}_bias", bias)):
        if tensor is not None:
            checks.same_device(name, tensor, "input", input)
            if tensor.dtype != input.dtype and not checks.autocasts(input):
                raise RuntimeError(f"{name} has dtype {tensor.dtype}, but needs that of input, {input.dtype}")


def _check_per_channel(input: Tensor, any_dtype: bool = False, **tensors: Any) -> None:
    """With `any_dtype`, autocast casts them all."""
    given = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    allowed = {input.dtype, torch.float32} if input.element_size() == 2 else {input.dtype}
    allowed = set(FLOATS[:3]) if any_dtype else allowed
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
