"""The rules that choose tiles. They come from `tools/sweep_rows.py` on an H100."""

from typing import NamedTuple

from normfuse.ops.shared.memory import ceil_power_of_2

WIDEST_WHOLE = 8192
"""A norm's wider rows take two launches."""
FEWEST_BYTES = 8192
"""That a program must move. An H200 starts only about 750 programs a microsecond."""
_EACH_TILE = 1 << 16
"""So many programs for each core that every tile has its own."""


class Tiles(NamedTuple):
    rows: int
    block: int
    warps: int
    programs_per_core: int
    stages: int


def choose_tiles(columns: int, has_norm: bool, backward: bool, traffic: int) -> Tiles:
    """`traffic` is the bytes that forward moves for each element."""
    block = ceil_power_of_2(columns)
    if not has_norm:
        block = min(block, 512, max(columns & -columns, 128))
    elif block > WIDEST_WHOLE:
        block = 4096
    is_light = traffic <= 4
    if not has_norm and is_light:
        return Tiles(512 // block, block, 2, 8, 3) if backward else Tiles(2048 // block, block, 8, _EACH_TILE, 1)
    tile = max(block, 2048 if backward and is_light else 1024)
    if backward:  # The fewer programs, the fewer column sums to add up.
        return Tiles(tile // block, block, tile // 512, max((16 if is_light else 8) * 512 // tile, 1), 3)
    if block < 1024 and tile // block * columns * traffic >= FEWEST_BYTES:
        return Tiles(tile // block, block, 2, _EACH_TILE, 1)
    warps = min(tile // 512, 8)  # A wide row's weight and bias are as large as the row, so a program takes several.
    return Tiles(tile // block, block, warps, 128 // warps, 3)
