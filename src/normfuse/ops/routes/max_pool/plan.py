"""Tiles and launches for batch norm with a max-pool."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normfuse.ops.chain.plan import Declined, Plan, Request, Saved, Takes
from normfuse.ops.layout.form import strides_of
from normfuse.ops.routes.batch_norm.layout import division
from normfuse.ops.routes.max_pool.base import BEFORE_A_POOL, PoolPlan
from normfuse.ops.shared.memory import cdiv, ceil_power_of_2, same_places
from normfuse.runtime.launch import Launch

LARGEST_WINDOW = 25
"""The kernels unroll a window."""
WARPS = 4


class Window(NamedTuple):
    height: int
    width: int
    step_down: int
    step_across: int
    top: int
    left: int


def choose_run(backward: bool) -> int:
    """Consecutive tiles that a program takes. A tile has one vector for each thread."""
    return 4 if backward else 2


def _pair(value: Any) -> tuple[int, ...]:
    values = value if isinstance(value, tuple) else (value,)
    return tuple(map(int, values * (2 // len(values))))


def _pooled(length: int, size: int, stride: int, padding: int, ceil_mode: bool) -> int:
    """With `ceil_mode` the last window may hang over the end, but must start before the padding."""
    reach = length + 2 * padding - size
    return (min(reach + stride - 1, length + padding - 1) if ceil_mode else reach) // stride + 1


class MaxPoolPlan(PoolPlan):
    takes, description = (Takes("pool", BEFORE_A_POOL),), "pooled"

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        x, pool = request.operands.x, request.spec.pool
        assert pool is not None
        size, stride, padding = map(_pair, (pool.kernel_size, pool.stride or pool.kernel_size, pool.padding))
        self.window, self.dilation = Window(*size, *stride, *padding), _pair(pool.dilation)
        self.input_shape, self.input_strides = x.shape, strides_of(x.shape, True)
        self.shape = (*x.shape[:2], *map(_pooled, x.shape[2:], size, stride, padding, [pool.ceil_mode] * 2))
        self.strides = strides_of(self.shape, True)

    @classmethod
    def choose(cls, request: Request) -> Plan | Declined:
        x = request.operands.x
        # With one channel or one pixel, the strides do not tell the format.
        if not same_places(x.shape, x.stride(), strides_of(x.shape, True)) or x.is_contiguous():
            return Declined("the max-pool's input is not channels-last")
        plan = cls(request)
        if plan.dilation != (1, 1) or plan.window.height * plan.window.width > LARGEST_WINDOW:
            return Declined(f"the max-pool's window is dilated, or has more than {LARGEST_WINDOW} pixels")
        if plan.profile.needs_int64(x.numel()) or plan.profile.needs_int64(math.prod(plan.shape)):
            return Declined("the max-pool's kernels use 32-bit offsets")
        return plan

    def launch(self, backward: bool) -> Launch:
        from normfuse.ops.routes.max_pool import kernels

        images, channels, height, width = self.input_shape if backward else self.shape
        vector = math.gcd(channels, 16 // self.dtype.itemsize)
        columns = min(ceil_power_of_2(channels), 16 * vector)
        rows, blocks = vector * 32 * WARPS // columns, cdiv(channels, columns)
        run = choose_run(backward) if images * height * width > rows else 1
        sizes = ("height_in", "width_in", "height_out", "width_out")
        fixed: dict[str, Any] = dict(zip(sizes, (*self.input_shape[2:], *self.shape[2:]), strict=True))
        fixed["column_magic"], fixed["column_shift"] = division(width)
        fixed["line_magic"], fixed["line_shift"] = division(height)
        fixed |= {"TRAINING": self.training} if backward else {"ACTIVATION": self.activation}
        return Launch(
            kernels.unpool_kernel if backward else kernels.pool_kernel, self.profile, self.device,
            programs=blocks * cdiv(images * height * width, rows * run), warps=WARPS, tile=rows * columns,
            double=self.dtype == torch.float64,
            pixels=images * height * width, width=channels // vector, channels=channels, blocks=blocks, **fixed,
            WINDOW=self.window, VECTOR=vector, BLOCK_ROWS=rows, BLOCK_COLUMNS=columns, RUN=run,
            DOUBLE=self.dtype == torch.float64, DEPENDENT=self.profile.dependent_launch,
        )  # fmt: skip

    def before_pool(self, grad: Tensor, saved: Saved) -> Tensor:
        choices, (_, size, step_down, step_across, top, left) = saved.choices, self.window
        lines, columns = (torch.arange(count, device=self.device) for count in self.shape[2:])
        line = lines[:, None] * step_down - top + choices // size
        column = columns * step_across - left + choices % size
        images, channels, height, width = self.input_shape
        places = (line * width + column).reshape(images, channels, -1)
        spread = grad.new_zeros(images, channels, height * width).scatter_add(2, places, grad.reshape(places.shape))
        return spread.view(self.input_shape)
