"""A 1x1 convolution with its epilogue, and the folding of a norm into a filter."""

import triton
import triton.language as tl

from normfuse.ops.routes.batch_norm.kernels_statistics import folded
from normfuse.ops.routes.conv1x1.kernels_tiles import tile
from normfuse.ops.shared.kernels import await_predecessor, load, store, strided, zeros
from normfuse.ops.shared.kernels_activations import activate
from normfuse.ops.shared.kernels_products import across, down, fetch


@triton.jit
def _finish(
    z: tl.tensor, ending: tl.tuple, row: tl.tensor, channel: tl.tensor, N: tl.constexpr, PITCH: tl.constexpr,
    ACTIVATION: tl.constexpr, residual: tl.tensor,
) -> None:  # fmt: skip
    out, rows, scale, shift, slope = ending
    z = tl.fma(z, scale, shift)
    if residual is not None:
        z += tile(residual, row, rows, channel, N).to(tl.float32)
    store(out, row * PITCH + channel, activate(z, slope, ACTIVATION), (row < rows) & (channel < N))


@triton.jit(do_not_specialize=["rows", "splits"])
def product_kernel(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, gamma: tl.tensor, beta: tl.tensor, mean: tl.tensor,
    variance: tl.tensor, residual: tl.tensor, out: tl.tensor, eps: tl.tensor, slope: tl.tensor, rows: tl.tensor,
    splits: tl.tensor, index_map: tl.tuple, K: tl.constexpr, N: tl.constexpr, X_PITCH: tl.constexpr,
    PITCH: tl.constexpr, ACTIVATION: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr, STAGES: tl.constexpr, DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    """If a program's weights fit on chip, `splits` programs take turns at the rows. Otherwise each has one tile.

    They begin at the last rows, which are still in L2.
    """
    BLOCKS: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    head, split = tl.program_id(0) % BLOCKS * BLOCK_N, tl.program_id(0) // BLOCKS
    channel, tiles = across(head, BLOCK_N), tl.cdiv(rows, BLOCK_ROWS)
    await_predecessor(DEPENDENT)
    if K <= BLOCK_K:
        scale, shift = folded(bias, gamma, beta, mean, variance, eps, channel, channel < N)
        column = across(0, BLOCK_K)
        w = tile(weight, down(head, BLOCK_N), N, column, K)
        for turn in tl.range(split, tiles, splits, num_stages=STAGES):
            row = down((tiles - 1 - turn) * BLOCK_ROWS, BLOCK_ROWS)
            pixels = fetch(x, strided(row, index_map) * X_PITCH + column, (row < rows) & (column < K))
            z = tl.dot(pixels, tl.trans(w))
            _finish(z, (out, rows, scale, shift, slope), row, channel, N, PITCH, ACTIVATION, residual)
    else:
        row, z = down((tiles - 1 - split) * BLOCK_ROWS, BLOCK_ROWS), zeros(BLOCK_ROWS, BLOCK_N, False)
        starts = strided(row, index_map) * X_PITCH
        for first in tl.range(0, K, BLOCK_K, num_stages=STAGES):
            column = across(first, BLOCK_K)
            pixels = fetch(x, starts + column, (row < rows) & (column < K))
            z = tl.dot(pixels, tl.trans(tile(weight, down(head, BLOCK_N), N, column, K)), z)
        scale, shift = folded(bias, gamma, beta, mean, variance, eps, channel, channel < N)
        _finish(z, (out, rows, scale, shift, slope), row, channel, N, PITCH, ACTIVATION, residual)


@triton.jit
def fold_kernel(
    weight: tl.tensor, bias: tl.tensor, gamma: tl.tensor, beta: tl.tensor, mean: tl.tensor, variance: tl.tensor,
    new_weight: tl.tensor, new_bias: tl.tensor, eps: tl.tensor, length: tl.tensor, BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    """A program scales the `length` weights of one output channel."""
    channel = tl.program_id(0) + tl.arange(0, 1)
    await_predecessor(DEPENDENT)
    scale, shift = folded(bias, gamma, beta, mean, variance, eps, channel, None)
    store(new_bias, channel, shift, None)
    for first in range(0, length, BLOCK):
        index = first + tl.arange(0, BLOCK)
        offsets = tl.program_id(0) * length + index
        store(new_weight, offsets, load(weight, offsets, index < length, False) * scale, index < length)
