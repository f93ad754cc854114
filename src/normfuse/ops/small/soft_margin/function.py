"""The soft margin loss kernels as an autograd function."""

from typing import Any

import torch
from torch import Tensor

from normfuse.ops.shared.autograd import reference_gradients
from normfuse.ops.shared.memory import conform
from normfuse.ops.small.soft_margin import reference
from normfuse.ops.small.soft_margin.plan import Plan
from normfuse.runtime.compat.autograd import direct_apply, needs_reference_backward


class FusedSoftMarginLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, target: Tensor, plan: Plan) -> Tensor:
        ctx.save_for_backward(x, target)
        ctx.plan = plan
        return plan.forward(x, target)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        plan: Plan = ctx.plan
        x, target = inputs = ctx.saved_tensors
        # Saved-tensor hooks may hand back other strides than those planned for.
        if needs_reference_backward(plan, grad) or (x.stride(), target.stride()) != plan.operand_strides:

            def loss(x: Tensor, target: Tensor) -> Tensor:
                return reference.soft_margin_loss(x, target, plan.reduction, plan.dtype)

            return *reference_gradients(loss, inputs, plan.needs_grad, grad), None
        return *plan.backward(x, target, conform(grad, plan.strides if plan.reduction == "none" else ())), None


apply = direct_apply(FusedSoftMarginLoss)
