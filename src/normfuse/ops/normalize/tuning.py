"""The rules that choose tiles. They come from `tools/sweep_normalize.py` on an H100."""

from typing import NamedTuple

from normfuse.ops.shared.memory import ceil_power_of_2

RAGGED_FROM = 16
"""Shorter unaligned rows are read an element at a time. At least two vectors."""

MAX_SHARED_CHUNKS = 64
"""Programs that wait for each other must all be resident at once, with room to spare for other streams."""


class Tiles(NamedTuple):
    rows: int
    columns: int
    warps: int
    reread: bool = False
    ahead_bytes: int = 0
    """How far ahead of the programs their inputs are prefetched into L2."""
    programs_per_core: int = 4
    """Where programs loop over rows to sum a gradient. Otherwise each tile has its own program."""


def choose_tiles(layout: str, length: int, itemsize: int, operands: int, backward: bool) -> Tiles:
    """`length` is the elements of a row that the tiles must cover, and `operands` the tensors of full size read."""
    columns = ceil_power_of_2(length)
    if layout == "columns":
        rows = 128 // itemsize
        columns = min(columns, 4096 // rows)
        return Tiles(max(rows, 2048 // columns), columns, 8 if rows * columns > 2048 else 4)
    if columns > 8192:
        columns = 4096
    tile = max(columns, 2048)
    return Tiles(tile // columns, columns, tile // 512)
