"""Leaky ReLU that saves one bit an element for backward. Its reference is `F.leaky_relu`."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from normfuse.ops.shared.autograd import no_gradients, unpack_bits
from normfuse.ops.shared.memory import conform
from normfuse.ops.small import frame
from normfuse.ops.small.leaky_relu.plan import SMALL_BYTES, Plan
from normfuse.runtime import backend, tracing
from normfuse.runtime.compat import tensors
from normfuse.runtime.compat.autograd import direct_apply, needs_reference_backward

_ALWAYS_SMALL = SMALL_BYTES // 8


def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    """`F.leaky_relu`, saving one bit an element for backward instead of the tensor."""
    # A small call costs so little that finding its plan would add a fifth.
    if type(input) is Tensor and not torch.compiler.is_dynamo_compiling() and input.numel() < _ALWAYS_SMALL:
        try:
            if backend.is_default():
                return (F.leaky_relu_ if inplace else tensors.leaky_relu)(input, negative_slope)
        except (TypeError, RuntimeError):
            Plan.check(input, negative_slope)
            raise
    plan = frame.find_plan(Plan, (input,), negative_slope)
    if isinstance(plan, str):
        if tracing.keeps_whole(input, negative_slope):
            return tracing.call("leaky_relu", input, negative_slope, inplace)
        return F.leaky_relu(input, negative_slope, inplace)
    slope = float(negative_slope)
    if inplace and not _may_overwrite(input, plan):
        if backend.backend() == "auto":
            return F.leaky_relu(input, slope, inplace=True)
        return input.copy_(leaky_relu(input, slope))
    x = conform(input, plan.strides)
    if any(plan.needs_grad):
        return _apply(x, plan, slope, bool(inplace))[0]
    if inplace:
        torch.autograd.graph.increment_version(x)
    return plan.forward((x,), slope, *[x] * bool(inplace))[0]


tracing.OPERATORS["leaky_relu"] = leaky_relu


def _may_overwrite(x: Tensor, plan: Plan) -> bool:
    """False where PyTorch might refuse the write, which it does for an autograd function only after it has run."""
    if not plan.is_dense or x.is_neg() or (x.is_inference() and not torch.is_inference_mode_enabled()):
        return False
    return not (any(plan.needs_grad) and (x.is_leaf or tensors.is_view(x)))


class FusedLeakyReLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, plan: Plan, slope: float, in_place: bool) -> tuple[Tensor, Tensor]:
        out, mask_bits = plan.forward((x,), slope, *[x] * in_place)
        if in_place:
            ctx.mark_dirty(x)
        # An empty output ties dx to x, which is not saved. So a second derivative is zero, as in PyTorch, not an error.
        link = x.new_empty(0)
        ctx.save_for_backward(mask_bits, link)
        ctx.call = plan, slope
        ctx.set_materialize_grads(False)
        return out, link

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, link_grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None and link_grad is None:
            return no_gradients(ctx)
        (plan, slope), (mask_bits, link) = ctx.call, ctx.saved_tensors
        grad = link.new_zeros(plan.shape) if grad is None else grad
        if needs_reference_backward(plan, grad):
            passing = unpack_bits(mask_bits, 8, plan.shape, plan.strides)
            return torch.where(passing, grad, grad * slope) + link.sum().to(grad.dtype), None, None, None
        grad = conform(grad, plan.strides)  # It stands for x too, of which only the form matters.
        return *plan.backward((grad,), mask_bits, grad, slope), None, None, None


_apply = direct_apply(FusedLeakyReLU)
