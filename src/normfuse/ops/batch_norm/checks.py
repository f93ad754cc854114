"""What batch norm asks of its arguments."""

import math
from typing import Any

import torch
from torch import Tensor

from normfuse.ops import activations
from normfuse.ops.shared import checks


def check_scalars(training: Any, momentum: Any, eps: Any) -> None:
    if not isinstance(training, bool):
        raise TypeError(f"training is {training!r}, but must be a bool")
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


def check_batch_norm(
    input: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any,
    bias: Any,
    training: bool,
    momentum: Any,
    eps: Any,
    residual: Any,
    activation: Any,
    negative_slope: Any,
    world: int,
) -> None:
    checks.floating("input", input)
    check_scalars(training, momentum, eps)
    # PyTorch returns an input of shape (0,) as it is. That has no channels for the other tensors to match.
    no_channels = input.dim() == 1 and input.shape[0] == 0 and world == 1
    if input.dim() < 2 and not no_channels:
        raise RuntimeError(f"input has shape {tuple(input.shape)}, but needs at least 2 dimensions: (N, C, ...)")
    if training and world == 1 and input.shape[0] * math.prod(input.shape[2:]) == 1:
        raise ValueError(f"Expected more than 1 value per channel when training, got input size {input.shape}")
    checks.number("negative_slope", negative_slope)
    activations.check(activation)
    if not no_channels:
        check_running_statistics(running_mean, running_var, training)
    _check_per_channel(input, weight=weight, bias=bias, running_mean=running_mean, running_var=running_var)
    if residual is not None:
        checks.real("residual", residual)
        if not checks.is_host_scalar(residual):
            checks.same_device("residual", residual, "input", input)
        checks.broadcast_shape(input=input, residual=residual)


def _check_per_channel(input: Tensor, **tensors: Any) -> None:
    given = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    allowed = {input.dtype, torch.float32} if input.element_size() == 2 else {input.dtype}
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
            raise RuntimeError(f"{name} requires grad, but must not: batch norm has no derivative for it")
    # On a GPU, PyTorch lets the running statistics differ in dtype from the weight and bias.
    names = list(tensors)
    for group in [names] if input.device.type == "cpu" else [names[:2], names[2:]]:
        present = [name for name in group if name in given]
        for name in present[1:]:
            if given[name].dtype != given[present[0]].dtype:
                raise RuntimeError(
                    f"{name} has dtype {given[name].dtype}, but needs that of {present[0]}, {given[present[0]].dtype}"
                )
