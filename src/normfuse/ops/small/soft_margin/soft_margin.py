"""The soft margin loss."""

from typing import Any

import torch
from torch import Tensor

from normfuse.ops.shared import checks
from normfuse.ops.small.soft_margin import function, reference
from normfuse.ops.small.soft_margin.plan import Plan
from normfuse.ops.small.soft_margin.registered import RegisteredPlan
from normfuse.runtime import backend, tracing
from normfuse.runtime.compat.modes import is_traced
from normfuse.runtime.plans import PlanCache, signature

REDUCTIONS = ("none", "sum", "mean")

_plans: PlanCache[Plan | str] = PlanCache()


def soft_margin_loss(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    """`log(1 + exp(-target * input))`, finite whenever the exact result fits the dtype.

    Args:
        target: of any real dtype. It broadcasts up to the input's shape.
        reduction: "none", "sum" or "mean".
    """
    return loss(input, target, reduction)


def loss(x: Tensor, target: Tensor, reduction: str) -> Tensor:
    """`soft_margin_loss` with positional arguments, as fused graphs call it."""
    plan = find_plan(x, target, reduction)
    if isinstance(plan, str):
        if tracing.keeps_whole(x):
            return tracing.call("soft_margin", x, target, reduction)
        return reference.soft_margin_loss(x, target, reduction, _result_dtype(x))
    if x.is_neg() or target.is_neg():
        return loss(x.resolve_neg(), target.resolve_neg(), reduction)
    return function.apply(x, target, plan) if any(plan.needs_grad) else plan.forward(x, target)


tracing.OPERATORS["soft_margin"] = loss


def check_reduction(reduction: object) -> None:
    if reduction not in REDUCTIONS:
        raise ValueError(f"reduction is {reduction!r}, but must be one of {', '.join(map(repr, REDUCTIONS))}")


def find_plan(x: Tensor, target: Tensor, reduction: str) -> Plan | str:
    """Checks the arguments and plans the call, once for each signature. A string is the reason to use PyTorch."""
    check_reduction(reduction)
    if is_traced():
        _check(x, target)
        return _plan(RegisteredPlan, x, target, reduction) if tracing.records((x, target)) else backend.TRACED
    key = (signature(x), signature(target), reduction, torch.is_grad_enabled(), checks.autocasts(x), backend.settings())
    if plan := _plans.get(key):
        return plan
    _check(x, target)
    return _plans.remember(key, _plan(Plan, x, target, reduction))


def _plan(kind: Any, x: Tensor, target: Tensor, reduction: str) -> Plan | str:
    if target.device != x.device:
        return "the target is a scalar on the CPU"
    needs_grad = tuple(tensor.requires_grad and torch.is_grad_enabled() for tensor in (x, target))
    return backend.plan_or_reason(
        lambda profile: kind(profile, x, target, reduction, _result_dtype(x), needs_grad), x, target
    )


def _result_dtype(x: Tensor) -> torch.dtype:
    return torch.float32 if x.element_size() == 2 and checks.autocasts(x) else x.dtype


def _check(x: Tensor, target: Tensor) -> None:
    checks.floating("input", x)
    checks.real("target", target)
    if not checks.is_host_scalar(target):
        checks.same_device("target", target, "input", x)
    if checks.broadcast_shape(input=x, target=target) != x.shape:
        raise RuntimeError(
            f"target has shape {tuple(target.shape)}, but must broadcast up to the input's {tuple(x.shape)}"
        )
