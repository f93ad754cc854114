"""The pooled batch norm's kernels as an autograd function."""

from typing import Any

import torch
from torch import Tensor

from normfuse.ops.batch_norm.plan import Maybe
from normfuse.ops.pool import twin
from normfuse.ops.pool.plan import Plan
from normfuse.ops.shared.autograd import forked, given_gradients
from normfuse.ops.shared.memory import conform
from normfuse.runtime import torch_private


class FusedPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Maybe, bias: Maybe, call: tuple) -> Any:
        plan, buffers, scalars, fork = call
        out, *kept = plan.forward(x, weight, bias, buffers, scalars)
        ctx.save_for_backward(x, weight, bias, *kept)
        ctx.call = plan, scalars
        return forked(ctx, out) if fork else out

    @staticmethod
    def backward(ctx: Any, *grads: Maybe) -> tuple[Maybe, ...]:
        plan: Plan
        plan, (_, eps, slope) = ctx.call
        (grad, fork_grad), wanted, kept = given_gradients(*grads), ctx.needs_input_grad[:3], ctx.saved_tensors
        if grad is None:
            return None, None, None, None
        if torch_private.needs_twin_backward(plan, grad, fork_grad):
            return *twin.backward(plan, grad if fork_grad is None else grad + fork_grad, kept, wanted, eps, slope), None
        x, weight, bias, *pooled, table = kept  # Saved-tensor hooks may hand back other strides.
        grad, fork_grad, *pooled = (None if t is None else conform(t, plan.strides) for t in (grad, fork_grad, *pooled))
        kept = (conform(x, plan.input_strides), weight, bias, *pooled, table.contiguous())
        return *plan.backward(grad, fork_grad, kept, wanted, slope), None  # type: ignore[arg-type]


apply = torch_private.direct_apply(FusedPool)
