"""A Linear with cuBLAS's products, and less around them in backward. Only `fuse` calls this."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from normfuse.ops.layout.parts.parts import column_sums
from normfuse.runtime.compat.autograd import direct_apply, needs_reference_backward
from normfuse.runtime.compat.modes import without_autocast


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, passes_input: bool) -> Any:
    """`F.linear` for tensors of one dtype. With `passes_input` it also returns `x`, for other Linears alone.

    Their gradient is then overwritten with its sum with this one's.
    """
    return _apply(x, weight.t(), bias, passes_input)


class Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, matrix: Tensor, bias: Tensor | None, passes_input: bool) -> Any:
        """As eager does, it saves a view of the weight, which an assignment to the weight's `.data` leaves alone."""
        ctx.save_for_backward(x if matrix.requires_grad else None, matrix if x.requires_grad else None)
        ctx.set_materialize_grads(False)
        ctx.shape = x.shape
        out = F.linear(x, matrix.t(), bias).data  # As a view of a 2-D result, it could not be overwritten.
        return (out, x.detach()) if passes_input else out

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, dx: Tensor | None = None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return dx, None, None, None
        (x, matrix), (needs_x, needs_weight, needs_bias, _) = ctx.saved_tensors, ctx.needs_input_grad
        is_plain, rows = not needs_reference_backward(None, grad, dx), grad.reshape(-1, grad.shape[-1])
        with without_autocast():
            # First, while the gradient may still be in L2.
            dbias = (column_sums(rows) if is_plain else rows.sum(0)) if needs_bias else None
            if needs_x and dx is not None and is_plain and dx.is_contiguous():
                dx.view(-1, ctx.shape[-1]).addmm_(rows, matrix.t())
            elif needs_x:
                own = (rows @ matrix.t()).view(ctx.shape)
                dx = own if dx is None else own + dx
            dmatrix = (rows.t() @ x.reshape(-1, ctx.shape[-1])).t() if needs_weight else None
        return dx, dmatrix, dbias, None


_apply = direct_apply(Linear)
