"""The leaky ReLU kernel as an autograd function."""

from typing import Any

import torch
from torch import Tensor

from normfuse.ops.shared.autograd import unpack_bits
from normfuse.ops.shared.memory import conform
from normfuse.ops.small.leaky_relu.plan import Plan
from normfuse.runtime.compat.autograd import direct_apply, needs_reference_backward


class FusedLeakyReLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, plan: Plan, slope: float, in_place: bool) -> tuple[Tensor, Tensor]:
        out, mask_bits = plan.forward(x, slope, in_place)
        if in_place:
            ctx.mark_dirty(x)
        # An empty output ties dx to x, which is not saved. So a second derivative is zero, as in PyTorch, not an error.
        link = x.new_empty(0)
        ctx.save_for_backward(mask_bits, link)
        ctx.call = plan, slope
        return out, link

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor, None, None, None]:
        plan, slope = ctx.call
        mask_bits, link = ctx.saved_tensors
        if needs_reference_backward(plan, grad):
            passing = unpack_bits(mask_bits, 8, plan.shape, plan.strides)
            return torch.where(passing, grad, grad * slope) + link.sum().to(grad.dtype), None, None, None
        return plan.backward(conform(grad, plan.strides), mask_bits, slope), None, None, None


apply = direct_apply(FusedLeakyReLU)
