"""The rules that choose a layout, a route and tiles. They come from `tools/sweep_batch_norm.py` on an H100."""

import math
from typing import NamedTuple

from normfuse.ops.batch_norm.layout import Layout, as_columns, as_planes
from normfuse.ops.shared.memory import cdiv, ceil_power_of_2
from normfuse.runtime.profiles import Profile


class Pass(NamedTuple):
    """The tiles of one pass over the data."""

    tile: int
    """Elements in a tile."""
    warps: int
    stages: int
    """Tiles that a program has in flight."""
    programs: int = 0
    """About this many programs take turns at the tiles..."""
    run: int = 0
    """...or each takes this many consecutive tiles."""


class Schedule(NamedTuple):
    launches: int
    """1: a program reduces and applies whole channels. 2: each applying program merges the partial results itself.
    3: a launch of its own merges them."""
    block_columns: int
    reduce: Pass
    apply: Pass
    evict: bool = True
    dependent: bool = True


def choose_layout(outer: int, channels: int, positions: int, itemsize: int) -> Layout:
    numel = outer * channels * positions
    large = numel >= 1 << 20
    line = 128 // itemsize
    if positions == 1:
        fold = math.gcd(outer, line // math.gcd(channels, line)) if large and outer >= 4096 else 1
        return as_columns(outer, channels, 1, fold)
    if large and outer >= 64 and positions * itemsize % 16 and positions * itemsize < 256:
        return as_columns(outer, channels, positions, math.gcd(outer, 8 // math.gcd(channels * positions, 8)))
    return as_planes(outer, channels, positions)


def choose_schedule(layout: Layout, itemsize: int, backward: bool, profile: Profile) -> Schedule:
    size = layout.numel * itemsize
    tile = 8192 // itemsize
    cores = profile.cores
    if layout.kind == "planes":
        block = layout.vector
        single = layout.rows * layout.vector <= 16384 or (layout.channels >= 2 * cores and size < 64 << 20)
    else:
        block = max(min(ceil_power_of_2(layout.columns), 128 // itemsize), layout.vector)
        single = layout.kind == "rows" and layout.rows <= 512
        if single:
            block = max(min(block, 32 // itemsize), layout.vector)
    if single:
        whole = Pass(tile // 2, 4, 1, programs=1)
        return Schedule(1, block, whole, whole)
    reduce = Pass(tile, 8, 3, programs=2 * cores)
    depth = cdiv(2 * cores, layout.blocks(block)) * layout.copies
    if size < 64 << 20 and depth <= 2 * cores:
        return Schedule(2, block, reduce, reduce)
    return Schedule(3, block, reduce, Pass(tile, 8, 1, run=4))
