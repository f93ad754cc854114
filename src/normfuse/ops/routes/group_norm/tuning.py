"""The rules that choose launches and tiles. They come from `tools/sweep_group_norm.py` on Hopper GPUs."""

import math
from typing import NamedTuple

from normfuse.ops.shared.memory import cdiv, ceil_power_of_2
from normfuse.ops.shared.samples import Samples, Walk

WIDEST_WHOLE = 128
"""A program merges its groups through a square tile of this side at most."""


class Schedule(NamedTuple):
    reduce: Walk | None
    """None if a program holds whole groups of a sample, so that one launch does all."""
    apply: Walk


def beats_library(shape: tuple[int, ...]) -> bool:
    return math.prod(shape[2:]) >= 4 or math.prod(shape) < 1 << 18


def whole_width(samples: Samples, group_width: int, nbytes: int) -> int:
    """The fewest whole groups that are whole vectors, and `nbytes` of a channels-last row."""
    if not samples.channels_last:
        groups = max(min(2048 // ceil_power_of_2(samples.positions), WIDEST_WHOLE // 2) // group_width, 1)
        return min(groups * group_width, samples.channels)
    unit = math.lcm(group_width, samples.vector)
    return min(cdiv(nbytes // samples.itemsize, unit) * unit, samples.channels)


def choose_schedule(samples: Samples, group_width: int, backward: bool, cores: int) -> Schedule:
    elements = 32 // samples.itemsize
    width = whole_width(samples, group_width, 64)
    if samples.count * cdiv(samples.channels, width) < 0.9 * cores:
        width = whole_width(samples, group_width, 32)
    each, programs = width * samples.positions * samples.itemsize, samples.count * cdiv(samples.channels, width)
    fits = width <= WIDEST_WHOLE and (each <= 32 << 10 or (each <= 64 << 10 and programs >= 0.7 * cores))
    # Groups of 10, 20 or 40 channels leave many lanes idle, which shows once the programs take several waves.
    is_wasteful = ceil_power_of_2(width) > 1.4 * width and each > 16 << 10 and programs > 2 * cores
    if fits and not (is_wasteful and backward):
        warps = 8 if each > 16 << 10 and not is_wasteful else 4
        return Schedule(None, Walk(width, elements * 32 * warps, warps, 3))
    size, width = samples.numel * samples.itemsize, split_width(samples, 256 if backward and not fits else 128)
    narrow, wide = Walk(width, elements * 128, 4, 3, 4 * cores), Walk(width, elements * 256, 8, 3, 2 * cores)
    if backward:
        return Schedule(narrow, wide)
    if size < 12 << 20:
        return Schedule(wide._replace(programs=cores), wide)
    return Schedule(narrow, wide if size < 40 << 20 else narrow._replace(stages=1, programs=64 * cores))


def split_width(samples: Samples, nbytes: int) -> int:
    """About `nbytes` of a channels-last row, or fewer where the last block would waste many lanes."""
    if not samples.channels_last:
        return min(max(2048 // ceil_power_of_2(samples.positions), 1), ceil_power_of_2(samples.channels))
    width = min(nbytes // samples.itemsize, ceil_power_of_2(samples.channels))
    while width * samples.itemsize >= 128 and cdiv(samples.channels, width) * width > 1.15 * samples.channels:
        width //= 2
    return width
