"""Tiles for kernels that walk one sample at a time. `kernels_samples.py` has the device's side."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from normfuse.ops.shared.memory import cdiv, ceil_power_of_2


class Walk(NamedTuple):
    """How a launch divides each sample."""

    width: int
    """Channels that a program takes."""
    tile: int
    """Elements."""
    warps: int
    stages: int = 1
    programs: int = 1
    """About this many, where the positions allow."""


class Tiling(NamedTuple):
    """A kernel's TILING."""

    channels_last: bool
    vector: int
    rows: int
    columns: int
    int64: bool


class Samples(NamedTuple):
    """A dense tensor that is (count, positions, channels) in memory, or else (count, channels, positions)."""

    count: int  # type: ignore[assignment]
    channels: int
    positions: int
    channels_last: bool
    itemsize: int

    @classmethod
    def of(cls, shape: Sequence[int], strides: Sequence[int], itemsize: int) -> "Samples":
        positions = math.prod(shape[2:])
        return cls(shape[0], shape[1], positions, positions == 1 or (strides[1] == 1 and shape[1] > 1), itemsize)

    @property
    def numel(self) -> int:
        return self.count * self.channels * self.positions

    @property
    def vector(self) -> int:
        return math.gcd(self.channels if self.channels_last else self.positions, 8)

    def arguments(self, walk: Walk, int64: bool) -> dict[str, Any]:
        """Those of `Launch` that follow from the walk. A channels-last walk's width is whole vectors."""
        columns, blocks = ceil_power_of_2(walk.width), cdiv(self.channels, walk.width)
        rows = min(max(walk.tile // columns, 1), max(ceil_power_of_2(self.positions), 16))
        across, down = (self.vector, 1) if self.channels_last else (1, self.vector)
        rows = max(rows, down)
        tiles = cdiv(self.positions, rows)
        span = cdiv(tiles, max(walk.programs // (self.count * blocks), 1))
        splits = cdiv(tiles, span)
        return {
            "programs": self.count * blocks * splits,
            "warps": min(walk.warps, max(rows * columns // 256, 1)),
            "tile": rows * columns,
            "channels": self.channels // across,
            "positions": self.positions // down,
            "blocks": blocks,
            "block_width": walk.width // across,
            "splits": splits,
            "span": span,
            "TILING": Tiling(self.channels_last, self.vector, rows, columns, int64),
            "STAGES": walk.stages,
        }
