"""What follows a batch norm in squeeze-and-excitation, drop-path and a network's head. Only `fuse` calls these.

PyTorch broadcasts over channels-last images without vector loads, and gives a global pool a contiguous gradient.
"""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from normfuse.ops.small.broadcast import function
from normfuse.ops.small.broadcast.plan import SMALL_BYTES, Plan
from normfuse.runtime import backend
from normfuse.runtime.compat.modes import is_traced
from normfuse.runtime.compat.tensors import suggests_channels_last
from normfuse.runtime.plans import PlanCache, signature
from normfuse.runtime.profiles import Unsupported

_AVERAGES = {
    "pool": functools.partial(F.adaptive_avg_pool2d, output_size=1),
    "keepdim": functools.partial(torch.mean, dim=(2, 3), keepdim=True),
    "flat": functools.partial(torch.mean, dim=(2, 3)),
}
_plans: PlanCache[Plan | None] = PlanCache()


def mean(x: Tensor, kind: str) -> Tensor:
    """The mean over the pixels, in the form `kind`. The kernel takes only a call with no gradient."""
    plan = None if x.requires_grad and torch.is_grad_enabled() else _find_plan(x, None)
    if plan is None:
        return _AVERAGES[kind](x)
    images, channels = x.shape[:2]
    step = channels if kind == "pool" and suggests_channels_last(x) else 1
    rank = 2 if kind == "flat" else 4
    return plan.means(x, (images, channels, 1, 1)[:rank], (channels, 1, step, step)[:rank])


def average(x: Tensor, kind: str) -> tuple[Tensor, Tensor]:
    """`x` for its other readers, who may not write to it, and its `mean`."""
    plan = _find_plan(x, None) if x.requires_grad and torch.is_grad_enabled() else None
    return (x, mean(x, kind)) if plan is None else function.averaged(x, plan, functools.partial(mean, x, kind))


def scale(x: Tensor, factor: Tensor, factor_first: bool) -> Tensor:
    """`x * factor`, for a factor of shape (N, C, 1, 1) or (N, 1, 1, 1). The order can decide the result's strides."""
    plan = _find_plan(x, factor)
    if plan is None:
        return factor * x if factor_first else x * factor
    return function.scaled(x, factor, plan)


def _find_plan(x: Tensor, factor: Tensor | None) -> Plan | None:
    if is_traced() or x.is_neg():
        return None
    key = (signature(x), signature(factor), backend.settings())
    return _plans[key] if key in _plans else _plans.remember(key, _plan(x, factor))


def _plan(x: Tensor, factor: Tensor | None) -> Plan | None:
    try:
        profile = backend.kernel_profile(x.device)
        large = profile.needs_int64(x.numel())
    except Unsupported:
        return None
    if large or profile.grid_within_cores or (x.dtype == torch.float64 and not profile.float64):
        return None
    if x.nbytes < (SMALL_BYTES if backend.backend() == "auto" else 1) or not backend.is_plain(x):
        return None
    if x.is_contiguous() or not x.is_contiguous(memory_format=torch.channels_last):
        return None
    if factor is not None:
        fits = factor.shape in ((*x.shape[:2], 1, 1), (len(x), 1, 1, 1)) and backend.is_plain(factor)
        if not fits or (factor.dtype, factor.device) != (x.dtype, x.device):
            return None
    return Plan(profile, x, factor is None or factor.shape[1] > 1)
