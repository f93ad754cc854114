"""One pass that transposes, casts, and adds or drops channels. Its gradient is the conversion back."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from normfuse.ops.layout.convert.plan import Plan
from normfuse.ops.layout.form import has_channels_last
from normfuse.runtime import backend
from normfuse.runtime.compat.autograd import direct_apply, needs_reference_backward
from normfuse.runtime.plans import PlanCache, signature

_plans: PlanCache[Plan] = PlanCache()


def convert(x: Tensor, channels_last: bool, dtype: torch.dtype | None = None, channels: int | None = None) -> Tensor:
    """A dense copy of `x`, in new memory. With `channels`, it is cut to that many, or padded with zeros."""
    dtype = dtype or x.dtype
    if x.requires_grad and torch.is_grad_enabled():
        return _apply(x, channels_last, dtype, channels)
    return _copy(x, channels_last, dtype, channels)


def reference(x: Tensor, channels_last: bool, dtype: torch.dtype, channels: int) -> Tensor:
    y = F.pad(x.to(dtype), (0, 0) * (x.dim() - 2) + (0, channels - x.shape[1]))
    return y.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else y.contiguous()


def _copy(x: Tensor, *form: Any) -> Tensor:
    key = (signature(x), form, backend.settings())
    return (_plans.get(key) or _plans.remember(key, Plan(x, *form)))(x)


class Converted(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *form: Any) -> Tensor:
        ctx.form = has_channels_last(x), x.dtype, x.shape[1]
        ctx.set_materialize_grads(False)
        return _copy(x, *form)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is not None:
            grad = (reference if needs_reference_backward(None, grad) else _copy)(grad, *ctx.form)
        return grad, None, None, None


_apply = direct_apply(Converted)
