"""What is particular to a chain along rows, whose channels are its last dimension, in plain PyTorch.

[held bias] -> [* scale] -> [* drop-path] -> [+ stream] -> [norm] -> [activation]
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from normfuse.ops.chain.operands import Operands
from normfuse.ops.shared import checks
from normfuse.runtime.plans import accumulator


def over_rows(values: Tensor, x: Tensor) -> Tensor:
    """Values for each channel, or for each sample and channel, in a shape that broadcasts against `x`."""
    return values if values.dim() < 2 else values.reshape(len(values), *[1] * (x.dim() - 2), values.shape[1])


def sum_dtype(t: Operands) -> torch.dtype:
    terms = (t.x, t.branch_scale, t.drop_scale, t.stream)
    return functools.reduce(torch.promote_types, [term.dtype for term in terms if term is not None])


def with_held_bias(t: Operands) -> Tensor:
    """The value of `x`, and a gradient for the bias that it holds."""
    return t.x + (t.held_bias - t.held_bias.detach()).nan_to_num().to(t.x.dtype)


def scaled(t: Operands) -> Tensor:
    x = t.x if t.branch_scale is None else t.x * over_rows(t.branch_scale, t.x)
    return x if t.drop_scale is None else x * over_rows(t.drop_scale[:, None], x)


def check(norm: Any, t: Operands) -> None:
    """PyTorch takes fewer mixtures of dtypes on a GPU."""
    allowed = {sum_dtype(t), torch.float32} if sum_dtype(t).itemsize == 2 else {sum_dtype(t)}
    for name, tensor in (("weight", t.weight), ("bias", t.bias)):
        if tensor is not None:
            checks.floating(name, tensor)
            checks.same_device(name, tensor, "input", t.x)
            if tensor.dtype not in allowed and not (norm.float32_out or norm.kind == "rms"):
                needs = " or ".join(sorted(map(str, allowed)))
                raise RuntimeError(f"{name} has dtype {tensor.dtype}, but needs {needs} for input of {sum_dtype(t)}")


def normalizer(function: Callable[..., Tensor]) -> Callable[[Any, Operands], Tensor]:
    """`function(x, weight, bias, eps)` is PyTorch's, which takes vectors of `x`'s dtype."""

    def normalized(norm: Any, t: Operands) -> Tensor:
        x, given = t.x, [value for value in (t.weight, t.bias) if value is not None]
        if norm.rounded is None and all(value.dim() == 1 and value.dtype == x.dtype for value in given):
            return function(x, t.weight, t.bias, t.eps)
        y = function(x.to(accumulator(x.dtype)), None, None, t.eps)
        y = y.to(getattr(torch, norm.rounded)).to(y.dtype) if norm.rounded else y
        y = y if t.weight is None else y * over_rows(t.weight, y)
        return (y if t.bias is None else y + over_rows(t.bias, y)).to(x.dtype)

    return normalized
