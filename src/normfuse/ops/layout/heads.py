"""The operands of attention that is spelled as products, laid out for cuBLAS. Only `fuse` calls this."""

from typing import Any

import torch
from torch import Tensor

from normfuse.ops.layout.form import strides_of
from normfuse.ops.shared.memory import copy_into, dense_strides
from normfuse.runtime.compat.autograd import direct_apply, needs_reference_backward
from normfuse.runtime.compat.modes import without_autocast


def dense(x: Tensor, zero_rows: int = 0, returns_alike: bool = False) -> Tensor:
    """A contiguous copy of a 4-D tensor whose rows are dense already, 16 bytes at a time.

    With `returns_alike`, the gradient is copied back to the order of `x`, which a product before it needs.
    """
    return x if x.is_contiguous() and not zero_rows else _apply_dense(x, zero_rows, returns_alike)


def scores(queries: Tensor, keys: Tensor) -> Tensor:
    """`queries @ keys.mT`, for one dtype and batch shape. PyTorch's gradient of the keys would be transposed."""
    return _apply_scores(queries, keys)


def _copy(target: Tensor, source: Tensor) -> Tensor:
    copy_into(target.movedim(-1, 1), source.movedim(-1, 1))
    return target


class Dense(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, zero_rows: int, returns_alike: bool) -> Tensor:
        ctx.strides, ctx.rows = returns_alike and dense_strides(x.shape, x.stride()), x.shape[2]
        ctx.set_materialize_grads(False)
        shape = *x.shape[:2], ctx.rows + zero_rows, x.shape[3]
        out = x.new_empty_strided(shape, strides_of(shape, False))
        _copy(out[:, :, : ctx.rows], x)
        if zero_rows:
            out[:, :, ctx.rows :].zero_()
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is not None:
            grad = grad.narrow(2, 0, ctx.rows)
            if ctx.strides and not needs_reference_backward(None, grad) and grad.stride() != ctx.strides:
                grad = _copy(grad.new_empty_strided(grad.shape, ctx.strides), grad)
        return grad, None, None


class Scores(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, queries: Tensor, keys: Tensor) -> Tensor:
        ctx.save_for_backward(queries if keys.requires_grad else None, keys if queries.requires_grad else None)
        ctx.set_materialize_grads(False)
        return queries @ keys.mT

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None
        queries, keys = ctx.saved_tensors
        with without_autocast():
            return None if keys is None else grad @ keys, None if queries is None else grad.mT @ queries


_apply_dense, _apply_scores = map(direct_apply, (Dense, Scores))
