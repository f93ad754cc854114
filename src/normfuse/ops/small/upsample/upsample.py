"""`F.interpolate` in a linear mode, with its result in any dtype. Only `fuse` calls this."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from normfuse.ops.shared.autograd import no_gradients, reference_gradients
from normfuse.ops.small.upsample.plan import Plan
from normfuse.runtime import backend
from normfuse.runtime.compat.autograd import direct_apply, needs_reference_backward
from normfuse.runtime.plans import GuardedPlans, accumulator

MODES = {4: "bilinear", 5: "trilinear"}
_plans: GuardedPlans[Plan | str] = GuardedPlans()


def upsample(x: Tensor, size: Any, factor: Any, aligned: bool, dtype: torch.dtype) -> Tensor:
    """It has a `size` or a whole `factor`, each for all axes or for each."""
    given = factor if size is None else size
    given = tuple(given) if isinstance(given, tuple | list) else (given,) * (x.dim() - 2)
    sizes = given if factor is None else tuple(int(own * by) for own, by in zip(x.shape[2:], given, strict=True))
    if sizes == x.shape[2:] and x.stride(1) == 1:
        return x.to(dtype, copy=True)
    key = sizes, aligned, dtype, backend.settings()
    try:
        plan = _plans.find((x,), key)
    except LookupError:
        plan = backend.plan_or_reason(lambda profile: Plan(x, sizes, aligned, dtype, profile), x, optional=True)
        _plans.remember((x,), key, plan)
    if isinstance(plan, str) or x.is_neg():
        return _reference(x, sizes, aligned).to(dtype)
    return _apply(plan, aligned, x)


def _reference(x: Tensor, sizes: Any, aligned: bool) -> Tensor:
    return F.interpolate(x, sizes, mode=MODES[x.dim()], align_corners=aligned)


class Upsampled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: Plan, aligned: bool, x: Tensor) -> Tensor:
        ctx.call = plan, aligned
        ctx.set_materialize_grads(False)
        return plan.forward(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        plan, aligned = ctx.call
        if grad is None:
            return no_gradients(ctx)
        if not needs_reference_backward(None, grad):
            return None, None, plan.backward(grad)
        x = torch.zeros(plan.shape, dtype=accumulator(grad.dtype), device=grad.device, requires_grad=True)
        return None, None, *reference_gradients(lambda x: _reference(x, grad.shape[2:], aligned), [x], [True], grad)


_apply = direct_apply(Upsampled)
