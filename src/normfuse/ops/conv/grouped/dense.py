"""A convolution of few groups as one dense convolution, with zeros between the groups.

Zero times infinity is NaN, which would reach the other groups. So a kernel then looks at two channels of each pixel,
and computes those that are not finite again, group by group. The weight's gradient never mixes groups.
"""

import functools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from normfuse.ops.shared.autograd import no_gradients, reference_gradients
from normfuse.ops.shared.memory import cdiv, ceil_power_of_2
from normfuse.runtime.compat.autograd import direct_apply, needs_reference_backward
from normfuse.runtime.launch import Launch
from normfuse.runtime.plans import PlanCache, signature
from normfuse.runtime.profiles import Profile

MOST_CHANNELS = 256
"""Up to here, the products with zeros cost less than the copies that pad the groups."""
_BLOCK = 64
_launches: PlanCache[Launch] = PlanCache()


class Geometry(NamedTuple):
    stride: tuple[int, int]
    padding: tuple[int, int]
    dilation: tuple[int, int]
    groups: int


def _repaired(target: Tensor, source: Tensor, weight: Tensor, bias: Any, call: tuple, backward: bool) -> Tensor:
    target, (geometry, profile) = target.contiguous(memory_format=torch.channels_last), call
    key = (*map(signature, (target, source, weight, bias)), call, backward)
    if (launch := _launches.get(key)) is None:
        from normfuse.ops.conv.grouped.kernels import repair_kernel

        pixels, width = target.numel() // target.shape[1], weight.shape[1]
        sides: dict[str, Any] = {}
        for name in ("STRIDE", "PADDING", "DILATION"):
            sides[f"{name}_H"], sides[f"{name}_W"] = getattr(geometry, name.lower())
        launch = Launch(
            repair_kernel, profile, target.device, programs=cdiv(pixels, _BLOCK), warps=4, tile=_BLOCK, double=False,
            pixels=pixels, height=target.shape[2], width=target.shape[3],
            source_height=source.shape[2], source_width=source.shape[3],
            **dict(zip(("OUTPUT_STEP", "INPUT_STEP", "ROW_STEP", "COLUMN_STEP"), weight.stride(), strict=True)),
            **sides, FILTER_HEIGHT=weight.shape[2], FILTER_WIDTH=weight.shape[3],
            GROUPS=geometry.groups, GROUP_WIDTH=width,
            BACKWARD=backward, BLOCK=_BLOCK, BLOCK_WIDTH=max(ceil_power_of_2(width), 16),
        )  # fmt: skip
        _launches.remember(key, launch)
    launch(target=target, source=source, weight=weight, bias=bias)
    return target


class DenseGroups(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, call: tuple[Geometry, Profile]) -> Tensor:
        (*geometry, groups), ctx.call = call[0], call
        dense = weight.new_zeros(len(weight), *weight.shape[2:], len(weight)).movedim(-1, 1)
        _blocks(dense, groups).copy_(weight.unflatten(0, (groups, -1)))
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, weight, dense)
        return _repaired(F.conv2d(x, dense, bias, *geometry), x, weight, bias, call, False)  # type: ignore[call-overload]

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return no_gradients(ctx)
        (x, weight, dense), (stride, padding, dilation, groups) = ctx.saved_tensors, ctx.call[0]
        needs_dx, needs_dweight, needs_dbias, _ = ctx.needs_input_grad
        dbias = grad.sum((0, 2, 3)) if needs_dbias else None
        if needs_reference_backward(None, grad):
            grouped = functools.partial(F.conv2d, stride=stride, padding=padding, dilation=dilation, groups=groups)
            return *reference_gradients(grouped, (x, weight), (needs_dx, needs_dweight), grad), dbias, None
        grad = grad.contiguous(memory_format=torch.channels_last)
        dx, ddense, _ = torch.ops.aten.convolution_backward(
            grad, x, dense, None, stride, padding, dilation, False, (0, 0), 1, (needs_dx, needs_dweight, False)
        )
        dx = _repaired(dx, grad, weight, None, ctx.call, True) if needs_dx else None
        dweight = torch.empty_like(weight) if needs_dweight else None
        if dweight is not None:
            dweight.unflatten(0, (groups, -1)).copy_(_blocks(ddense, groups))
        return dx, dweight, dbias, None


def _blocks(dense: Tensor, groups: int) -> Tensor:
    """A view of each group's own filters."""
    return dense.unflatten(1, (groups, -1)).unflatten(0, (groups, -1)).diagonal(0, 0, 2).movedim(-1, 0)


convolve = direct_apply(DenseGroups)
