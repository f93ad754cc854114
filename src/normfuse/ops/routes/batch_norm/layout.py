"""How the kernels see a dense tensor. Whatever the order of its dimensions, it is (outer, channels, positions)."""

import math
from typing import NamedTuple


class Layout(NamedTuple):
    """A matrix view of the tensor. `kind` is one of:

    - "rows": (outer, channels), with one position. A column is a channel.
    - "columns": (outer / fold, fold * channels * positions). A channel has several columns, merged afterwards.
      Rows are then whole vectors even for 3 channels, or for 7x7 planes.
    - "planes": a program takes one channel, whose vectors are its rows. `width` is then that of one plane.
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
    def columns(self) -> int:
        return self.vector if self.kind == "planes" else self.width * self.vector

    @property
    def copies(self) -> int:
        """Partial results for each channel from one split of the rows."""
        return 1 if self.kind == "planes" else self.columns // self.channels

    def blocks(self, block_columns: int) -> int:
        """Programs for one split of the rows."""
        return self.channels if self.kind == "planes" else -(-self.columns // block_columns)

    def sample(self) -> int:
        """Vectors from one to the next of the six values that choose a channel's pivot."""
        if self.kind == "planes":
            return self.rows // self.width // 6 * self.channels * self.width + self.width // 6
        return self.rows // 6 * self.width


def division(divisor: int) -> tuple[int, int]:
    """`magic, shift` such that `value * magic >> shift` is `value // divisor` for every 31-bit value."""
    shift = 31 + (divisor - 1).bit_length()
    return -(-(1 << shift) // divisor), shift


def as_columns(outer: int, channels: int, positions: int, fold: int = 1) -> Layout:
    columns = fold * channels * positions
    vector = math.gcd(columns, 8)
    kind = "rows" if columns == channels else "columns"
    return Layout(kind, channels, positions, outer // fold, columns // vector, vector, outer // fold * columns)


def as_planes(outer: int, channels: int, positions: int) -> Layout:
    vector = math.gcd(positions, 8)
    width = positions // vector
    return Layout("planes", channels, positions, outer * width, width, vector, outer * channels * positions)
