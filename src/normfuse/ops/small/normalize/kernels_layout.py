"""Device code that finds and loads the parts of rows. A row is the elements that are normalized together.

A tile is (rows, elements of a row). Where rows are contiguous but not whole 16-byte vectors, the tile holds a row's
aligned middle, and a second, narrow part holds the few elements before and after it.

An operand's KIND is "full" (laid out as the output), "row" (one value a row), "column" (the same for every row) or
"strided". Its `index_map` finds a row's start, and its `step` is the stride along a row.
"""

import collections

import triton
import triton.language as tl

from normfuse.ops.shared.kernels import load, prefetch, strided
from normfuse.runtime.compat.triton import require_tuples

require_tuples("normalize")

Part = collections.namedtuple("Part", "row column row_exists column_exists offsets mask")
"""Of a tile: its rows and columns, which of each exist, and its offsets and mask in the output."""


@triton.jit
def middle(row: tl.tensor, column: tl.tensor, sizes: tl.tuple, TILING: tl.constexpr) -> tl.tuple:
    VECTOR: tl.constexpr = TILING.vector
    rows, length, inner = sizes
    # Multiplying by VECTOR last proves alignment to the compiler.
    if TILING.layout == "columns":
        row_exists, column_exists = row < rows * VECTOR, column < length
        offsets = (row // (inner * VECTOR) * length + column) * (inner * VECTOR) + row % (inner * VECTOR)
    elif TILING.layout == "rows":
        row_exists, column_exists = row < rows, column < length * VECTOR
        offsets = row * length * VECTOR + column
    else:
        first, last = tl.cdiv(row * length, VECTOR), (row + 1) * length // VECTOR
        row_exists, column_exists = row < rows, column < (last - first) * VECTOR
        offsets = first * VECTOR + column
    return Part(row, column, row_exists, column_exists, offsets, row_exists & column_exists)


@triton.jit
def edges(row: tl.tensor, chunk: tl.tensor, sizes: tl.tuple, VECTOR: tl.constexpr) -> tl.tuple:
    """The part that `middle` leaves out in the "ragged" layout. It belongs to a row's first chunk."""
    rows, length, _ = sizes
    lane, start = tl.arange(0, 2 * VECTOR)[None, :], row * length
    before, after = (VECTOR - start % VECTOR) % VECTOR, (start + length) % VECTOR
    column = tl.where(lane < VECTOR, lane, length - 2 * VECTOR + lane)
    column_exists = ((lane < before) | (lane >= 2 * VECTOR - after)) & (chunk == 0)
    return Part(row, column, row < rows, column_exists, start + column, (row < rows) & column_exists)


@triton.jit
def later_range(
    tile: tl.tensor, first: tl.tensor, rows: tl.tensor, elements: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tuple:
    """The offset and count of a tile's elements, which are one chunk of a row or several whole rows."""
    present = tl.minimum(rows - tile * ROWS, ROWS)
    return tile * ROWS * elements + first, present * (tl.minimum(elements - first, COLUMNS) if ROWS == 1 else elements)


@triton.jit
def fetch_ahead(pointer: tl.tensor, later: tl.tuple, KIND: tl.constexpr) -> None:
    """Where registers leave room for too few programs to keep the memory busy, each prefetches for a later one."""
    if KIND == "full":
        offset, count = later
        prefetch(pointer, offset, count)


@triton.jit
def operand(
    pointer: tl.tensor, place: tl.tuple, part: tl.tuple, KIND: tl.constexpr, DOUBLE: tl.constexpr, AGAIN: tl.constexpr
) -> tl.tensor:
    index_map, step = place
    row, column, row_exists, column_exists, offsets, mask = part
    if KIND == "full":
        return load(pointer, offsets, mask, DOUBLE, AGAIN)
    elif KIND == "row":
        return load(pointer, strided(row, index_map), row_exists, DOUBLE)
    elif KIND == "column":
        return load(pointer, column * step, column_exists, DOUBLE)
    else:
        return load(pointer, strided(row, index_map) + column * step, mask, DOUBLE, AGAIN)
