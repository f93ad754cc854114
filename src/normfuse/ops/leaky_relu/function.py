"""The leaky ReLU kernel as an autograd function."""

from typing import Any

import torch
from torch import Tensor

from normfuse.ops.leaky_relu.plan import Plan
from normfuse.ops.shared.autograd import unpack_bits
from normfuse.ops.shared.memory import conform
from normfuse.runtime import torch_private


class FusedLeakyReLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, plan: Plan, slope: float, in_place: bool) -> tuple[Tensor, Tensor]:
        out, gates = plan.forward(x, slope, in_place)
        if in_place:
            ctx.mark_dirty(x)
        # An empty output ties dx to x, which is not saved. So a second derivative is zero, as in PyTorch, not an error.
        link = x.new_empty(0)
        ctx.save_for_backward(gates, link)
        ctx.call = plan, slope
        return out, link

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor, None, None, None]:
        plan, slope = ctx.call
        gates, link = ctx.saved_tensors
        if torch_private.needs_twin_backward(plan, grad):
            opened = unpack_bits(gates, 8, plan.shape, plan.strides)
            return torch.where(opened, grad, grad * slope) + link.sum().to(grad.dtype), None, None, None
        return plan.backward(conform(grad, plan.strides), gates, slope), None, None, None


apply = torch_private.direct_apply(FusedLeakyReLU)
