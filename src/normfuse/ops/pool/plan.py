"""Tiles and launches for batch norm with a max-pool."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normfuse.ops.batch_norm import plan as batch_norm
from normfuse.ops.batch_norm.layout import division
from normfuse.ops.batch_norm.plan import Maybe, Wanted
from normfuse.ops.shared.memory import cdiv, ceil_power_of_2, dense_strides
from normfuse.ops.shared.registered import like_wanted
from normfuse.runtime.launch import Launch
from normfuse.runtime.profiles import Profile

LARGEST_WINDOW = 25
"""The kernels unroll a window."""


class Window(NamedTuple):
    """The arguments of `F.max_pool2d`."""

    kernel_size: Any
    stride: Any = None
    padding: Any = 0
    dilation: Any = 1
    ceil_mode: Any = False


class Tiles(NamedTuple):
    vectors: int
    """For each thread, in one tile."""
    warps: int
    run: int
    """Consecutive tiles that a program takes."""


def choose_tiles(backward: bool) -> Tiles:
    return Tiles(1, 4, 4 if backward else 2)


def channels_last(shape: Any) -> tuple[int, ...]:
    return dense_strides(shape, (3, 0, 2, 1))


class Plan:
    """`window` is the size, stride and padding, each down and across, and `shape` is the output's."""

    route = "pooled"

    def __init__(
        self,
        profile: Profile,
        x: Tensor,
        shape: tuple[int, ...],
        window: tuple[int, ...],
        training: bool,
        activation: str | None,
        differentiable: bool,
    ) -> None:
        self.profile, self.device, self.dtype = profile, x.device, x.dtype
        self.input_shape, self.input_strides = x.shape, channels_last(x.shape)
        self.shape, self.strides, self.window = shape, channels_last(shape), window
        self.training, self.activation, self.differentiable = training, activation, differentiable
        self.prepare(x)

    def prepare(self, x: Tensor) -> None:
        """Everything that needs the sizes as numbers."""
        traits: Any = {"training": self.training, "residual": False, "differentiable": False}
        self._statistics = batch_norm.Plan(
            self.profile, x, self.input_strides, activation=None, deferred=True, **traits
        )
        pooled = x.new_empty_strided(self.shape, (0, 0, 0, 0))
        self._winners = batch_norm.Plan(self.profile, pooled, self.strides, activation=self.activation, **traits)
        self._pool, self._unpool = self._launch(backward=False), self._launch(backward=True)
        self._sums: dict[tuple[Wanted, bool], batch_norm.Steps] = {}

    def _launch(self, backward: bool) -> Launch:
        from normfuse.ops.pool import kernels

        images, channels, height, width = self.input_shape if backward else self.shape
        tiles, vector = choose_tiles(backward), math.gcd(channels, 16 // self.dtype.itemsize)
        columns = min(ceil_power_of_2(channels), 16 * vector)
        rows, blocks = tiles.vectors * vector * 32 * tiles.warps // columns, cdiv(channels, columns)
        run = tiles.run if images * height * width > rows else 1
        sizes = (
            "height_in",
            "width_in",
            "height_out",
            "width_out",
            "column_magic",
            "column_shift",
            "line_magic",
            "line_shift",
        )
        values = (*self.input_shape[2:], *self.shape[2:], *division(width), *division(height))
        fixed: dict[str, Any] = dict(zip(sizes, values, strict=True))
        fixed |= {"TRAINING": self.training} if backward else {"ACTIVATION": self.activation}
        return Launch(
            kernels.unpool_kernel if backward else kernels.pool_kernel, self.profile, self.device,
            programs=blocks * cdiv(images * height * width, rows * run), warps=tiles.warps, tile=rows * columns,
            double=self.dtype == torch.float64,
            pixels=images * height * width, width=channels // vector, channels=channels, blocks=blocks, **fixed,
            WINDOW=self.window, VECTOR=vector, BLOCK_ROWS=rows, BLOCK_COLUMNS=columns, RUN=run,
            DOUBLE=self.dtype == torch.float64, DEPENDENT=self.profile.dependent_launch,
        )  # fmt: skip

    def new_outputs(self) -> tuple[Tensor, Maybe, Maybe]:
        """The output, and for backward the winners and the choices."""
        out = torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)
        if not self.differentiable:
            return out, None, None
        return out, torch.empty_like(out), torch.empty_like(out, dtype=torch.uint8)

    def forward(self, x: Tensor, weight: Maybe, bias: Maybe, buffers: tuple, scalars: tuple) -> Any:
        """What `new_outputs` allocates, and the table of mean, invstd, scale and bias."""
        outputs = self.new_outputs()  # Before the buffers move, lest memory run out after.
        table = self._statistics.forward(x, weight, bias, None, buffers, scalars, None, None)[1]
        self._pool((x, table, *outputs), scalars[2:])
        return *outputs, table

    def backward(self, grad: Tensor, fork_grad: Maybe, kept: tuple, wanted: Wanted, slope: float) -> Any:
        """The gradients of the input, weight and bias. `kept` is those three, the winners, choices and table."""
        x, weight, bias, winners, choices, table = kept
        key, norm = (wanted, fork_grad is not None), self._winners
        if key not in self._sums:
            self._sums[key] = norm.steps(
                backward=True, activation=self.activation, reduces=True, applies=False, merges=True
            )
        reduce, merge, _, depth = self._sums[key]
        assert reduce and merge
        dz = torch.empty_like(grad) if wanted[0] and (key[1] or self.activation) else None
        partials, sums, scalars = norm.scratch(2 * depth), norm.scratch(2), (slope, 1.0)
        dx, dweight, dbias = like_wanted((x, weight, bias), wanted)
        reduce(
            (grad, fork_grad, winners, None, None, weight, bias, table, None, partials, dz, None, None, None), scalars
        )
        merge((None, None, None, None, None, None, None, table, partials, sums, None, None, dweight, dbias), scalars)
        if dx is not None:
            self._unpool((grad if dz is None else dz, choices, x, table, sums, dx), (1 / self._statistics.count,))
        return dx, dweight, dbias
