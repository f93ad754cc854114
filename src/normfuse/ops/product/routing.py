"""Decides, once for each signature, whether a product is fused and by which route."""

import math
from typing import Any

import torch
from torch import Tensor

from normfuse.ops.batch_norm.checks import check_batch_norm
from normfuse.ops.product import tuning
from normfuse.ops.product.plan_epilogue import EpiloguePlan
from normfuse.ops.product.plan_gram import GramPlan
from normfuse.ops.product.plan_whole import WholePlan
from normfuse.ops.product.problem import Geometry, Maybe, Plan, Problem
from normfuse.ops.shared import checks
from normfuse.ops.shared.memory import dense_strides, is_dense, same_places, walk
from normfuse.runtime import backend, torch_private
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
) -> Plan | None:
    """A plan, or None for the library's product and then batch norm. Bad arguments get their errors on that route.

    `deferred` is for the branches of a residual unit. A residual then only stands in for a tensor of its shape.
    """
    autocast = torch.get_autocast_dtype("cuda" if x.is_cuda else "cpu") if checks.autocasts(x) else None
    tensors = (x, matrix, offset, running_mean, running_var, weight, bias, residual, counter)
    others = (
        geometry, training, type(momentum), eps, activation, type(slope), deferred, autocast, torch.is_grad_enabled(),
        backend.settings(),
    )  # fmt: skip
    try:
        return _plans.find(tensors, others)
    except LookupError:
        pass
    per_channel = (offset, running_mean, running_var, weight, bias)
    given = [tensor for tensor in tensors if tensor is not None]
    try:
        if any(
            type(t) not in backend.PLAIN_TENSORS or t.layout != torch.strided or t.device != x.device for t in given
        ):
            raise Unsupported("the tensors are not all plain, and on one device")
        differentiable = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in given)
        problem = _describe(x, matrix, offset, geometry, autocast, training, activation, residual, differentiable)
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
        return _plans.remember(tensors, others, None)
    shape = tuning.Shape(problem.rows, problem.k, problem.n, problem.dtype.itemsize)
    name = tuning.choose_route(shape, problem.training, problem.differentiable, problem.residual or deferred)
    if name == "library" or (name == "epilogue" and not (problem.training and problem.walk == (1,))):
        return _plans.remember(tensors, others, None)
    return _plans.remember(tensors, others, _PLANS[name](problem))


def is_pointwise(matrix: Tensor, geometry: Any) -> bool:
    """Whether this is a linear layer, or a 1x1 convolution of a rank that has a channels-last format."""
    if geometry is None:
        return matrix.dim() == 2
    _, padding, _, groups = geometry
    unpadded = padding in ("valid", 0) or (isinstance(padding, tuple | list) and not any(padding))
    return matrix.dim() in (4, 5) and all(size == 1 for size in matrix.shape[2:]) and unpadded and groups == 1


def _describe(
    x: Tensor,
    matrix: Tensor,
    offset: Maybe,
    geometry: Any,
    autocast: torch.dtype | None,
    training: bool,
    activation: str | None,
    residual: Maybe,
    differentiable: bool,
) -> Problem:
    profile, dtype = backend.kernel_profile(x.device), autocast or x.dtype
    factors = [tensor for tensor in (x, matrix, offset) if tensor is not None]
    allowed = backend.FLOATS[:3] if autocast else (dtype,)
    if not profile.fused_products or dtype == torch.float64 or any(t.dtype not in allowed for t in factors):
        raise Unsupported("the device or the dtypes do not suit")
    if not is_pointwise(matrix, geometry) or x.dim() != matrix.dim() or x.shape[1] != matrix.shape[1]:
        raise Unsupported("it is not a product of rows")
    (n, k), spatial = matrix.shape[:2], x.dim() - 2
    if offset is not None and offset.shape != (n,):
        raise Unsupported("the bias has another shape")
    # With one channel, the strides do not tell the format.
    if not (x.numel() and n and x.movedim(1, -1).is_contiguous() and is_dense(matrix)) or (spatial and k == 1):
        raise Unsupported("the input is not dense with its channels last")
    steps = _per_dimension(geometry[0], spatial) if spatial else ()
    if spatial:
        _per_dimension(geometry[1] if geometry[1] != "valid" else 0, spatial, least=0)
        _per_dimension(geometry[2], spatial)
    read = x.detach()[(slice(None), slice(None), *(slice(None, None, step) for step in steps))]
    shape, places = (x.shape[0], n, *read.shape[2:]), walk(read, [*range(x.dim() - 1, 1, -1), 0])
    if profile.needs_int64(max(x.numel(), math.prod(shape))):
        raise Unsupported("the product kernels use 32-bit offsets")
    order = (x.dim(), 0, *range(spatial, 0, -1))
    if spatial and not any(map(torch_private.suggests_channels_last, (x, matrix))):
        if math.prod(shape[2:]) > 1:
            raise Unsupported("the convolution's output would be contiguous")
        order = tuple(range(x.dim(), 0, -1))
    if not spatial and differentiable and not matrix.requires_grad:
        raise Unsupported("a frozen linear layer does not keep its input, so the caller may overwrite it")
    return Problem(
        profile, x.device, dtype, geometry and Geometry(*geometry), math.prod(shape) // n, k, n,
        walk=tuple(value if index % 2 else value // k for index, value in enumerate(places)),
        input_rows=x.numel() // k, input_strides=x.stride(), matrix_strides=matrix.stride(), matrix_dtype=matrix.dtype,
        shape=shape, strides=dense_strides(shape, order),
        training=bool(training), activation=activation, residual=residual is not None, differentiable=differentiable,
    )  # fmt: skip


def _per_dimension(value: Any, count: int, least: int = 1) -> tuple[int, ...]:
    values = tuple(value) if isinstance(value, tuple | list) else (value,)
    if len(values) not in (1, count) or any(type(one) is not int or one < least for one in values):
        raise Unsupported(f"{value!r} is not an integer for each dimension")
    return values * (count // len(values))
