"""The statistics finalize step on its own: from raw sums to a scale and a shift."""

import contextlib
import numbers
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normfuse.ops.chain.checks import as_training
from normfuse.ops.chain.norms import check_running_statistics, check_scalars
from normfuse.ops.shared import checks
from normfuse.ops.shared.memory import cdiv
from normfuse.ops.shared.registered import Call, Operator, dtype_name
from normfuse.runtime import backend, profiles, tracing
from normfuse.runtime.compat.modes import is_traced
from normfuse.runtime.launch import Launch
from normfuse.runtime.plans import GuardedPlans, PlanCache, accumulator, signature
from normfuse.runtime.profiles import Profile

_BLOCK = 128
_launches: PlanCache[Launch | str] = PlanCache()
_checked: GuardedPlans[None] = GuardedPlans()


class BatchNormStatistics(NamedTuple):
    """Batch norm's output is `input * scale + shift`."""

    mean: Tensor
    invstd: Tensor
    scale: Tensor
    shift: Tensor


class _Vectors(NamedTuple):
    sum: Any
    sum_of_squares: Any
    running_mean: Any
    running_var: Any
    weight: Any
    bias: Any


def batch_norm_finalize(
    sum: Tensor | None,
    sum_of_squares: Tensor | None,
    count: int | Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    unbiased: bool = True,
    dtype: torch.dtype | None = None,
) -> BatchNormStatistics:
    """Turns per-channel sums into batch norm's statistics, and updates the running statistics. Not differentiable.

    Args:
        sum, sum_of_squares: over `count` values of each channel. Per-channel tensors are (C,) or (1, 1, 1, C), and
            the results have the shape of the first one used.
        count: an int or a 0-d tensor.
        training: if False, the running statistics are folded and left alone, and the sums and `count` are ignored.
        unbiased: whether `running_var` moves towards `var * count / (count - 1)`, or towards `var`.
        dtype: that of `scale` and `shift`; float32 by default.
    """
    training = as_training(training)
    if not training:
        sum = sum_of_squares = count = None
    tensors = _Vectors(sum, sum_of_squares, running_mean, running_var, weight, bias)
    dtype = torch.float32 if dtype is None else dtype
    first: Any = next((tensor for tensor in tensors if tensor is not None), None)
    _check_once(first, tensors, training, momentum, eps, dtype)
    if training:
        _check_count(count, first, least=2 if unbiased and running_var is not None else 1)
    if isinstance(count, Tensor) and count.device != first.device:
        count = count.to(first.device) if torch.compiler.is_compiling() else count.item()  # type: ignore[assignment]
    arguments = ((*tensors, count), training, momentum, eps, bool(unbiased), dtype)
    whole = tracing.keeps_whole(first, momentum, eps)
    results = tracing.call("finalize", *arguments) if whole else _finalize(*arguments)
    return BatchNormStatistics(*(result.view(first.shape) for result in results))


@torch.no_grad()
def _finalize(given: tuple, training: bool, momentum: float, eps: float, unbiased: bool, dtype: torch.dtype) -> Any:
    *tensors, count = given
    whole = _Vectors(*tensors)
    flat = _Vectors(*[None if v is None else v.reshape(-1).contiguous().resolve_neg() for v in whole])
    on_device, on_host = (count, 0) if isinstance(count, Tensor) else (None, count or 0)
    first = next(tensor for tensor in flat if tensor is not None)
    scalars, launch = (float(momentum), float(eps)), _plan(tensors, count, first, unbiased, dtype, momentum, eps)
    inputs = first, flat.sum, flat.sum_of_squares, on_device, flat.weight, flat.bias
    options = {"unbiased": unbiased, "dtype": dtype_name(dtype)}
    call = Call(inputs, options, scalars, (on_host,), (flat.running_mean, flat.running_var, None))
    if isinstance(launch, str):
        values = _reference(flat, count, *scalars, unbiased)
        results = [value.to(to, copy=True) for value, to in zip(values, _dtypes(call), strict=True)]
    else:
        results = _REGISTERED(call, updates_stats=training) if launch is None else _run(launch, call)
    for buffer, moved in ((whole.running_mean, flat.running_mean), (whole.running_var, flat.running_var)):
        if training and buffer is not None and moved is not None:
            if buffer.is_contiguous() and not isinstance(launch, str):
                torch.autograd.graph.increment_version(buffer)
            else:
                buffer.copy_(moved.view(buffer.shape))
    return results


def _dtypes(call: Call) -> list[torch.dtype]:
    return [accumulator(call.tensors[0].dtype)] * 2 + [getattr(torch, call.options["dtype"])] * 2


def _allocate(call: Call) -> list[Tensor]:
    first = call.tensors[0]
    return [torch.empty(first.shape, dtype=dtype, device=first.device) for dtype in _dtypes(call)]


def _run(launch: Launch, call: Call) -> list[Tensor]:
    mean, invstd, scale, shift = results = _allocate(call)
    (_, sums, squares, count, weight, bias), (running_mean, running_var, _) = call.tensors, call.buffers
    (momentum, eps), [host_count] = call.scalars, call.sizes
    launch(
        sums=sums, squares=squares, count=count, running_mean=running_mean, running_var=running_var, weight=weight,
        bias=bias, mean_out=mean, invstd_out=invstd, scale_out=scale, shift_out=shift,
        momentum=momentum, eps=eps, host_count=float(host_count),
    )  # fmt: skip
    return results


_REGISTERED = Operator(
    "batch_norm_finalize",
    4,
    lambda call: _launch(call.profile, call.tensors[0], call.options["unbiased"]),
    _run,
    _allocate,
    has_buffers=True,
)
tracing.OPERATORS["finalize"] = _finalize


def _check_once(first: Any, tensors: _Vectors, training: bool, momentum: Any, eps: Any, dtype: Any) -> None:
    if is_traced():
        return _check(tensors, training, momentum, eps, dtype)
    key = (first, *tensors), (training, type(momentum), eps, dtype)
    with contextlib.suppress(LookupError):
        return _checked.find(*key)
    _check(tensors, training, momentum, eps, dtype)
    _checked.remember(*key, None)


def _check(tensors: _Vectors, training: bool, momentum: Any, eps: Any, dtype: Any) -> None:
    check_scalars(training, momentum, eps)
    check_running_statistics(tensors.running_mean, tensors.running_var, training)
    if dtype not in backend.FLOATS:
        raise TypeError(f"dtype is {dtype}, but must be float16, bfloat16, float32 or float64")
    given = [
        (n, t) for n, t in zip(_Vectors._fields, tensors, strict=True) if t is not None or (training and "sum" in n)
    ]
    first_name, first = given[0]
    for name, tensor in given:
        checks.floating(name, tensor)
        checks.same_device(name, tensor, first_name, first)
        channels = first.shape[-1] if first.dim() else 1
        if tensor.dim() not in (1, 4) or tensor.numel() != channels or tensor.shape[-1] != channels:
            raise RuntimeError(
                f"{name} has shape {tuple(tensor.shape)}, but needs ({channels},) or (1, 1, 1, {channels})"
            )


def _check_count(count: Any, first: Tensor, least: int) -> None:
    if isinstance(count, Tensor) and count.dim() == 0 and not count.is_complex():
        if count.device.type != "cpu":
            checks.same_device("count", count, "sum", first)
            return
    elif not isinstance(count, numbers.Integral | torch.SymInt):
        raise TypeError(f"count is {count!r}, but must be an int or a 0-d tensor")
    if not (isinstance(count, Tensor) and torch.compiler.is_compiling()) and count < least:  # type: ignore[operator]
        raise ValueError(f"count is {count}, but must be at least {least} in training")


def _plan(tensors: list[Tensor | None], count: Any, first: Tensor, unbiased: bool, dtype: Any, *scalars: Any) -> Any:
    """A launch, or None for the registered operator, or the reason to use PyTorch."""
    if is_traced():
        return (
            backend.plan_or_reason(lambda _: None, *tensors)
            if tracing.records(tuple(tensors), *scalars)
            else backend.TRACED
        )
    key = (*map(signature, tensors), signature(count), unbiased, dtype, backend.settings())
    return _launches.get(key) or _launches.remember(
        key, backend.plan_or_reason(lambda profile: _launch(profile, first, unbiased), *tensors)
    )


def _launch(profile: Profile, first: Tensor, unbiased: bool) -> Launch:
    from normfuse.ops.routes.batch_norm.kernels_statistics import finalize_kernel

    channels = first.numel()
    profile.needs_int64(channels)
    return Launch(
        finalize_kernel, profile, first.device, programs=min(cdiv(channels, _BLOCK), profile.max_grid), warps=4,
        tile=_BLOCK, double=profile.float64,
        channels=channels, UNBIASED=unbiased, BLOCK=_BLOCK, DOUBLE=profile.float64,
    )  # fmt: skip


def _reference(flat: _Vectors, count: Any, momentum: float, eps: float, unbiased: bool) -> tuple[Tensor, ...]:
    wide = torch.float64 if profiles.has_float64(next(t for t in flat if t is not None).device) else torch.float32
    sums, squares, old_mean, old_variance, weight, bias = (None if t is None else t.to(wide) for t in flat)
    if sums is None or squares is None:
        assert old_mean is not None and old_variance is not None
        mean, variance = old_mean, old_variance
    else:
        n = count.to(wide) if isinstance(count, Tensor) else sums.new_full((), count)
        mean = sums / n
        variance = (squares / n - mean * mean).clamp_min(0)
        targets = (mean, variance * (n / (n - 1)) if unbiased else variance)
        for buffer, old, target in zip(
            (flat.running_mean, flat.running_var), (old_mean, old_variance), targets, strict=True
        ):
            if buffer is not None and old is not None:
                buffer.copy_(torch.where(n > int(unbiased), (1 - momentum) * old + momentum * target, old))
    invstd = 1 / torch.sqrt(variance + eps)
    scale = invstd if weight is None else weight * invstd
    return mean, invstd, scale, (0 if bias is None else bias) - mean * scale
