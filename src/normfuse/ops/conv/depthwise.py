"""A depthwise convolution that no chain takes, with its bias. Only `fuse` calls this."""

import functools
from typing import Any

import torch
from torch import Tensor

from normfuse.ops.chain import stages
from normfuse.ops.chain.spec import Conv
from normfuse.ops.routes.depthwise.convolution import Convolution, plan_convolution, read_shape
from normfuse.ops.shared.autograd import reference_gradients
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


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: tuple[Any, ...]) -> Tensor:
    """`geometry` has the fields of a `Conv`. Calls that the kernels do not take are PyTorch's."""
    plan = backend.TRACED if is_traced() else _find_plan(x, weight, bias, geometry)
    if isinstance(plan, str):
        return stages.convolve(Conv(*geometry), x, weight, bias)
    # Backward must read autocast's copies, since the originals may be overwritten by then.
    given = [v if v is None or v.dtype == plan.dtype else v.to(plan.dtype) for v in (x, weight, bias)]
    return _apply(*given, plan, geometry)


def _find_plan(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: tuple[Any, ...]) -> Convolution | str:
    autocast = autocast_dtype(x)
    key = (signature(x), signature(weight), signature(bias), geometry, autocast, backend.settings())
    if (plan := _plans.get(key)) is None:
        make = functools.partial(plan_convolution, Conv(*geometry), x, weight, bias, autocast)
        plan = _plans.remember(key, backend.plan_or_reason(make, x, weight, bias, optional=True))
    return plan


class Depthwise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, plan: Convolution, geometry: tuple) -> Tensor:
        ctx.call = plan, geometry, x.stride(), weight.stride()
        ctx.save_for_backward(x, weight)
        return plan.forward(x.resolve_neg(), weight.resolve_neg(), None if bias is None else conform(bias, (1,)))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        plan: Convolution
        plan, geometry, *strides = ctx.call
        # A saved-tensor hook may hand back other strides.
        (x, weight), needs = map(conform, ctx.saved_tensors, strides), ctx.needs_input_grad[:3]
        if not needs_reference_backward(plan, grad):
            return *plan.backward(conform(grad, plan.strides), x, weight, needs), None, None
        reference = functools.partial(stages.convolve, Conv(*geometry), bias=None)
        dbias = grad.sum((0, *range(2, grad.dim()))) if needs[2] else None
        return *reference_gradients(reference, (x, weight), needs[:2], grad), dbias, None, None


_apply = direct_apply(Depthwise)
