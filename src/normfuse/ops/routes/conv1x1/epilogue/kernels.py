"""A product whose epilogue takes the moments."""

import triton
import triton.language as tl

from normfuse.ops.routes.batch_norm.kernels_statistics import merge_lanes, store_moments
from normfuse.ops.routes.conv1x1.kernels_tiles import load_conv_bias, tile
from normfuse.ops.shared.kernels import await_predecessor, store, zeros
from normfuse.ops.shared.kernels_products import across, down, operand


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
    """Stores `y`, and its moments as batch norm's first launch would. The weights stay on chip."""
    DTYPE: tl.constexpr = x.dtype.element_ty
    BLOCKS: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    head, split = tl.program_id(0) % BLOCKS * BLOCK_N, tl.program_id(0) // BLOCKS
    channel, weights = across(head, BLOCK_N), ()
    live = channel < N
    await_predecessor(DEPENDENT)
    added = load_conv_bias(conv_bias, channel, live, DTYPE)
    for first in tl.static_range(0, K, BLOCK_K):
        weights += (tl.trans(tile(conv_weight, down(head, BLOCK_N), N, across(first, BLOCK_K), K)),)  # type: ignore[assignment]
    # Welford's update in every lane. Only the last tile is ragged, so the lanes share one divisor.
    seen, count, mean = 0.0, zeros(BLOCK_ROWS, 1, False), zeros(BLOCK_ROWS, BLOCK_N, False)
    m2 = mean
    for start in tl.range(split * BLOCK_ROWS, rows, splits * BLOCK_ROWS, num_stages=STAGES):
        row, product = down(start, BLOCK_ROWS), zeros(BLOCK_ROWS, BLOCK_N, False)
        for part in tl.static_range(len(weights)):
            product = tl.dot(tile(x, row, rows, across(part * BLOCK_K, BLOCK_K), K), weights[part], product)
        value = operand(product if conv_bias is None else product + added, DTYPE)
        store(y, row * N + channel, value, (row < rows) & live)
        seen += 1
        delta = tl.where(row < rows, value.to(tl.float32) - mean, 0)
        mean += delta * (1 / seen)
        m2 += delta * (value.to(tl.float32) - mean)
        count += (row < rows).to(tl.float32)
    store_moments(partials, split, channel, N, merge_lanes(count, mean, m2, False))
