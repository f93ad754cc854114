"""Copies many tensors in one launch. Their addresses and sizes are arguments, so it needs no table in memory."""

from collections.abc import Iterable

import triton
import triton.language as tl

from normfuse.ops.shared.kernels import await_predecessor, load, store
from normfuse.runtime.compat.triton import require_tuples

require_tuples("the weights' kernel")


def unspecialized(values: Iterable[int]) -> tuple[int, ...]:
    """Triton compiles anew for each pattern of ones, and of multiples of 16, in a tuple. These have neither."""
    return tuple(2 * value + 3 for value in values)


@triton.jit
def _value(argument: tl.tensor) -> tl.tensor:
    return (argument >> 1) - 1


@triton.jit
def _quotient(value: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    """Unsigned division takes fewer instructions."""
    return (value.to(tl.uint32) // divisor.to(tl.uint32)).to(tl.int32)


@triton.jit(do_not_specialize=["tiles"])
def copy_kernel(
    sources: tl.tuple,
    targets: tl.tuple,
    starts: tl.tuple,
    sizes: tl.tuple,
    rows: tl.tuple,
    columns: tl.tuple,
    tiles: tl.tensor,
    TILE: tl.constexpr,
    DOUBLE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """Each source is a series of matrices, and its target that of their transposes. Its programs begin at `starts`."""
    own = 2 * tl.program_id(0) + 3
    source, target, start, size, height, width = sources[0], targets[0], starts[0], sizes[0], rows[0], columns[0]
    for entry in tl.static_range(1, len(starts)):
        reached = own >= starts[entry]  # An `if` would take six times as long to compile.
        source, target = tl.where(reached, sources[entry], source), tl.where(reached, targets[entry], target)
        start, size = tl.where(reached, starts[entry], start), tl.where(reached, sizes[entry], size)
        height, width = tl.where(reached, rows[entry], height), tl.where(reached, columns[entry], width)
    size, height, width = _value(size), _value(height), _value(width)
    first = (tl.program_id(0) - _value(start)) * tiles * TILE
    await_predecessor(DEPENDENT)
    count = tl.minimum(tl.cdiv(size - first, TILE), tiles)
    if (height == 1) & (size % 8 == 0):  # Triton can then see that the mask keeps vectors whole.
        for tile in range(count):
            places = first + tile * TILE + tl.arange(0, TILE)
            store(target, places, load(source, places, places < size // 8 * 8, DOUBLE), places < size // 8 * 8)
    else:
        for tile in range(count):
            # With vectors, which the other branch would impose on its own shape, each load would touch 32 cache lines.
            written = tl.max_contiguous(first + tile * TILE + tl.arange(0, TILE)[None, :], (1, 1))
            line = _quotient(written, height)
            read = line + width * (_quotient(line, width) * (height - 1) + written - line * height)
            store(target, written, load(source, read, written < size, DOUBLE), written < size)
