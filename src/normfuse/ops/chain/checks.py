"""What a chain asks of its arguments. Each error names the argument, what it got and what it needs."""

import numbers
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from normfuse.ops import activations
from normfuse.ops.chain import norms
from normfuse.ops.chain.operands import Operands
from normfuse.ops.chain.spec import GLOBAL_POOL, ChainSpec, Conv
from normfuse.ops.shared import checks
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
    norms.check(spec.norm, t._replace(weight=None, bias=None) if spec.modulated else t)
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


def check_residual(input: Tensor, residual: Any) -> None:
    checks.real("residual", residual)
    if not checks.is_host_scalar(residual):
        checks.same_device("residual", residual, "input", input)
    checks.broadcast_shape(input=input, residual=residual)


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
