"""The rules that choose tiles. They come from `tools/sweep_rows.py` on Hopper GPUs."""

from typing import NamedTuple

from normfuse.ops.shared.memory import ceil_power_of_2

WIDEST_WHOLE = 8192
"""A norm's wider rows take two launches."""


class Tiles(NamedTuple):
    rows: int
    block: int
    warps: int
    programs_per_core: int
    stages: int


def choose_tiles(columns: int, has_norm: bool, backward: bool, traffic: int) -> Tiles:
    """`traffic` is the bytes that the launch moves for each element."""
    block = ceil_power_of_2(columns)
    if not has_norm:
        block = min(block, 512, max(columns & -columns, 128))
    elif block > WIDEST_WHOLE:
        block = 4096
    tile = max(block, 1024 if backward else 2048)
    warps = min(max(tile // (256 if backward else 512), 4), 16)
    if backward:
        return Tiles(tile // block, block, warps, max(16 // warps, 1), 3)
    return Tiles(tile // block, block, warps, 1 << 16, 1)
