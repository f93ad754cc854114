"""A depthwise convolution that no chain takes, with its bias. Only `fuse` calls this."""

import functools
from typing import Any

import torch
from torch import Tensor

from normfuse.ops.chain.spec import Conv
from normfuse.ops.layout import wrappers
from normfuse.ops.routes import check
from normfuse.ops.routes.depthwise.convolution import Convolution, plan_convolution, read_shape
from normfuse.ops.shared.autograd import no_gradients, reference_gradients
from normfuse.ops.shared.checks import autocast_dtype
from normfuse.ops.shared.memory import conform
from normfuse.runtime import backend
from normfuse.runtime.compat.autograd import direct_apply, needs_reference_backward
from normfuse.runtime.compat.modes import is_traced
from normfuse.runtime.plans import PlanCache, signature

_plans: PlanCache[Convolution | str] = PlanCache()


def may_take(conv: Conv, x: Tensor, weight: Tensor, y: Tensor) -> bool:
    """Judging by a graph's example values."""
    return not isinstance(read_shape(conv, x, weight, y.dtype), str)


def convolve(conv: Conv, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    plan = backend.TRACED if is_traced() else _find_plan(x, weight, bias, conv)
    if isinstance(plan, str):
        return wrappers.convolve(conv, x, weight, bias)
    # Backward must read autocast's copies, since the originals may be overwritten by then.
    given: list[Any] = [v if v is None or v.dtype == plan.dtype else v.to(plan.dtype) for v in (x, weight, bias)]
    if plan.profile.checks_convolutions and check.why_untrusted(plan, conv, *given):
        return wrappers.convolve(conv, x, weight, bias)
    return _apply(*given, plan, conv)


def _find_plan(x: Tensor, weight: Tensor, bias: Tensor | None, conv: Conv) -> Convolution | str:
    autocast = autocast_dtype(x)
    key = (signature(x), signature(weight), signature(bias), conv, autocast, backend.settings())
    if (plan := _plans.get(key)) is None:
        make = functools.partial(plan_convolution, conv, x, weight, bias, autocast)
        plan = _plans.remember(key, backend.plan_or_reason(make, x, weight, bias, optional=True))
    return plan


class Depthwise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, plan: Convolution, conv: Conv) -> Tensor:
        ctx.call = plan, conv, x.stride(), weight.stride()
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, weight)
        return plan.forward(x.resolve_neg(), weight.resolve_neg(), None if bias is None else conform(bias, (1,)))

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return no_gradients(ctx)
        plan: Convolution
        plan, conv, *strides = ctx.call
        # A saved-tensor hook may hand back other strides.
        (x, weight), needs = map(conform, ctx.saved_tensors, strides), ctx.needs_input_grad[:3]
        needs_dx, needs_dweight, needs_dbias = needs
        if not needs_reference_backward(plan, grad):
            return *plan.backward(conform(grad, plan.strides), x, weight, needs), None, None
        reference = functools.partial(wrappers.convolve, conv, bias=None)
        dbias = grad.sum((0, *range(2, grad.dim()))) if needs_dbias else None
        return *reference_gradients(reference, (x, weight), (needs_dx, needs_dweight), grad), dbias, None, None


_apply = direct_apply(Depthwise)
