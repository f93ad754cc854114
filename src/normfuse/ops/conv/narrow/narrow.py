"""A convolution with no norm: its passes ours or cuDNN's, and its bias, residual and activation in its epilogue."""

import functools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from normfuse.ops import activations
from normfuse.ops.chain.operands import Operands
from normfuse.ops.chain.spec import Conv
from normfuse.ops.conv.narrow import cudnn
from normfuse.ops.conv.narrow import ending as endings
from normfuse.ops.conv.narrow.convolution import CUDNN_IS_FASTER, Convolution, Ending, plan_convolution
from normfuse.ops.conv.narrow.registered import Registered
from normfuse.ops.conv.narrow.tuning import wants_fourth_channel
from normfuse.ops.layout import wrappers
from normfuse.ops.routes import check
from normfuse.ops.shared.autograd import no_gradients, reference_gradients
from normfuse.ops.shared.checks import autocast_dtype
from normfuse.ops.shared.memory import conform, same_places
from normfuse.runtime import backend, tracing
from normfuse.runtime.compat.autograd import (
    direct_apply,
    is_about_a_write,
    needs_reference_backward,
    next_nodes,
    saved_except,
    will_run,
)
from normfuse.runtime.compat.modes import is_traced
from normfuse.runtime.plans import GuardedPlans
from normfuse.runtime.profiles import Profile

NO_ENDING = Ending()


class Plan(NamedTuple):
    conv: Conv
    convolution: Convolution
    ending: Ending | None
    """None if PyTorch's operators must follow."""
    unmasking: endings.Unmasking | None


_plans: GuardedPlans[Plan | str] = GuardedPlans()


def convolve(
    conv: Conv, x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None = None,
    ending: Ending = NO_ENDING,
) -> Tensor:  # fmt: skip
    if is_traced():
        return endings.reference(_for_compiler(conv, x, weight, bias), residual, ending)
    plan = _find_plan(conv, ending, (x, weight, bias, residual))
    if isinstance(plan, str):
        return endings.reference(wrappers.convolve(conv, x, weight, bias), residual, ending)
    # Backward must read autocast's copies, since the originals may be overwritten by then.
    dtype = plan.convolution.dtype
    given: list[Any] = [v if v is None or v.dtype == dtype else v.to(dtype) for v in (x, weight, bias)]
    if plan.convolution.profile.checks_convolutions and _is_untrusted(plan, given, residual is not None):
        return endings.reference(wrappers.convolve(conv, *given), residual, ending)
    if plan.ending is None:
        return endings.reference(_apply(*given, None, plan), residual, ending)
    return _apply(*given, residual, plan)


def _is_untrusted(plan: Plan, given: list[Any], adds: bool) -> bool:
    ending = plan.ending or NO_ENDING

    def epilogue(x: Tensor, weight: Tensor, bias: Tensor | None, y: Tensor) -> tuple[Tensor, Any]:
        residual = y if adds else None
        ended = plan.convolution.forward(x, weight, bias, None, residual, ending)
        return ended, lambda plain: endings.reference(plain, residual, ending)

    has_stages = plan.ending is not None and (adds or ending.activation)
    return bool(check.why_untrusted(plan.convolution, plan.conv, *given, epilogue=epilogue if has_stages else None))


def convolved(conv: Any, t: Operands) -> Operands:
    """A chain's operands after its convolution, which no route has taken."""
    is_product = conv.kind == "linear" or t.conv_weight.shape[-1:] == (1,)
    y = (wrappers.convolve if is_product else convolve)(conv, t.x, t.conv_weight, t.conv_bias)
    return t._replace(x=y, conv_weight=None, conv_bias=None)


def _for_compiler(conv: Conv, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Only for fixed sizes, and where the kernels need no check. Inductor fuses the casts and the padding."""
    is_fixed = all(type(size) is int for size in (*x.shape, *weight.shape))
    make = functools.partial(_plan, conv, NO_ENDING, x, weight, bias, None)
    plan = backend.plan_or_reason(make, x, weight, bias, optional=True) if is_fixed and tracing.records((x,)) else ""
    if isinstance(plan, str) or plan.convolution.profile.checks_convolutions:
        return wrappers.convolve(conv, x, weight, bias)
    given: list[Any] = [None if v is None else v.to(plan.convolution.dtype) for v in (x, weight, bias)]
    if conv.kind == "conv" and wants_fourth_channel(plan.convolution.sizes):
        return _for_compiler(conv, *(F.pad(v.movedim(1, -1), (0, 1)).movedim(-1, 1) for v in given[:2]), given[2])  # type: ignore[call-arg]
    return _apply(*given, None, plan._replace(convolution=Registered(conv, plan.convolution)))  # type: ignore[arg-type]


def _find_plan(conv: Conv, ending: Ending, tensors: tuple[Any, ...]) -> Plan | str:
    modes = (
        autocast_dtype(tensors[0]),
        torch.is_grad_enabled(),
        torch.backends.cudnn.enabled,
        backend.is_deterministic(),
    )
    key = conv, ending, modes, backend.settings()
    try:
        return _plans.find(tensors, key)
    except LookupError:
        plan = backend.plan_or_reason(functools.partial(_plan, conv, ending, *tensors), *tensors, optional=True)
        return _plans.remember(tensors, key, plan) if ending.activation is None or cudnn.can_be_tried() else plan


def _plan(
    conv: Conv, ending: Ending, x: Tensor, weight: Tensor, bias: Tensor | None, residual: Any, profile: Profile
) -> Plan | str:
    found = plan_convolution(conv, x, weight, bias, autocast_dtype(x), profile)
    if isinstance(found, str):
        return found
    is_tracked = torch.is_grad_enabled() and any(v is not None and v.requires_grad for v in (x, weight, bias, residual))
    adds = residual is None or (
        (residual.shape, residual.dtype, residual.device) == (found.shape, found.dtype, x.device)
        and same_places(found.shape, residual.stride(), found.strides)
        and not residual.is_neg()
    )
    unmasks = is_tracked and ending.activation is not None
    suits = adds and (not unmasks or endings.shows_its_mask(*ending[1:3]))
    if not (suits and found.can_end(ending, x, weight, residual)):
        return (
            Plan(conv, found, None, None)
            if found.has_forward or (found.has_backward and is_tracked)
            else CUDNN_IS_FASTER
        )
    return Plan(conv, found, ending, endings.Unmasking(found, ending, x.device) if unmasks else None)


class Narrow(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, plan: Plan
    ) -> Tensor:
        bias = None if bias is None else conform(bias, (1,))
        out = plan.convolution.forward(x, weight, bias, None, residual, plan.ending or NO_ENDING)
        ctx.plan = plan
        ctx.set_materialize_grads(False)
        operands = (x, weight) if any(ctx.needs_input_grad[:3]) else (None, None)
        ctx.save_for_backward(*operands, out if plan.unmasking else None)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return no_gradients(ctx)
        plan: Plan = ctx.plan
        (x, weight, out), (needs_dx, needs_dweight, needs_dbias, needs_dresidual) = _saved(ctx)
        (scale, activation, slope, _), strides, dbias = plan.ending or NO_ENDING, plan.convolution.strides, None
        if needs_reference_backward(plan.convolution, grad):
            if activation is not None:
                passes = activations.ACTIVATIONS[activation].mask(out)  # type: ignore[misc]
                grad = torch.where(passes, grad, grad * slope if slope else 0)
            dy, reference = grad * scale, functools.partial(wrappers.convolve, plan.conv, bias=None)
            dbias = dy.sum((0, *range(2, dy.dim()))) if needs_dbias else None
            found = reference_gradients(reference, (x, weight), (needs_dx, needs_dweight), dy)
            return *found, dbias, grad if needs_dresidual else None, None
        if plan.unmasking:
            grad, dbias = plan.unmasking(conform(grad, strides), conform(out, strides), needs_dbias and scale == 1)
        needs = needs_dx, needs_dweight, needs_dbias and dbias is None
        dx, dweight, sums = plan.convolution.backward(grad if scale == 1 else grad * scale, x, weight, needs)
        return dx, dweight, sums if dbias is None else dbias, grad if needs_dresidual else None, None


def _saved(ctx: Any) -> tuple[Any, Any]:
    """With the gradients to compute. For the residual's alone, eager would not notice a write to the other operands."""
    try:
        return ctx.saved_tensors, ctx.needs_input_grad[:4]
    except RuntimeError as error:
        wanted = list(map(will_run, next_nodes(ctx)))
        if not (is_about_a_write(error) and ctx.needs_input_grad[3]) or any(wanted[:-1]):
            raise
        return saved_except(ctx, {0, 1}, error), (False, False, False, True)


_apply = direct_apply(Narrow)
