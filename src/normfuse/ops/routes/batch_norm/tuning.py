"""The rules that choose a layout, a route and tiles. They come from `tools/sweep_batch_norm.py` on Hopper GPUs."""

import math
from typing import NamedTuple

from normfuse.ops.routes.batch_norm.layout import Layout, as_columns, as_planes
from normfuse.ops.shared.memory import cdiv, ceil_power_of_2, floor_power_of_2
from normfuse.runtime.profiles import Profile

_ONE_LAUNCH_ROWS = 2048
"""Up to here, one program walks all rows as fast as two launches do."""
_THIRD_LAUNCH_BYTES = 8 << 20
"""Below this, the microseconds that a merging launch saves the device are fewer than it costs the host."""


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


def choose_layout(outer: int, channels: int, positions: int, itemsize: int, samples: int = 1) -> Layout:
    """No row of the layout spans two of `samples` equal parts."""
    large, each = outer * channels * positions >= 1 << 20, outer // samples
    if positions == 1:
        # Folding makes rows whole cache lines. Rows of at least 64 such lines waste little without it.
        line = 128 // itemsize
        folds = large and outer > _ONE_LAUNCH_ROWS and (channels % 8 or channels < 64 * line)
        return as_columns(outer, channels, 1, math.gcd(each, line // math.gcd(channels, line)) if folds else 1)
    if large and outer >= 32 and positions * itemsize < 32:
        return as_columns(outer, channels, positions, math.gcd(each, 8 // math.gcd(channels * positions, 8)))
    narrow = positions * itemsize % 8 and positions * itemsize >= 32
    wanted = math.gcd(each * channels * positions, min(16 // itemsize, 8))
    return as_planes(outer, channels, positions, wanted if narrow else 1)


def choose_schedule(layout: Layout, itemsize: int, backward: bool, profile: Profile, widest: int = 0) -> Schedule:
    """`widest` is the largest itemsize among the tensors, where they differ."""
    choose = _for_planes if layout.by_channel else _for_columns
    schedule = choose(layout, itemsize, backward, profile.cores)
    # Forward reads at most the input and a residual. Backward reads those, and the two gradients of a fork.
    room = profile.shared_memory // ((4 if backward else 2) * max(itemsize, widest))

    def fitted(tiles: Pass) -> Pass:
        """Each stage but the last keeps a tile of every input in shared memory."""
        return tiles._replace(stages=min(tiles.stages, 1 + room // tiles.tile))

    return schedule._replace(reduce=fitted(schedule.reduce), apply=fitted(schedule.apply))


def _pass(layout: Layout, itemsize: int, loads: int, warps: int, pipelined: bool, **walk: int) -> Pass:
    """Tiles of `loads` 16-byte loads a thread. Narrower loads are not pipelined, and use smaller tiles."""
    whole_vectors = layout.vector * itemsize >= 8
    elements = loads * min(16 // itemsize, 4 * layout.vector)
    return Pass(elements * 32 * warps, warps, 3 if pipelined and whole_vectors else 1, **walk)


def _for_planes(layout: Layout, itemsize: int, backward: bool, cores: int) -> Schedule:
    size, each = layout.numel * itemsize, layout.rows * layout.vector * itemsize
    # With a program for each channel, the second pass follows the first at once and finds more in L2.
    fills_cores = layout.channels >= 0.85 * cores * cdiv(layout.channels, cores)
    at_once = each <= 64 << 10 or (fills_cores and each <= (512 << 10 if backward else 128 << 10))
    if layout.kind == "ragged":
        return _for_ragged(layout, itemsize, at_once, cores)
    if at_once:
        whole = _pass(layout, itemsize, 2, 16 if each > 128 << 10 else 8 if each > 8 << 10 else 2, True, programs=1)
        return Schedule(1, layout.vector, whole, whole)
    reduce = _pass(layout, itemsize, 2, 8, True, programs=(2 if backward else 3) * cores)
    if size < _THIRD_LAUNCH_BYTES:
        return Schedule(2, layout.vector, reduce, reduce)
    return Schedule(3, layout.vector, reduce, _pass(layout, itemsize, 2, 8, False, run=2))


def _for_ragged(layout: Layout, itemsize: int, at_once: bool, cores: int) -> Schedule:
    if not at_once:
        both = _pass(layout, itemsize, 2, 4, True, programs=4 * cores)
        return Schedule(2, layout.vector, both, both)
    if layout.rows <= 1024:
        whole = _pass(
            layout, itemsize, 1, 8 if layout.rows > 128 and layout.channels <= 2 * cores else 4, False, programs=1
        )
    else:  # With many programs on a core, they hide each other's loads.
        whole = _pass(layout, itemsize, 2, 8, layout.channels <= 2 * cores, programs=1)
    return Schedule(1, layout.vector, whole, whole)


def _for_columns(layout: Layout, itemsize: int, backward: bool, cores: int) -> Schedule:
    size = layout.numel * itemsize

    def block(nbytes: int) -> int:
        return max(min(ceil_power_of_2(layout.columns), nbytes // itemsize), layout.vector)

    if layout.kind == "rows" and layout.rows <= _ONE_LAUNCH_ROWS:
        if layout.rows <= 32:
            whole = _pass(layout, itemsize, 1, 4, False, programs=1)
            return Schedule(1, block(256), whole, whole)
        whole = _pass(layout, itemsize, 2, 8, True, programs=1)
        nbytes = floor_power_of_2(layout.columns * itemsize // cores)
        return Schedule(1, block(min(max(nbytes, 16), 128)), whole, whole)
    if size < _THIRD_LAUNCH_BYTES and layout.kind == "rows":
        both = _pass(layout, itemsize, 2, 8, True, programs=cores)
        return Schedule(2, block(64), both, both)
    columns = block(256 if size >= 192 << 20 and layout.columns * itemsize % 256 == 0 else 128)
    reduce = _pass(layout, itemsize, 2, 8, True, programs=2 * cores)
    # Adding up partial sums is cheap enough for every program to repeat; merging moments is not.
    if backward and layout.kind == "rows":
        return Schedule(2, columns, reduce, reduce)
    if backward or layout.kind == "columns":
        return Schedule(3, columns, reduce, reduce)
    return Schedule(3, columns, reduce, _pass(layout, itemsize, 4, 4, False, run=1))
