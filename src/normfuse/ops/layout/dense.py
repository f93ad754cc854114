"""A contiguous copy of a tensor whose last dimension is dense already, 16 bytes at a time. Only `fuse` calls this."""

from typing import Any

import torch
from torch import Tensor

from normfuse.ops.layout.form import strides_of
from normfuse.ops.shared.memory import copy_into, dense_strides
from normfuse.runtime.compat.autograd import direct_apply, needs_reference_backward


def dense(x: Tensor, returns_alike: bool) -> Tensor:
    """With `returns_alike`, the gradient is copied back to the order of `x`, which a product before it needs."""
    return x if x.is_contiguous() else _apply(x, returns_alike)


def _copied(x: Tensor, strides: tuple[int, ...]) -> Tensor:
    out = torch.empty_strided(x.shape, strides, dtype=x.dtype, device=x.device)
    copy_into(out.movedim(-1, 1), x.movedim(-1, 1))
    return out


class Dense(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, returns_alike: bool) -> Tensor:
        ctx.strides = returns_alike and dense_strides(x.shape, x.stride())
        ctx.set_materialize_grads(False)
        return _copied(x, strides_of(x.shape, False))

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        stays = grad is None or not ctx.strides or needs_reference_backward(None, grad) or grad.stride() == ctx.strides
        return grad if stays else _copied(grad, ctx.strides), None  # type: ignore[arg-type]


_apply = direct_apply(Dense)
