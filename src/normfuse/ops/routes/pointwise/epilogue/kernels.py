"""A product whose epilogue takes the moments."""

import triton
import triton.language as tl

from normfuse.ops.routes.pointwise.kernels_tiles import (
    across,
    down,
    load_conv_bias,
    operand,
    tile,
)
from normfuse.ops.shared.kernels import await_predecessor, store, zeros


@triton.jit(do_not_specialize=["rows", "splits"])
def moments_kernel(
    x: tl.tensor,
    conv_weight: tl.tensor,
    conv_bias: tl.tensor,
    y: tl.tensor,
    partials: tl.tensor,
    rows: tl.tensor,
    splits: tl.tensor,
    K: tl.constexpr,
    N: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """Stores `y`, and its moments as batch norm's first launch would. In `yᵀ`, a thread holds much of one channel."""
    DTYPE: tl.constexpr = x.dtype.element_ty
    BLOCKS: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    channel, split = down(tl.program_id(0) % BLOCKS * BLOCK_N, BLOCK_N), tl.program_id(0) // BLOCKS
    live = channel < N
    await_predecessor(DEPENDENT)
    added = load_conv_bias(conv_bias, channel, live, DTYPE)
    count, mean, m2 = 0.0, zeros(BLOCK_N, 1, False), zeros(BLOCK_N, 1, False)
    for start in tl.range(split * BLOCK_ROWS, rows, splits * BLOCK_ROWS):
        product = zeros(BLOCK_N, BLOCK_ROWS, False)
        for first in tl.range(0, K, BLOCK_K, num_stages=STAGES):
            part = tile(x, down(start, BLOCK_ROWS), rows, across(first, BLOCK_K), K)
            product = tl.dot(tile(conv_weight, channel, N, across(first, BLOCK_K), K), tl.trans(part), product)
        row, value = across(start, BLOCK_ROWS), operand(product + added, DTYPE)
        store(y, row * N + channel, value, (row < rows) & live)
        present = tl.minimum(rows - start, BLOCK_ROWS).to(tl.float32)
        tile_mean = tl.sum(tl.where(row < rows, value.to(tl.float32), 0), 1, keep_dims=True) / present
        deviation, delta = tl.where(row < rows, value.to(tl.float32) - tile_mean, 0), tile_mean - mean
        share = present / (count + present)
        m2 += tl.sum(deviation * deviation, 1, keep_dims=True) + count * share * delta * delta
        mean += delta * share
        count += present
    slot = partials + (3 * split + 1) * N
    store(partials, channel, zeros(BLOCK_N, 1, False), live & (split == 0))
    store(slot, channel, zeros(BLOCK_N, 1, False) + count, live)
    store(slot + N, channel, mean, live)
    store(slot + 2 * N, channel, m2, live)
