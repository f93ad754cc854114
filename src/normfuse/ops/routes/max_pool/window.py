"""A 2-D max-pool of channels-last images: its sizes, whether the kernels take it, and their launches."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normfuse.ops.chain.spec import Pool
from normfuse.ops.layout.form import strides_of
from normfuse.ops.routes.batch_norm.layout import division
from normfuse.ops.shared.memory import cdiv, ceil_power_of_2, same_places
from normfuse.runtime.launch import Launch
from normfuse.runtime.profiles import Profile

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


def is_dilated(pool: Pool) -> bool:
    return _pair(pool.dilation) != (1, 1)


def window_of(pool: Pool) -> Window:
    return Window(*_pair(pool.kernel_size), *_pair(pool.stride or pool.kernel_size), *_pair(pool.padding))


def _pooled(length: int, size: int, stride: int, padding: int, ceil_mode: bool) -> int:
    """With `ceil_mode` the last window may hang over the end, but must start before the padding."""
    reach = length + 2 * padding - size
    return (min(reach + stride - 1, length + padding - 1) if ceil_mode else reach) // stride + 1


class Pooling:
    def __init__(self, x: Tensor, pool: Pool) -> None:
        self.window, self._is_dilated = (window := window_of(pool)), is_dilated(pool)
        self.input_shape, self.input_strides = x.shape, strides_of(x.shape, True)
        sides = map(_pooled, x.shape[2:], window[:2], window[2:4], window[4:], [pool.ceil_mode] * 2)
        self.shape = (*x.shape[:2], *sides)
        self.strides, self.dtype, self.device = strides_of(self.shape, True), x.dtype, x.device

    def why_not(self, x: Tensor, profile: Profile) -> str | None:
        # With one channel or one pixel, the strides do not tell the format.
        if not same_places(x.shape, x.stride(), self.input_strides) or x.is_contiguous():
            return "the max-pool's input is not channels-last"
        if self._is_dilated or self.window.height * self.window.width > LARGEST_WINDOW:
            return f"the max-pool's window is dilated, or has more than {LARGEST_WINDOW} pixels"
        if profile.needs_int64(x.numel()) or profile.needs_int64(math.prod(self.shape)):
            return "the max-pool's kernels use 32-bit offsets"
        return None

    def launch(self, profile: Profile, backward: bool, **fixed: Any) -> Launch:
        from normfuse.ops.routes.max_pool import kernels

        images, channels, height, width = self.input_shape if backward else self.shape
        vector = math.gcd(channels, 16 // self.dtype.itemsize)
        columns = min(ceil_power_of_2(channels), 16 * vector)
        rows, blocks = vector * 32 * WARPS // columns, cdiv(channels, columns)
        run = choose_run(backward) if images * height * width > rows else 1
        sizes = ("height_in", "width_in", "height_out", "width_out")
        fixed |= zip(sizes, (*self.input_shape[2:], *self.shape[2:]), strict=True)
        fixed["column_magic"], fixed["column_shift"] = division(width)
        fixed["line_magic"], fixed["line_shift"] = division(height)
        return Launch(
            kernels.unpool_kernel if backward else kernels.pool_kernel, profile, self.device,
            programs=blocks * cdiv(images * height * width, rows * run), warps=WARPS, tile=rows * columns,
            double=self.dtype == torch.float64,
            pixels=images * height * width, width=channels // vector, channels=channels, blocks=blocks, **fixed,
            WINDOW=self.window, VECTOR=vector, BLOCK_ROWS=rows, BLOCK_COLUMNS=columns, RUN=run,
            DOUBLE=self.dtype == torch.float64, DEPENDENT=profile.dependent_launch,
        )  # fmt: skip

    def spread(self, grad: Tensor, choices: Tensor) -> Tensor:
        """The gradient before the pool, by operators that autograd can differentiate."""
        _, size, step_down, step_across, top, left = self.window
        lines, columns = (torch.arange(count, device=self.device) for count in self.shape[2:])
        line = lines[:, None] * step_down - top + choices // size
        column = columns * step_across - left + choices % size
        images, channels, height, width = self.input_shape
        places = (line * width + column).movedim(1, -1).reshape(images, -1, channels)
        spread = grad.new_zeros(images, height * width, channels)
        spread = spread.scatter_add(1, places, grad.movedim(1, -1).reshape(places.shape))
        return spread.view(images, height, width, channels).movedim(-1, 1)
