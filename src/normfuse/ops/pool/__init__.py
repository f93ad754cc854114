"""Batch norm, an activation and a 2-D max-pool, with the activation never written to memory."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from normfuse.ops import batch_norm
from normfuse.ops.batch_norm.checks import check_batch_norm
from normfuse.ops.batch_norm.plan import Maybe
from normfuse.ops.pool import function
from normfuse.ops.pool.plan import LARGEST_WINDOW, Plan, Window, channels_last
from normfuse.ops.pool.registered import RegisteredPlan
from normfuse.ops.shared import checks
from normfuse.ops.shared.memory import same_places
from normfuse.runtime import backend, compiler, notes, torch_private
from normfuse.runtime.plans import GuardedPlans
from normfuse.runtime.profiles import Unsupported

_plans: GuardedPlans[Plan | None] = GuardedPlans()


def batch_norm_max_pool(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    kernel_size: int | tuple[int, int],
    stride: int | tuple[int, int] | None = None,
    padding: int | tuple[int, int] = 0,
    dilation: int | tuple[int, int] = 1,
    ceil_mode: bool = False,
    activation: str | None = None,
    negative_slope: float = 0.01,
) -> Tensor:
    """`F.max_pool2d(batch_norm(..., activation=activation), ...)`. The pooling is fused for channels-last input."""
    window = as_window(kernel_size, stride, padding, dilation, ceil_mode)
    return chain(
        input, running_mean, running_var, weight, bias, training, momentum, eps, window, activation, negative_slope
    )


def as_window(*arguments: Any, **named: Any) -> tuple[Any, ...]:
    """The fields of `Window`, in a form that can be part of a plan's key."""
    return tuple(tuple(value) if isinstance(value, list) else value for value in Window(*arguments, **named))


def chain(
    x: Tensor,
    running_mean: Maybe,
    running_var: Maybe,
    weight: Maybe,
    bias: Maybe,
    training: bool,
    momentum: float,
    eps: float,
    window: tuple[Any, ...],
    activation: str | None,
    slope: float,
    counter: Maybe = None,
    fork: bool = False,
    stock: bool = False,
) -> Any:
    """`batch_norm.chain` with a window in the residual's place."""
    arguments = (x, running_mean, running_var, weight, bias, training, momentum, eps)
    traced = torch_private.must_use_twin()
    if traced and compiler.keeps_whole(x, momentum, eps, slope):
        return compiler.call("pool", *arguments, window, activation, slope, counter, fork, stock)
    plan = None
    if not traced or compiler.records((x,), momentum, eps, slope):
        plan = _route(arguments, window, activation, slope, counter, traced)
    if plan is None or x.is_neg():
        if not (stock or traced):  # Before the statistics move.
            _check_window(x, window)
        out = F.max_pool2d(batch_norm.chain(*arguments, None, activation, slope, counter, False, stock), *window)
        return (out, out) if fork else out
    buffers, scalars = (running_mean, running_var, counter), (float(momentum), float(eps), float(slope))
    if plan.differentiable:
        checks.saveable(x, None)
        out = function.apply(x, weight, bias, (plan, buffers, scalars, fork))
    else:
        out = plan.forward(x, weight, bias, buffers, scalars)[0]
        out = (out, out) if fork else out
    if counter is not None:
        torch.autograd.graph.increment_version(counter)
    if (heard := notes.listener.get()) is not None:
        heard.append(notes.Note(plan.route, None))
    return out


compiler.OPERATORS["pool"] = chain


def _check_window(x: Any, window: tuple[Any, ...]) -> None:
    checks.floating("input", x)
    if x.dim() != 4:
        raise RuntimeError(f"input has shape {tuple(x.shape)}, but needs 4 dimensions: (N, C, H, W)")
    F.max_pool2d(torch.empty(tuple(map(torch_private.size_hint, x.shape)), device="meta"), *window)


def _pooled(length: int, size: int, stride: int, padding: int, ceil_mode: bool) -> int:
    """With `ceil_mode` the last window may hang over the end, but must start before the padding."""
    reach = length + 2 * padding - size
    return (min(reach + stride - 1, length + padding - 1) if ceil_mode else reach) // stride + 1


def _pair(value: Any) -> tuple[int, ...]:
    values = value if isinstance(value, tuple) else (value,)
    return tuple(map(int, values * (2 // len(values))))


def _route(arguments: tuple, window: tuple, activation: Any, slope: Any, counter: Maybe, traced: bool) -> Plan | None:
    """A plan, or None for batch norm and then PyTorch's pooling. Bad arguments get their errors on that route."""
    x, *per_channel, training, momentum, eps = arguments
    tensors = (x, *per_channel, counter)
    others = (
        training,
        type(training),
        type(momentum),
        eps,
        window,
        activation,
        type(slope),
        torch.is_grad_enabled(),
        backend.settings(),
    )
    try:
        if not traced:
            return _plans.find(tensors, others)
    except LookupError:
        pass
    try:
        check_batch_norm(x, *per_channel, training, momentum, eps, None, activation, slope, 1)  # type: ignore[call-arg]
        _check_window(x, window)
        profile = backend.kernel_profile(x.device)
        size, stride, padding, dilation = map(_pair, (window[0], window[1] or window[0], *window[2:4]))
        shape = (*x.shape[:2], *map(_pooled, x.shape[2:], size, stride, padding, window[4:] * 2))
        given = [tensor for tensor in tensors if tensor is not None]
        suits = (
            all(backend.is_plain(tensor) and tensor.device == x.device for tensor in given)
            and all(tensor is None or tensor.stride() == (1,) for tensor in per_channel)
            and (counter is None or (counter.dtype, counter.numel()) == (torch.int64, 1))
            # With one channel or one pixel, the strides do not tell the format.
            and x.numel() > 0 and same_places(x.shape, x.stride(), channels_last(x.shape)) and not x.is_contiguous()
            and dilation == (1, 1) and size[0] * size[1] <= LARGEST_WINDOW
            and not profile.needs_int64(x.numel()) and not profile.needs_int64(math.prod(shape))
            and (profile.float64 or x.dtype != torch.float64)
        )  # fmt: skip
        if not suits:
            raise Unsupported("the pooling is left to PyTorch")
        differentiable = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in given)
        kind = RegisteredPlan if traced else Plan
        plan = kind(profile, x, shape, (*size, *stride, *padding), bool(training), activation, differentiable)
    except (TypeError, ValueError, RuntimeError):
        plan = None
    return plan if traced else _plans.remember(tensors, others, plan)
