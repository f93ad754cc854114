"""The soft margin loss kernels as an autograd function."""

from typing import Any

import torch
from torch import Tensor

from normfuse.ops.shared.autograd import twin_gradients
from normfuse.ops.shared.memory import conform
from normfuse.ops.soft_margin import twin
from normfuse.ops.soft_margin.plan import Plan
from normfuse.runtime import torch_private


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
        if torch_private.needs_twin_backward(plan, grad) or (x.stride(), target.stride()) != plan.operand_strides:

            def loss(x: Tensor, target: Tensor) -> Tensor:
                return twin.soft_margin_loss(x, target, plan.reduction, plan.dtype)

            return *twin_gradients(loss, inputs, plan.wanted, grad), None
        return *plan.backward(x, target, conform(grad, plan.strides if plan.reduction == "none" else ())), None


apply = torch_private.direct_apply(FusedSoftMarginLoss)
