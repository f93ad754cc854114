"""Device code that maps programs and tiles onto the layouts of `layout.py`.

Addresses are counted in vectors of VECTOR elements and multiplied out last, which proves their alignment to the
compiler for sizes that Triton would not specialize.
"""

import collections

import triton
import triton.language as tl

from normfuse.ops.shared.kernels import program, store
from normfuse.runtime.compat.triton import require_tuples

require_tuples("batch norm")

Tile = collections.namedtuple("Tile", "start exists byte own size pixel offsets mask")
"""For each row: the vector at which this program's part starts, whether it exists, and its first mask byte. If ragged,
a bit for each element of this program's channel, and their number. Then its elements' pixels, offsets and mask."""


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
    if LAYOUT == "planes" or LAYOUT == "ragged":
        channel = block + tl.zeros((1, 1), tl.int32)
        first = block * width if LAYOUT == "planes" else block
        room, copy, live = 1, tl.zeros((1, 1), tl.int32), channel < channels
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
def tile_at(index: tl.tensor, geometry: tl.tuple, TILING: tl.constexpr) -> tl.tuple:
    first, room, rows, width, channels, positions, copies, magic, shift = geometry
    VECTOR: tl.constexpr = TILING.vector
    row = tl.cast(index, tl.int64 if TILING.int64 else tl.int32) * TILING.rows + tl.arange(0, TILING.rows)[:, None]
    if TILING.int64:
        plane = row // width
    else:
        plane = ((row.to(tl.int64) * magic) >> shift).to(tl.int32)
    if TILING.layout == "ragged":
        head, turn = (plane * channels + first) * positions, row - plane * width
        skipped = (head & (VECTOR - 1)) - turn * VECTOR
        low, high = tl.maximum(skipped, 0).to(tl.int32), tl.minimum(skipped + positions, VECTOR).to(tl.int32)
        exists = (row < rows) & (high > 0)
        size = tl.where(exists, high - low, 0)
        start = (head >> (3 if VECTOR == 8 else VECTOR // 2)) + turn
        byte, own = first * rows + row, ((1 << size) - 1) << low
    else:
        start = first + (row + plane * ((channels - 1) * width) if TILING.layout == "planes" else row * width)
        exists, byte, own, size = row < rows, start, 0, 0
    offsets, mask = spread(start, exists, room, VECTOR, TILING.columns)
    pixel = row
    if TILING.layout == "columns":  # A folded row holds several pixels.
        pixel = row * copies + (first + tl.arange(0, TILING.columns)[None, :] // VECTOR) // (channels // VECTOR)
    return Tile(start, exists, byte, own, size, pixel, offsets, mask)


@triton.jit
def is_own(own: tl.tensor, VECTOR: tl.constexpr) -> tl.tensor:
    return (own & (1 << tl.arange(0, VECTOR))[None, :]) != 0


@triton.jit
def store_own(pointer: tl.tensor, offsets: tl.tensor, value: tl.tensor, tile: tl.tuple, TILING: tl.constexpr) -> None:
    """Stores a tile. Of a vector that two channels share, it stores this program's part in fours, pairs and ones."""
    if TILING.layout == "ragged":
        VECTOR: tl.constexpr = TILING.vector
        own = tile.own
        whole, column = own + 1 == tl.full((), 1, tl.int32) << VECTOR, tl.arange(0, VECTOR)[None, :]
        store(pointer, offsets, value, whole)
        rest = tl.where(whole, 0, own)
        if VECTOR == 8:
            fours = rest & (rest >> 3) & 0x11
            store(pointer, offsets, value, ((fours >> (column // 4 * 4)) & 1) != 0)
            rest -= fours * 15
        pairs = rest & (rest >> 1) & 0x55
        store(pointer, offsets, value, ((pairs >> (column // 2 * 2)) & 1) != 0)
        store(pointer, offsets, value, is_own(rest - pairs * 3, VECTOR))
    else:
        store(pointer, offsets, value, tile.mask)


@triton.jit
def spread(
    start: tl.tensor, exists: tl.tensor, room: tl.tensor, VECTOR: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tuple:
    """The offsets and mask of a tile's elements."""
    column = tl.arange(0, COLUMNS)[None, :]
    return start * VECTOR + column, exists & (column < room * VECTOR)


@triton.jit
def with_gaps(tile: tl.tuple, gap: tl.tensor, TILING: tl.constexpr) -> tl.tensor:
    """A tile's offsets in a slice of a wider tensor, which has `gap` more vectors for each pixel."""
    offsets = tile.offsets
    if gap is not None:
        offsets += tile.pixel * gap * TILING.vector
    return offsets


@triton.jit
def spread_bits(tile: tl.tuple, room: tl.tensor, TILING: tl.constexpr) -> tl.tuple:
    """The offsets and mask of a tile's mask bits, which take a byte for each vector."""
    VECTORS: tl.constexpr = TILING.columns // TILING.vector
    offsets, mask = spread(tile.byte, tile.exists, room, 1, VECTORS)
    # Wider accesses would give each byte to another thread than its vector's, at the price of a barrier a tile.
    return tl.max_contiguous(offsets, (1, 2 if VECTORS > 1 else 1)), mask
