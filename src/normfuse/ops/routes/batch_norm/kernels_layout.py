"""Device code that maps programs and tiles onto the two layouts of `layout.py`.

Addresses are counted in vectors of VECTOR elements and multiplied out last, which proves their alignment to the
compiler for sizes that Triton would not specialize.
"""

import triton
import triton.language as tl

from normfuse.ops.shared.kernels import program
from normfuse.runtime.compat.triton import require_tuples

require_tuples("batch norm")


@triton.jit
def locate(
    blocks: tl.tensor,
    width: tl.tensor,
    channels: tl.tensor,
    positions: tl.tensor,
    LAYOUT: tl.constexpr,
    VECTOR: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    INT64: tl.constexpr,
) -> tl.tuple:
    """This program's split of the rows, its first vector in a row, and the vectors from there to the row's end.

    Then for each of its columns: the channel, which of that channel's columns it is, and whether it exists.
    """
    block, split = program(INT64) % blocks, program(INT64) // blocks
    if LAYOUT == "planes":
        channel = block + tl.zeros((1, 1), tl.int32)
        first, room, copy, live = block * width, 1, tl.zeros((1, 1), tl.int32), channel < channels
    else:
        first = block * (BLOCK_COLUMNS // VECTOR)
        room = width - first
        column = block * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)[None, :]
        live = column < width * VECTOR
        if LAYOUT == "rows":
            channel, copy = column, tl.zeros((1, BLOCK_COLUMNS), tl.int32)
        else:
            plane = column // positions
            channel, copy = plane % channels, plane // channels * positions + column % positions
    return split, first, room, channel, copy, live


@triton.jit
def row_starts(
    tile: tl.tensor, geometry: tl.tuple, LAYOUT: tl.constexpr, BLOCK_ROWS: tl.constexpr, INT64: tl.constexpr
) -> tl.tuple:
    """For each row of a tile: the vector at which this program's part starts, and whether the row exists."""
    first, rows, width, channels, magic, shift = geometry
    row = tl.cast(tile, tl.int64 if INT64 else tl.int32) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    if LAYOUT != "planes":
        start = row * width
    elif INT64:
        start = row + row // width * (channels - 1) * width
    else:
        start = row + ((row.to(tl.int64) * magic) >> shift).to(tl.int32) * ((channels - 1) * width)
    return start + first, row < rows


@triton.jit
def spread(
    start: tl.tensor, exists: tl.tensor, room: tl.tensor, VECTOR: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tuple:
    """The offsets and mask of a tile's elements."""
    column = tl.arange(0, COLUMNS)[None, :]
    return start * VECTOR + column, exists & (column < room * VECTOR)


@triton.jit
def spread_bits(start: tl.tensor, exists: tl.tensor, room: tl.tensor, VECTORS: tl.constexpr) -> tl.tuple:
    """The offsets and mask of a tile's mask bits, which take a byte for each vector."""
    offsets, mask = spread(start, exists, room, 1, VECTORS)
    # Wider accesses would give each byte to another thread than its vector's, at the price of a barrier a tile.
    return tl.max_contiguous(offsets, (1, 2 if VECTORS > 1 else 1)), mask
