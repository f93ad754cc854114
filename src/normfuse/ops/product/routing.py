"""Decides, once for each signature, whether a product is fused and by which route."""

from typing import Any

import torch
from torch import Tensor

from normfuse.ops.batch_norm.checks import check_batch_norm
from normfuse.ops.product import tuning
from normfuse.ops.product.describe import describe
from normfuse.ops.product.plan_epilogue import EpiloguePlan
from normfuse.ops.product.plan_gram import GramPlan
from normfuse.ops.product.plan_whole import WholePlan
from normfuse.ops.product.problem import Maybe, Plan
from normfuse.ops.product.registered import RegisteredPlan
from normfuse.ops.shared import checks
from normfuse.ops.shared.memory import same_places
from normfuse.runtime import backend
from normfuse.runtime.plans import GuardedPlans
from normfuse.runtime.profiles import Unsupported

_PLANS: dict[str, Any] = {"whole": WholePlan, "gram": GramPlan, "epilogue": EpiloguePlan}
_plans: GuardedPlans[Plan | None] = GuardedPlans()


def route(
    matrix: Tensor,
    offset: Maybe,
    geometry: Any,
    x: Tensor,
    running_mean: Maybe,
    running_var: Maybe,
    weight: Maybe,
    bias: Maybe,
    training: bool,
    momentum: float,
    eps: float,
    residual: Maybe,
    activation: str | None,
    slope: float,
    counter: Maybe,
    deferred: bool = False,
    traced: bool = False,
) -> Plan | None:
    """A plan, or None for the library's product and then batch norm. Bad arguments get their errors on that route.

    `deferred` is for the branches of a residual unit. A residual then only stands in for a tensor of its shape.
    """
    autocast = torch.get_autocast_dtype("cuda" if x.is_cuda else "cpu") if checks.autocasts(x) else None
    tensors = (x, matrix, offset, running_mean, running_var, weight, bias, residual, counter)
    others = (
        geometry, training, type(momentum), eps, activation, type(slope), deferred, autocast, torch.is_grad_enabled(),
        backend.settings(), type(training),
    )  # fmt: skip
    try:
        if not traced:
            return _plans.find(tensors, others)
    except LookupError:
        pass
    per_channel = (offset, running_mean, running_var, weight, bias)
    given = [tensor for tensor in tensors if tensor is not None]
    try:
        if any(not backend.is_plain(t) or t.layout != torch.strided or t.device != x.device for t in given):
            raise Unsupported("the tensors are not all plain, and on one device")
        differentiable = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in given)
        if geometry is None and differentiable and not matrix.requires_grad:
            raise Unsupported("a frozen linear layer does not keep its input, so the caller may overwrite it")
        added = residual is not None
        problem = describe(x, matrix, offset, geometry, autocast, training, activation, added, differentiable)
        check_batch_norm(
            problem.stand_in(), *per_channel[1:], training, momentum, eps, residual, activation, slope, world=1
        )
        if residual is not None and not (
            (residual.shape, residual.dtype) == (problem.shape, problem.dtype)
            and (deferred or same_places(problem.shape, residual.stride(), problem.strides))
        ):
            raise Unsupported("the residual differs in shape, dtype or strides")
        if not all(tensor is None or tensor.stride() == (1,) for tensor in per_channel):
            raise Unsupported("a per-channel tensor has gaps")
        if counter is not None and (counter.dtype, counter.numel()) != (torch.int64, 1):
            raise Unsupported("the batch counter is not one int64")
    except (TypeError, ValueError, RuntimeError):
        return None if traced else _plans.remember(tensors, others, None)
    shape = tuning.Shape(problem.rows, problem.k, problem.n, problem.dtype.itemsize)
    traits = (problem.training, problem.differentiable, problem.residual or deferred)
    if traced:
        name = tuning.choose_symbolic_route(shape, *traits)
        return RegisteredPlan(name, problem) if name in ("whole", "gram") else None
    name = tuning.choose_route(shape, *traits)
    if name == "library" or (name == "epilogue" and not (problem.training and problem.walk == (1,))):
        return _plans.remember(tensors, others, None)
    return _plans.remember(tensors, others, _PLANS[name](problem))
