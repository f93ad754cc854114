"""How the kernels see a dense tensor. Whatever the order of its dimensions, it is (outer, channels, positions)."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from normfuse.ops.shared.memory import cdiv


class Layout(NamedTuple):
    """A matrix view of the tensor. `kind` is one of:

    - "rows": (outer, channels), with one position. A column is a channel.
    - "columns": (outer / fold, fold * channels * positions). A channel has several columns, merged afterwards.
      Rows are then whole vectors even for 3 channels, or for 7x7 planes.
    - "planes": a program takes one channel, whose vectors are its rows. `width` is then that of one plane.
    - "ragged": as "planes", for planes that start or end inside a vector. Each takes the `width` aligned vectors that
      may overlap it. The program ignores its neighbours' elements in those, and keeps mask bytes of its own for them.
    """

    kind: str
    channels: int
    positions: int
    rows: int
    width: int
    """Vectors in a row."""
    vector: int
    """Elements in a vector: at most 8, because a vector's mask bits share a byte."""
    numel: int

    @property
    def by_channel(self) -> bool:
        """Whether a program takes one channel."""
        return self.kind in ("planes", "ragged")

    @property
    def mask_bytes(self) -> int:
        return self.channels * self.rows if self.by_channel else self.rows * self.width

    @property
    def columns(self) -> int:
        return self.vector if self.by_channel else self.width * self.vector

    @property
    def copies(self) -> int:
        """Partial results for each channel from one split of the rows."""
        return 1 if self.by_channel else self.columns // self.channels

    def blocks(self, block_columns: int) -> int:
        """Programs for one split of the rows."""
        return self.channels if self.by_channel else cdiv(self.columns, block_columns)

    def gap(self, pitch: int) -> int | None:
        """The vectors between two pixels' channels, in a slice with that pitch. None for a dense tensor."""
        return (pitch - self.channels) // self.vector if pitch else None

    def sample(self, pitch: int = 0) -> int:
        """Vectors, or if ragged elements, from one to the next of the six values that choose a channel's pivot."""
        if self.kind == "ragged":
            return self.rows // self.width // 6 * self.channels * self.positions + self.positions // 6
        if self.kind == "planes":
            return self.rows // self.width // 6 * self.channels * self.width + self.width // 6
        return self.rows // 6 * (self.width + self.copies * (self.gap(pitch) or 0))


def division(divisor: int) -> tuple[int, int]:
    """`magic, shift` such that `value * magic >> shift` is `value // divisor` for every 31-bit value."""
    shift = 31 + (divisor - 1).bit_length()
    return cdiv(1 << shift, divisor), shift


def as_columns(outer: int, channels: int, positions: int, fold: int = 1) -> Layout:
    columns = fold * channels * positions
    vector = math.gcd(columns, 8)
    kind = "rows" if columns == channels else "columns"
    return Layout(kind, channels, positions, outer // fold, columns // vector, vector, outer // fold * columns)


def as_planes(outer: int, channels: int, positions: int, wanted: int = 1) -> Layout:
    """Ragged, if that is the only way to vectors of `wanted` elements. No vector reaches past the tensor's end."""
    numel, vector = outer * channels * positions, math.gcd(positions, 8)
    if (wider := math.gcd(numel, wanted)) > vector:
        width = cdiv(wider - vector + positions, wider)
        return Layout("ragged", channels, positions, outer * width, width, wider, numel)
    width = positions // vector
    return Layout("planes", channels, positions, outer * width, width, vector, numel)


def unpack_ragged(packed: Tensor, layout: Layout) -> Tensor:
    """The (outer, channels, positions) booleans that a kernel packed."""
    channels, positions, vector = layout.channels, layout.positions, layout.vector
    planes = packed[: layout.mask_bytes].view(channels, -1, layout.width, 1).transpose(0, 1)
    bits = (planes >> torch.arange(vector, dtype=torch.uint8, device=packed.device) & 1).bool().flatten(2)
    skipped = torch.arange(len(bits) * channels, device=packed.device).view(-1, channels, 1) * positions % vector
    return bits.gather(2, skipped + torch.arange(positions, device=packed.device)).contiguous()
