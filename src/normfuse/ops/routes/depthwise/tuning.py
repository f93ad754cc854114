"""The rules that choose the tiles of a depthwise convolution, and what is left to cuDNN.

They come from `tools/sweep_depthwise.py` and `tools/sweep_depthwise_norm.py` on an H200. The tiles for stride 2 in 1-D,
and at 7x7, are not from a sweep.
"""

import enum
import math
from typing import NamedTuple

from normfuse.ops.shared.memory import cdiv, ceil_power_of_2

FILTERS, STRIDES = (3, 5, 7), (1, 2)
WARPS = 4
FEWEST_ELEMENTS = 1 << 20
"""Of the input. Below this, `auto` leaves the convolution to cuDNN, which costs the CPU less."""


class Shape(NamedTuple):
    """Pairs are (rows, columns). A signal is an image of one row, with a filter of one row."""

    images: int
    channels: int
    input: tuple[int, int]
    filter: tuple[int, int]
    stride: tuple[int, int]
    padding: tuple[int, int]
    itemsize: int

    @property
    def output(self) -> tuple[int, ...]:
        axes = zip(self.input, self.filter, self.stride, self.padding, strict=True)
        return tuple((size + 2 * padding - taps) // stride + 1 for size, taps, stride, padding in axes)


class Pass(enum.IntEnum):
    FORWARD = 0
    BACKWARD = 1
    THROUGH_NORM = 2
    """Backward, with a batch norm's backward in its prologue."""


class Tiles(NamedTuple):
    vector: int
    """A thread's channels."""
    columns: int
    """A thread's columns of the output."""
    per_core: int
    """Programs on each core. All run at once, so this limits a thread's registers."""
    stages: int = 1
    block: int = 32
    """A program's channels."""


# By the filter's rows and the stride.
FORWARD = {
    (1, 1): Tiles(2, 8, 4, block=64),
    (1, 2): Tiles(4, 2, 4),
    (3, 1): Tiles(4, 4, 3, 4),
    (3, 2): Tiles(4, 2, 3, 3),
    (5, 1): Tiles(2, 7, 2),
    (5, 2): Tiles(1, 4, 4),
    (7, 1): Tiles(2, 4, 2, 3),
    (7, 2): Tiles(2, 2, 2),
}
BACKWARD = {
    (1, 1): Tiles(2, 4, 4, block=64),
    (1, 2): Tiles(4, 2, 2),
    (3, 1): Tiles(4, 2, 3, 4),
    (3, 2): Tiles(4, 2, 2, 3, 64),
    (5, 1): Tiles(2, 4, 2, 3),
    (5, 2): Tiles(2, 2, 2, 3),
    (7, 1): Tiles(1, 4, 2),
    (7, 2): Tiles(1, 2, 2),
}
THROUGH_NORM = {
    (3, 1): Tiles(4, 4, 2, 3),
    (3, 2): Tiles(4, 2, 2, 3, 64),
    (5, 2): Tiles(2, 2, 2, 3),
}
_CHEAP_ACTIVATIONS = (None, "relu", "relu6", "leaky_relu", "hardswish", "silu")


def beats_library(shape: Shape) -> bool:
    return shape.images * shape.channels * math.prod(shape.input) >= FEWEST_ELEMENTS and shape.channels >= 8


def goes_through_norm(shape: Shape, activation: str | None) -> bool:
    """That saves a pass over the gradient, but repeats the norm's arithmetic where strips overlap."""
    is_cheap = activation in _CHEAP_ACTIVATIONS and shape.channels % 4 == 0
    return is_cheap and (shape.filter[0], shape.stride[1]) in THROUGH_NORM


def choose_tiles(shape: Shape, which: Pass) -> Tiles:
    return fitted((FORWARD, BACKWARD, BACKWARD | THROUGH_NORM)[which][shape.filter[0], shape.stride[1]], shape)


def fitted(tiles: Tiles, shape: Shape) -> Tiles:
    """A thread loads at most eight bytes at a time, or it would spill. With fewer channels, more threads fit."""
    vector = math.gcd(tiles.vector, shape.channels, 8 // shape.itemsize)
    if vector * shape.itemsize < 4:  # Triton does not pipeline such narrow loads.
        tiles = tiles._replace(stages=1)
    block = min(tiles.block, ceil_power_of_2(shape.channels), 32 * WARPS * vector)
    return tiles._replace(vector=vector, per_core=tiles.per_core + (vector < tiles.vector), block=block)


def choose_share(groups: int, rows: int, programs: int, overlap: int) -> int:
    """How many of the groups' rows each of about `programs` takes. Starting within a group costs `overlap` steps."""
    share = cdiv(groups * rows, max(programs, 1))
    whole = cdiv(share, rows) * rows
    return whole if whole <= share + overlap else max(share, overlap + 1)
