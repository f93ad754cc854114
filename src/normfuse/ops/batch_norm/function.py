"""The batch norm kernels as an autograd function."""

from typing import Any

import torch
from torch import Tensor

from normfuse.ops.batch_norm import ranks, twin
from normfuse.ops.batch_norm.plan import Maybe, Plan
from normfuse.ops.shared.autograd import forked, given_gradients, unpack_bits
from normfuse.ops.shared.memory import conform
from normfuse.runtime import torch_private


class FusedBatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Maybe, bias: Maybe, residual: Maybe, call: tuple) -> Any:
        plan, buffers, scalars, fork, group, shortcut = call
        out, saved, gates = plan.forward(x, weight, bias, residual, buffers, scalars, group, shortcut)
        ctx.save_for_backward(x, residual if plan.saves_residual else None, gates, weight, bias, saved)
        ctx.call = plan, scalars, group
        return forked(ctx, out) if fork else out

    @staticmethod
    def backward(ctx: Any, *grads: Maybe) -> tuple[Maybe, ...]:
        grad, fork_grad = given_gradients(*grads)
        if grad is None:
            return None, None, None, None, None
        plan: Plan
        plan, (_, eps, slope), group = ctx.call
        wanted = ctx.needs_input_grad[:4]
        kept = ctx.saved_tensors
        if torch_private.needs_twin_backward(plan, grad, fork_grad):
            if group is not None:
                ranks.refuse_second_derivative()
            grad = grad if fork_grad is None else grad + fork_grad
            if kept[2] is not None:
                kept = (*kept[:2], unpack_bits(kept[2], plan.layout.vector, plan.shape, plan.strides), *kept[3:])
            return *twin.backward(plan.training, plan.activation, grad, kept, wanted, eps, slope), None
        strides = plan.strides
        if kept[0].stride() != strides or plan.saves_residual:  # Saved-tensor hooks may hand back other strides.
            x, residual, *others, saved = kept
            kept = (
                conform(x, strides),
                None if residual is None else conform(residual, strides),
                *others,
                saved.contiguous(),
            )
        if fork_grad is not None:
            fork_grad = conform(fork_grad, strides)
        return *plan.backward(conform(grad, strides), fork_grad, kept, wanted, slope, group), None


class DeferredBatchNorm(FusedBatchNorm):
    """Stands for a result that another kernel computes. Its output is an alias of the input."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Maybe, bias: Maybe, residual: Maybe, call: tuple) -> Tensor:
        plan, scalars, table = call
        ctx.save_for_backward(x, None, None, weight, bias, table)
        ctx.call = plan, scalars, None
        return x.detach()


apply = torch_private.direct_apply(FusedBatchNorm)
apply_deferred = torch_private.direct_apply(DeferredBatchNorm)
