"""Device code that these routes share. `x` is (rows, K), `conv_weight` is (N, K), and their product is (rows, N)."""

import triton
import triton.language as tl

from normfuse.ops.shared.kernels import load, store, strided
from normfuse.ops.shared.kernels_products import across, fetch, operand


@triton.jit
def tile(pointer: tl.tensor, row: tl.tensor, rows: tl.tensor, column: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    """A tile of a dense matrix, with zeros outside it."""
    return slice_tile(pointer, row, rows, column, COLUMNS, COLUMNS)


@triton.jit
def slice_tile(
    pointer: tl.tensor, row: tl.tensor, rows: tl.tensor, column: tl.tensor, COLUMNS: tl.constexpr, PITCH: tl.constexpr
) -> tl.tensor:
    """The same for some columns of a matrix that has PITCH."""
    return fetch(pointer, row * PITCH + column, (row < rows) & (column < COLUMNS))


@triton.jit
def input_tile(
    x: tl.tensor, row: tl.tensor, rows: tl.tensor, index_map: tl.tuple, column: tl.tensor, K: tl.constexpr
) -> tl.tensor:
    """A tile of `x`. `index_map` skips the rows that a strided convolution does not read."""
    return fetch(x, strided(row, index_map) * K + column, (row < rows) & (column < K))


@triton.jit
def add_product(total: tl.tensor, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """`total + a @ b`. Tensor cores truncate as they accumulate, and over many rows that bias would show."""
    return tl.fma(tl.dot(a, b), tl.full(total.shape, 1, tl.float32), total)


@triton.jit
def load_conv_bias(conv_bias: tl.tensor, channel: tl.tensor, live: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """The product's own bias, rounded as autocast rounds it."""
    if conv_bias is None:
        return tl.zeros(channel.shape, tl.float32)
    else:
        return operand(tl.load(conv_bias + channel, live, other=0), DTYPE).to(tl.float32)


@triton.jit
def kept(value: tl.tensor, drop_scale: tl.tensor, row: tl.tensor, rows: tl.tensor, pixels: tl.tensor) -> tl.tensor:
    """Each row times its sample's factor, in the dtype of `value`."""
    if drop_scale is not None:
        value = operand(value.to(tl.float32) * load(drop_scale, row // pixels, row < rows, False), value.dtype)
    return value


@triton.jit
def scale_and_shift(table: tl.tensor, channel: tl.tensor, N: tl.constexpr) -> tl.tuple:
    """From a table with the rows mean, invstd, scale and bias."""
    live = channel < N
    scale = load(table + 2 * N, channel, live, False)
    return scale, load(table + 3 * N, channel, live, False) - load(table, channel, live, False) * scale


@triton.jit
def _words(row: tl.tensor, rows: tl.tensor, first: tl.tensor, N: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    word = across(first // 32, COLUMNS // 32).to(row.dtype)
    return word * rows + row, (row < rows) & (word * 32 < N)


@triton.jit
def store_mask_bits(
    mask_bits: tl.tensor, passing: tl.tensor, row: tl.tensor, rows: tl.tensor, first: tl.tensor, N: tl.constexpr
) -> None:
    """Mask bits are (N / 32, rows) words, so that a tile's are contiguous. `first` is the tile's first channel."""
    bits = tl.where(passing, 1 << (across(0, passing.shape[1]) % 32), 0)
    offsets, mask = _words(row, rows, first, N, passing.shape[1])
    store(mask_bits, offsets, tl.sum(tl.reshape(bits, (passing.shape[0], passing.shape[1] // 32, 32)), 2), mask)


@triton.jit
def load_mask_bits(
    mask_bits: tl.tensor, row: tl.tensor, rows: tl.tensor, first: tl.tensor, N: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    offsets, mask = _words(row, rows, first, N, COLUMNS)
    bits = tl.load(mask_bits + offsets, mask, other=0)[:, :, None] & (1 << tl.arange(0, 32))[None, None, :]
    return tl.reshape(bits, (row.shape[0], COLUMNS)) != 0
