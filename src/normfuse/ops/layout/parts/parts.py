"""Takes a product's result apart along its columns. Only `fuse` calls this.

Eager's backward stacks the parts' gradients, copies those to the product's layout, and reads them again for the bias.
Here that is one pass.
"""

from typing import Any

import torch
from torch import Tensor

from normfuse.ops.layout.parts.plan import Plan
from normfuse.ops.shared.autograd import no_gradients
from normfuse.ops.shared.memory import is_dense, memory_order
from normfuse.runtime import backend
from normfuse.runtime.compat.autograd import direct_apply, needs_reference_backward
from normfuse.runtime.plans import GuardedPlans

_plans: GuardedPlans[Plan | str] = GuardedPlans()


def take_apart(whole: Tensor, held_bias: Tensor | None, dim: int, count: int, unbinds: bool) -> tuple[Tensor, ...]:
    """`whole.unbind(dim)` or `whole.chunk(count, dim)`, for a view of all of a product's result.

    The product has added `held_bias`, which gets its gradient from here.
    """
    key = dim, count, unbinds, backend.settings()
    try:
        plan = _plans.find((whole, held_bias), key)
    except LookupError:
        part, pitch = _parts(whole.detach(), dim, count, unbinds)[0], whole.stride(dim) * whole.shape[dim]
        plan = backend.plan_or_reason(lambda profile: Plan(part, count, pitch, profile), whole, optional=True)
        plan = _plans.remember((whole, held_bias), key, plan if is_dense(whole) else "it is not dense")
    return _apply((plan, dim, count, unbinds), whole, held_bias)


def column_sums(rows: Tensor) -> Tensor:
    """`rows.sum(0)`, at the memory's speed."""
    try:
        plan = _plans.find((rows,), backend.settings())
    except LookupError:
        plan = backend.plan_or_reason(lambda profile: Plan(rows, 1, rows.shape[1], profile), rows, optional=True)
        plan = _plans.remember((rows,), backend.settings(), plan if rows.is_contiguous() else "it is not contiguous")
    if isinstance(plan, str):
        return rows.sum(0)
    plan([rows], None, sums := rows.new_empty(rows.shape[1]))
    return sums


def _parts(whole: Tensor, dim: int, count: int, unbinds: bool) -> tuple[Tensor, ...]:
    return whole.unbind(dim) if unbinds else whole.chunk(count, dim)


class TakenApart(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple, whole: Tensor, held_bias: Tensor | None) -> tuple[Tensor, ...]:
        parts = tuple(part.detach() for part in _parts(whole, *call[1:]))
        ctx.call, ctx.form, ctx.part = call, (whole.shape, whole.stride()), parts[0].shape
        ctx.bias = held_bias is not None and (len(held_bias), held_bias.dtype)
        ctx.set_materialize_grads(False)
        return parts

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        (plan, dim, _, unbinds), (shape, strides) = ctx.call, ctx.form
        like, has_bias = next((grad for grad in grads if grad is not None), None), ctx.needs_input_grad[2]
        if like is None:
            return no_gradients(ctx)
        grads = tuple(like.new_zeros(ctx.part) if grad is None else grad for grad in grads)
        if isinstance(plan, str) or needs_reference_backward(None, *grads):
            joined = (torch.stack if unbinds else torch.cat)(grads, dim)
            rows = joined.permute(memory_order(strides)[::-1])
            return None, joined, rows.reshape(-1, ctx.bias[0]).sum(0) if has_bias else None
        joined = torch.empty_strided(shape, strides, dtype=like.dtype, device=like.device)
        dbias = torch.empty(ctx.bias[0], dtype=ctx.bias[1], device=like.device) if has_bias else None
        plan(grads, joined, dbias)
        return None, joined, dbias


_apply = direct_apply(TakenApart)
