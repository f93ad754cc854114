"""The broadcast kernel in two autograd functions. Their references are the lines of plain PyTorch beside it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from normfuse.ops.shared.autograd import no_gradients
from normfuse.ops.shared.memory import conform
from normfuse.ops.small.broadcast.plan import Plan
from normfuse.runtime.compat.autograd import direct_apply, needs_reference_backward


def _dense(numbers: Tensor) -> Tensor:
    return numbers.contiguous().resolve_neg()


class Averaged(torch.autograd.Function):
    """An alias of the images, and their means. Backward gets both gradients, and adds them in one pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, plan: Plan, average: Callable[[], Tensor]) -> tuple[Tensor, Tensor]:
        ctx.plan = plan
        ctx.set_materialize_grads(False)
        return x.detach(), average()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, mean_grad: Tensor | None) -> tuple[Tensor | None, None, None]:
        plan: Plan = ctx.plan
        if mean_grad is None:
            return grad, None, None
        if needs_reference_backward(plan, grad, mean_grad):
            spread = (mean_grad / plan.pixels).reshape(*plan.shape[:2], 1, 1).expand(plan.shape)
            return spread if grad is None else grad + spread, None, None
        return plan(None if grad is None else conform(grad, plan.strides), None, _dense(mean_grad), None)[0], None, None


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, factor: Tensor, plan: Plan) -> Any:
        ctx.plan = plan
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x if factor.requires_grad else None, factor if x.requires_grad else None)
        return plan(x, _dense(factor), None, None)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return no_gradients(ctx)
        plan: Plan = ctx.plan
        x, factor = ctx.saved_tensors
        if needs_reference_backward(plan, grad):
            return None if factor is None else grad * factor, None if x is None else grad * x, None
        x, factor = None if x is None else conform(x, plan.strides), None if factor is None else _dense(factor)
        dx, sums = plan(conform(grad, plan.strides), factor, None, x, writes=factor is not None)
        return dx, None if sums is None else sums[:, :, None, None], None  # Autograd sums and rounds what is left.


averaged, scaled = direct_apply(Averaged), direct_apply(Scaled)
