"""The rules that choose tiles. They come from `tools/sweep_normalize.py` on an H200."""

from typing import NamedTuple

from normfuse.ops.shared.memory import ceil_power_of_2

RAGGED_FROM = 16
"""Shorter unaligned rows are read an element at a time. At least two vectors."""

MAX_SHARED_CHUNKS = 64
"""Programs that wait for each other time out unless all are resident at once, so this leaves room for other streams."""

MAX_POLLS = 1 << 14
"""When a wait times out. A poll is a round trip to L2, so this is milliseconds, where a usual wait is microseconds."""


class Tiles(NamedTuple):
    rows: int
    columns: int
    warps: int
    reread: bool = False
    """Whether to load the inputs again, from cache, after the row's sum. That halves the registers."""
    ahead_bytes: int = 0
    """How far ahead of the programs their inputs are prefetched into L2."""
    programs_per_core: int = 4
    """Where programs loop over rows to sum a gradient. Otherwise each tile has its own program."""


def choose_tiles(layout: str, length: int, itemsize: int, operands: int, backward: bool) -> Tiles:
    """`length` is the elements of a row that the tiles must cover, and `operands` the tensors of full size read."""
    whole = ceil_power_of_2(length)
    if layout == "columns":
        rows = 64 // itemsize
        columns = whole if whole * rows <= 16384 else 8192 // rows
        rows = max(rows, 2048 // columns)
        return Tiles(rows, columns, max(rows * columns // 1024, 4))
    blends, ragged = operands > 2, layout == "ragged"
    reread, ahead = backward and blends and itemsize == 2, 8 << 20 if backward else 3 << 20
    if whole <= 512 and ragged:  # In a single warp, a row's two pieces meet without a barrier.
        tile = 512 if whole <= 64 or (blends and (backward or whole == 512)) else 1024
        return Tiles(tile // whole, whole, 1, reread, ahead if backward else 0)
    if whole <= 1024:
        rows = 1 if ragged else (1024 if blends else 2048) // whole
        return Tiles(rows, whole, 4 if blends or not ragged else 2)
    each = 16 if blends else 32
    if whole == 512 * each and (not backward if blends else length > 0.75 * whole):
        # So large a tile leaves room for one or two programs on a core, but needs no exchange of sums.
        return Tiles(1, whole, 16, False, ahead if itemsize == 2 and length > 0.75 * whole else 0)
    columns = whole if whole <= 256 * each else 128 * each
    if length > 32 * columns:
        columns *= 2 if blends or length > MAX_SHARED_CHUNKS * columns else 1
    return Tiles(1, columns, columns // each // 32, reread, ahead if backward or length > 4096 else 0)
