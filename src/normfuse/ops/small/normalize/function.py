"""The normalize kernels as an autograd function."""

from typing import Any

import torch
from torch import Tensor

from normfuse.ops.shared.autograd import reference_gradients
from normfuse.ops.shared.memory import conform
from normfuse.ops.small.normalize import reference
from normfuse.ops.small.normalize.plan import Plan
from normfuse.runtime.compat.autograd import direct_apply, needs_reference_backward


class FusedNormalize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor | None, gate: Tensor | None, plan: Plan, eps: float) -> Tensor:
        out, saved = plan.forward((a, b, gate), eps)
        ctx.save_for_backward(a, b, gate, saved)
        ctx.call = plan, eps
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        plan: Plan
        plan, eps = ctx.call
        a, b, gate, saved = ctx.saved_tensors
        strides = (a.stride(), None, None) if gate is None else (a.stride(), b.stride(), gate.stride())
        # Saved-tensor hooks may hand back other strides than those planned for.
        if needs_reference_backward(plan, grad) or strides != plan.operand_strides:

            def normalized(a: Tensor, b: Tensor | None, gate: Tensor | None) -> Tensor:
                return reference.blend_normalize(a, b, gate, plan.dim, eps, plan.clamp, plan.dtype)

            return *reference_gradients(normalized, (a, b, gate), plan.needs_grad, grad), None, None
        return *plan.backward((a, b, gate), saved, conform(grad, plan.strides), eps), None, None


apply = direct_apply(FusedNormalize)
