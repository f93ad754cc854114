"""Device code that walks one sample at a time. A tile's rows are positions and its columns channels, in either layout.

Sizes along the innermost dimension are counted in vectors and multiplied out last, which proves their alignment.
`samples.py` has the host's side.
"""

import triton
import triton.language as tl

from normfuse.ops.shared.kernels import program
from normfuse.runtime.compat.triton import require_tuples

require_tuples("a kernel that walks samples")

SIZES = ["channels", "positions", "blocks", "block_width", "splits", "span"]


@triton.jit
def locate(sizes: tl.tuple, TILING: tl.constexpr, REVERSED: tl.constexpr) -> tl.tuple:
    """This program's sample and split of the positions, its channels, which of those exist, and the channel count.

    REVERSED programs start at the tensor's end, which the pass before them left in L2.
    """
    channels, _, blocks, block_width, splits = sizes
    ACROSS: tl.constexpr = TILING.vector if TILING.channels_last else 1
    index = program(TILING.int64)
    if REVERSED:
        index = tl.num_programs(0) - 1 - index
    first, column = index % blocks * block_width, tl.arange(0, TILING.columns)[None, :]
    live = column < tl.minimum(block_width, channels - first) * ACROSS
    return index // blocks // splits, index // blocks % splits, first * ACROSS + column, live, channels * ACROSS


@triton.jit
def position_count(sizes: tl.tuple, TILING: tl.constexpr) -> tl.tensor:
    _, positions, _, _, _ = sizes
    return positions * (1 if TILING.channels_last else TILING.vector)


@triton.jit
def tile_positions(tile: tl.tensor, sizes: tl.tuple, TILING: tl.constexpr) -> tl.tuple:
    """A column of positions, and which of them exist."""
    position = tl.cast(tile, tl.int64 if TILING.int64 else tl.int32) * TILING.rows + tl.arange(0, TILING.rows)[:, None]
    return position, position < position_count(sizes, TILING)


@triton.jit
def offsets_of(place: tl.tuple, pitch: tl.tensor, sizes: tl.tuple, TILING: tl.constexpr) -> tl.tensor:
    """With a `pitch`, in vectors, they are those of a slice of a wider channels-last tensor."""
    sample, position, channel = place
    channels, positions, _, _, _ = sizes
    if TILING.channels_last:
        return (sample * positions + position) * (channels if pitch is None else pitch) * TILING.vector + channel
    else:
        return (sample * channels + channel) * positions * TILING.vector + position


@triton.jit
def as_bytes(offsets: tl.tensor, TILING: tl.constexpr) -> tl.tensor:
    """Keeps each byte of a mask with the thread that holds its value."""
    DOWN: tl.constexpr = 1 if TILING.channels_last else TILING.vector
    ACROSS: tl.constexpr = TILING.vector if TILING.channels_last else 1
    return tl.max_contiguous(offsets, (DOWN, ACROSS))
