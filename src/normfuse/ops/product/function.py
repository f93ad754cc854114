"""The fused products as autograd functions."""

from typing import Any

import torch
from torch import Tensor

from normfuse.ops.product import twin
from normfuse.ops.product.problem import Maybe, Plan
from normfuse.ops.shared.autograd import forked, given_gradients
from normfuse.ops.shared.memory import conform
from normfuse.runtime import torch_private


class FusedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple, *inputs: Any) -> Any:
        plan, buffers, scalars, fork, shortcut = call
        out, kept = plan.forward(inputs, buffers, scalars, shortcut)
        ctx.save_for_backward(*inputs[:5], inputs[5] if plan.problem.smooth else None, *kept)
        ctx.call = plan, scalars
        return forked(ctx, out) if fork else out

    @staticmethod
    def backward(ctx: Any, *grads: Maybe) -> tuple[Maybe, ...]:
        grad, fork_grad = given_gradients(*grads)
        if grad is None:
            return (None,) * 7
        plan: Plan
        plan, (_, eps, slope) = ctx.call
        problem, wanted, saved = plan.problem, ctx.needs_input_grad[1:], ctx.saved_tensors
        inputs, kept = saved[:6], saved[6:]
        if torch_private.needs_twin_backward(plan, grad, fork_grad):
            grad = grad if fork_grad is None else grad + fork_grad
            return None, *twin.backward(plan, grad, inputs, kept, wanted, eps, slope)
        x, matrix, *parameters, residual = inputs
        # Saved-tensor hooks may hand back other strides.
        x, matrix = conform(x, problem.input_strides), conform(matrix, problem.matrix_strides)
        inputs = (x, matrix, *parameters, None if residual is None else conform(residual, problem.strides))
        if fork_grad is not None:
            fork_grad = conform(fork_grad, problem.strides)
        return None, *plan.backward(conform(grad, problem.strides), fork_grad, inputs, kept, wanted, slope)


class DeferredProduct(FusedProduct):
    """Stands for a normalized product that another kernel computes. Its output has that shape and no data."""

    @staticmethod
    def forward(ctx: Any, call: tuple, *inputs: Any) -> Tensor:
        plan, scalars, kept = call
        ctx.save_for_backward(*inputs, *kept)
        ctx.call = plan, scalars
        return plan.problem.stand_in()


apply = torch_private.direct_apply(FusedProduct)
apply_deferred = torch_private.direct_apply(DeferredProduct)
