"""A `cat` along channels whose parts may already lie where it would copy them. Only `fuse` calls these.

The memory is allocated first, and norms write their outputs into slices of it. A slice is written once, before anything
reads it. Each has a version counter of its own, so that autograd does not take a neighbour's write for a change.
"""

from typing import Any

import torch
from torch import Tensor

from normfuse.ops.layout.form import strides_of
from normfuse.ops.shared.autograd import no_gradients
from normfuse.ops.shared.memory import conform, copy_into
from normfuse.runtime import backend
from normfuse.runtime.compat.autograd import direct_apply, needs_reference_backward


def allocate(like: Tensor, channels: int, dtype: torch.dtype) -> Tensor:
    """Channels-last memory with the images and pixels of `like`."""
    shape = (like.shape[0], channels, *like.shape[2:])
    return torch.empty_strided(shape, strides_of(shape, True), dtype=dtype, device=like.device)


def place(memory: Tensor, start: int, channels: int) -> Tensor:
    return memory.narrow(1, start, channels).data


def join(destination: Tensor, widths: tuple[int, ...], dense: tuple[bool, ...], *parts: Tensor) -> Tensor:
    """`torch.cat(parts, 1)`, in `destination` if the parts have the `widths` and the form that were planned.

    `dense` says which parts' gradients must have no gaps.
    """
    images, _, *pixels = destination.shape
    planned = all(
        type(part) in backend.PLAIN_TENSORS
        and (part.shape, part.dtype, part.device) == ((images, width, *pixels), destination.dtype, destination.device)
        and part.stride(1) == 1
        for part, width in zip(parts, widths, strict=True)
    )
    if planned:
        return _apply((destination, widths, dense), *parts)
    return torch.cat(parts, 1)


class Joined(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple, *parts: Tensor) -> Tensor:
        destination, ctx.widths, ctx.dense = call
        ctx.set_materialize_grads(False)
        start, address, strides = 0, destination.data_ptr(), destination.stride()
        for part in parts:
            if part.data_ptr() != address + start * part.element_size() or part.stride() != strides:
                copy_into(place(destination, start, part.shape[1]), part)
            start += part.shape[1]
        return destination.data

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return no_gradients(ctx)
        grads = grad.split(ctx.widths, 1)
        if needs_reference_backward(None, grad):
            return None, *grads
        copied = (dense and needed for dense, needed in zip(ctx.dense, ctx.needs_input_grad[1:], strict=True))
        return None, *[
            conform(g, strides_of(g.shape, True)) if copy else g for g, copy in zip(grads, copied, strict=True)
        ]


_apply = direct_apply(Joined)
