"""Operators that Inductor cannot look into, and so cannot compile wrongly."""

import ast
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from normfuse.ops.layout.form import strides_of
from normfuse.runtime.compat.tensors import suggests_channels_last


def _run(x: Tensor, call: str, size: Sequence[Any]) -> Tensor:
    name, arguments = ast.literal_eval(call)
    return getattr(F, name)(x, **arguments, **({"size": tuple(size)} if size else {}))


def _new_result(x: Tensor, shape: Sequence[Any]) -> Tensor:
    return x.new_empty_strided(shape, strides_of(shape, suggests_channels_last(x)))


@torch.library.custom_op("normfuse::as_in_eager", mutates_args=())
def as_in_eager(x: Tensor, call: str, size: Sequence[int]) -> Tensor:
    """`call` spells the name of a linear function in `F`, and its arguments but `size`, which may vary."""
    result = _run(x, call, size)
    return _new_result(x, result.shape).copy_(result)


@torch.library.custom_op("normfuse::as_in_eager_backward", mutates_args=())
def _backward(grad: Tensor, shape: Sequence[int], call: str, size: Sequence[int]) -> Tensor:
    [found] = torch.func.vjp(lambda x: _run(x, call, size), grad.new_zeros(shape))[1](grad)
    return found.clone(memory_format=torch.contiguous_format)


@torch.library.custom_op("normfuse::stored", mutates_args=())
def stored(x: Tensor) -> Tensor:
    """Its argument must lie in memory, and so is rounded to its dtype."""
    return x.clone()


def _save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.arguments = inputs[0].shape, *inputs[1:]


as_in_eager.register_fake(lambda x, call, size: _new_result(x, _run(x, call, size).shape))
as_in_eager.register_autograd(lambda ctx, grad: (_backward(grad, *ctx.arguments), None, None), setup_context=_save)
stored.register_fake(torch.empty_like)
stored.register_autograd(lambda ctx, grad: grad)
_backward.register_fake(lambda grad, shape, call, size: grad.new_empty(shape))
