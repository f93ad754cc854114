"""Leaky ReLU that saves one bit an element for backward. Its reference is `F.leaky_relu`."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from normfuse.ops.shared import checks
from normfuse.ops.shared.memory import conform
from normfuse.ops.small.leaky_relu import function
from normfuse.ops.small.leaky_relu.plan import SMALL_BYTES, Plan
from normfuse.ops.small.leaky_relu.registered import RegisteredPlan
from normfuse.runtime import backend, tracing
from normfuse.runtime.compat import tensors
from normfuse.runtime.compat.modes import is_traced, size_hint
from normfuse.runtime.compat.tensors import is_view
from normfuse.runtime.plans import PlanCache, signature
from normfuse.runtime.profiles import Profile, Unsupported

_ALWAYS_SMALL = SMALL_BYTES // 8
_plans: PlanCache[Plan | str] = PlanCache()


def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    """`F.leaky_relu`, saving one bit an element for backward instead of the tensor."""
    # A small call costs so little that finding its plan would add a fifth.
    if type(input) is Tensor and not torch.compiler.is_dynamo_compiling() and input.numel() < _ALWAYS_SMALL:
        try:
            if backend.is_default():
                return (F.leaky_relu_ if inplace else tensors.leaky_relu)(input, negative_slope)
        except (TypeError, RuntimeError):
            _check(input, negative_slope)
            raise
    if not is_traced():
        key = (signature(input), type(negative_slope), torch.is_grad_enabled(), backend.settings())
        plan = _plans.get(key) or _plans.remember(key, _make_plan(Plan, input, negative_slope))
    elif tracing.records((input,), negative_slope):
        plan = _make_plan(RegisteredPlan, input, negative_slope)
    else:
        _check(input, negative_slope)
        if tracing.keeps_whole(input, negative_slope):
            return tracing.call("leaky_relu", input, negative_slope, inplace)
        plan = backend.TRACED
    if isinstance(plan, str):
        return F.leaky_relu(input, negative_slope, inplace)
    slope = float(negative_slope)
    if inplace and not _may_overwrite(input, plan):
        if backend.backend() == "auto":
            return F.leaky_relu(input, slope, inplace=True)
        return input.copy_(leaky_relu(input, slope))
    x = conform(input, plan.strides)
    if plan.differentiable:
        return function.apply(x, plan, slope, inplace)[0]
    if inplace:
        torch.autograd.graph.increment_version(x)
    return plan.forward(x, slope, inplace)[0]


tracing.OPERATORS["leaky_relu"] = leaky_relu


def _may_overwrite(x: Tensor, plan: Plan) -> bool:
    """False where PyTorch might refuse the write, which it does for an autograd function only after it has run."""
    if not plan.dense or x.is_neg() or (x.is_inference() and not torch.is_inference_mode_enabled()):
        return False
    return not (plan.differentiable and (x.is_leaf or is_view(x)))


def _check(input: Tensor, negative_slope: float) -> None:
    checks.floating("input", input)
    checks.number("negative_slope", negative_slope)


def _make_plan(kind: Any, x: Tensor, negative_slope: float) -> Plan | str:
    _check(x, negative_slope)

    def make(profile: Profile) -> Plan:
        if size_hint(x.numel()) * x.element_size() < SMALL_BYTES and backend.backend() == "auto":
            raise Unsupported("PyTorch's own kernel is faster on a small tensor")
        return kind(profile, x, x.requires_grad and torch.is_grad_enabled())

    return backend.plan_or_reason(make, x)
