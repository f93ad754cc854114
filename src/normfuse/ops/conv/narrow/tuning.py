"""The rules that choose tiles, and the passes that beat cuDNN. They come from `tools/sweep_narrow.py` on an H100."""

import enum
import math
from typing import NamedTuple

from normfuse.ops.conv.narrow import geometry
from normfuse.ops.conv.narrow.geometry import Shape
from normfuse.ops.shared.memory import cdiv, ceil_power_of_2
from normfuse.runtime.profiles import Profile

NARROW = 48
"""With more channels on both sides, cuDNN has kernels for Hopper, and is near its floor."""
WIDEST_GROUP = 96
FEWEST_ELEMENTS = 1 << 20
"""Of the larger tensor. Below this, a kernel does not repay its compilation."""
LONGEST_UNALIGNED = 128
"""The elements that a lane may read one by one at each step, as it must with an odd number of channels."""
_MOST_SUMS = 128
"""A thread's registers for them."""
_RESERVED = 2048
"""Bytes of shared memory that a program takes beside its tiles."""


class Pass(enum.IntEnum):
    FORWARD = 0
    INPUT_GRADIENT = 1
    WEIGHT_GRADIENT = 2


class Tiles(NamedTuple):
    """For the forward pass and the input's gradient."""

    lanes: int
    warps: int
    columns: int
    block: int
    stages: int
    per_core: int
    """The programs that run side by side."""


class WeightTiles(NamedTuple):
    lanes: int
    warps: int
    split: geometry.Split
    limits: tuple[int, int]
    """A program's share of the longer window, and of the shorter."""
    stages: int
    per_core: int
    whole: bool = False
    """Whether a program has one product. Without Hopper's instructions, several would spill registers."""


def _widths(shape: Shape, which: Pass) -> tuple[int, int]:
    """The channels that it reads, and those that it writes."""
    return (shape.outputs, shape.inputs) if which == Pass.INPUT_GRADIENT else (shape.inputs, shape.outputs)


def is_large(shape: Shape) -> bool:
    """Or grouped in a way for which cuDNN has no kernel."""
    elements = max(shape.images * math.prod(shape.input) * shape.inputs, shape.pixels * shape.outputs) * shape.groups
    is_uneven = shape.groups > 1 and shape.inputs != ceil_power_of_2(shape.inputs)
    return (is_uneven or elements >= FEWEST_ELEMENTS) and shape.output[1] >= 4


def beats_library(shape: Shape, which: Pass, profile: Profile) -> bool:
    """For a shape that `is_large`."""
    (read, written), (deep, _, wide), stride = _widths(shape, which), shape.filter, shape.stride[2]
    if which == Pass.INPUT_GRADIENT and (shape.stride[0] > 1 or wide > 5):
        return False
    if wide > 5 and (read > 4 or shape.groups > 1):
        return False
    if which == Pass.WEIGHT_GRADIENT and any(width % 2 and width > 7 for width in (read, written)):
        return False
    if read % 2 and read * deep * wide * stride > LONGEST_UNALIGNED:
        return False
    if shape.groups > 1:
        is_even = read == written == ceil_power_of_2(read)
        fewest = 16 if is_even and which == Pass.WEIGHT_GRADIENT else 8
        return min(read, written) > fewest and max(read, written) <= (32 if is_even else WIDEST_GROUP)
    if which == Pass.WEIGHT_GRADIENT:
        return min(read, written) <= NARROW and read * written <= 4096 and max(read, written) <= 256
    if written <= NARROW or read < 32:  # Each program first loads the filter.
        return max(read, written) <= 256 and (read <= 64 or shape.pixels >= 1 << 14)
    if (
        profile.fused_products
        and (read, deep, wide, stride) == (32, 1, 3, 1)
        and written <= 128
        and shape.pixels <= 1 << 15
    ):
        return True
    # Here the gain is a tenth, and that of an epilogue.
    return (
        profile.fused_products
        and stride == 1
        and written <= 64
        and read * deep * wide <= 288
        and shape.pixels >= 1 << 17
    )


def wants_fourth_channel(shape: Shape) -> bool:
    """Whether a stem gains from a channel of zeros. Its loads are then aligned, and it takes half the time."""
    return shape.inputs == 3 and shape.groups == 1 and shape.filter[2] > 4


def footprint(shape: Shape, transposed: bool, tiles: Tiles) -> tuple[int, int]:
    """A program's bytes of shared memory, and a thread's registers for sums."""
    walk, window = geometry.walk(shape, transposed, tiles.columns, (1 << 16, 1 << 8, 1))
    rows = len(walk.filters) * tiles.block + len(walk.reads) * tiles.lanes * (tiles.stages - 1)
    memory = 2 * (sum(window.pieces) * rows + tiles.lanes * tiles.block) + _RESERVED
    return memory, walk.sums * tiles.lanes * tiles.block // (32 * tiles.warps)


def choose_tiles(shape: Shape, which: Pass, profile: Profile) -> Tiles | WeightTiles | None:
    """None if it does not fit on chip."""
    if which == Pass.WEIGHT_GRADIENT:
        return choose_weight_tiles(shape, choose_split(shape), profile)
    read, written = _widths(shape, which)
    widest = min(max(ceil_power_of_2(written), 16), 64)
    # Two columns share half of their reads, which is worth more products where those are smallest.
    columns = 2 if widest == 16 and 8 <= read <= 32 and shape.filter == (1, 3, 3) and shape.stride[2] == 1 else 1
    most = _MOST_SUMS if profile.fused_products else _MOST_SUMS // 2  # There the filter passes through registers.
    for block in (block for block in (64, 32, 16) if block <= widest and written <= 4 * block):
        # One program's warps wait for each other, so two programs are better than one of twice the size.
        for lanes, stages, fewest in ((64, 3, 2), (128, 3, 1), (64, 3, 1), (64, 2, 1)):
            tiles = Tiles(lanes, lanes // 16, columns, block, stages, 1)
            memory, sums = footprint(shape, which == Pass.INPUT_GRADIENT, tiles)
            if sums <= most and (fitting := profile.shared_memory // memory) >= fewest:
                by_registers = 4 if block == 16 and sums <= 48 else 3 if sums <= 48 or read <= 8 else 2
                by_registers = (
                    6 if read % 2 and read <= 7 and block <= 32 else by_registers
                )  # Its loads are not pipelined.
                return tiles._replace(per_core=min(fitting, by_registers * 64 // lanes))
    return None


def weight_footprint(shape: Shape, tiles: WeightTiles) -> tuple[int, int]:
    rows, columns = (sum(one.pieces) for one in geometry.windows(shape, tiles.split, tiles.limits, tiles.whole)[:2])
    return 2 * (rows + columns) * tiles.lanes * tiles.stages + _RESERVED, rows * columns // (32 * tiles.warps)


def choose_split(shape: Shape) -> geometry.Split:
    """So that a lane reads as little as it can."""
    inputs, outputs, has_stride = shape.inputs, shape.outputs, shape.stride[2] > 1
    by_rows = not has_stride and inputs > 4
    is_small = 4 <= inputs <= 16 and 4 < outputs <= (16 if by_rows else 32) and inputs % 2 == outputs % 2 == 0
    return geometry.Split(
        (False, by_rows, by_rows and outputs <= 4), is_small and not has_stride and shape.filter[2] == 3
    )


def choose_weight_tiles(shape: Shape, split: geometry.Split, profile: Profile) -> WeightTiles | None:
    """Where it can, one program takes all the taps, so that each window is read once."""
    longer, shorter = (one.length for one in geometry.windows(shape, split, (1 << 16, 1 << 16))[:2])
    is_stem = min(shape.inputs, shape.outputs) <= 4
    choices = [
        (longer <= 64 and shorter <= 64, WeightTiles(128, 4, split, (64, 64), 3, 3 if is_stem else 2)),
        (longer <= 192 and shorter <= 64, WeightTiles(64, 4, split, (192, 64), 3, 2)),
        (192 < longer <= 320 or 96 < shorter <= 160, WeightTiles(64, 8, split, (320, 160), 3, 1)),
        (True, WeightTiles(32, 4, split, (192, 96), 4, 2)),
    ]
    if not profile.fused_products:
        warps = 8 if shorter > 64 else 4
        choices = [(True, WeightTiles(32, warps, split, (128, 128), 4, 8 // warps, whole=True))]
    for suits, tiles in choices:
        memory, sums = weight_footprint(shape, tiles)
        if suits and memory <= profile.shared_memory and (sums <= _MOST_SUMS or tiles.warps == 4):
            return tiles._replace(per_core=min(profile.shared_memory // memory, tiles.per_core))
    return None


def choose_share(tiles: int, steps: int, cores: int, per_core: int, overhead: int) -> int:
    """The steps for a program, such that all cores end together. A start costs as much as `overhead` steps."""

    def cost(share: int) -> float:
        each = cdiv(tiles * cdiv(steps, share), cores)
        # A core nearly reaches its speed before it is full. Later waves are a guess, since more programs may fit.
        load = max(each, 0.75 * per_core) if each <= per_core else 1.1 * per_core * cdiv(each, per_core)
        return load * (share + overhead)

    return min(sorted({cdiv(steps, parts) for parts in range(1, min(steps, 4 * per_core * cores) + 1)})[::-1], key=cost)
