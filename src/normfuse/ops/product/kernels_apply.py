"""Products with an epilogue: one that normalizes and activates, and one that takes the moments."""

import triton
import triton.language as tl

from normfuse.ops.activations.kernels import activate, is_open
from normfuse.ops.product.kernels_tiles import (
    across,
    down,
    input_tile,
    load_offset,
    operand,
    scale_and_shift,
    store_gates,
    tile,
)
from normfuse.ops.shared.kernels import await_predecessor, store, zeros


@triton.jit(do_not_specialize=["rows", "splits"])
def apply_kernel(
    x: tl.tensor,
    matrix: tl.tensor,
    table: tl.tensor,
    residual: tl.tensor,
    shortcut_matrix: tl.tensor,
    shortcut_table: tl.tensor,
    out: tl.tensor,
    gates: tl.tensor,
    slope: tl.tensor,
    rows: tl.tensor,
    splits: tl.tensor,
    walk: tl.tuple,
    shortcut_walk: tl.tuple,
    K: tl.constexpr,
    N: tl.constexpr,
    SHORTCUT_K: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SHORTCUT_BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """The residual is multiplied by `shortcut_matrix` and normalized by `shortcut_table`, where those are given."""
    BLOCKS: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    head, split = tl.program_id(0) % BLOCKS * BLOCK_N, tl.program_id(0) // BLOCKS
    channel, tiles = across(head, BLOCK_N), tl.cdiv(rows, BLOCK_ROWS)
    await_predecessor(DEPENDENT)
    scale, shift = scale_and_shift(table, channel, N)
    if shortcut_table is not None:
        shortcut_scale, shortcut_shift = scale_and_shift(shortcut_table, channel, N)
        shift += shortcut_shift
    if shortcut_matrix is not None:
        shortcut_w = tile(shortcut_matrix, down(head, BLOCK_N), N, across(0, SHORTCUT_BLOCK_K), SHORTCUT_K)
    w = tile(matrix, down(head, BLOCK_N), N, across(0, BLOCK_K), K)
    for turn in tl.range(split, tiles, splits, num_stages=STAGES):
        row = down((tiles - 1 - turn) * BLOCK_ROWS, BLOCK_ROWS)
        z = tl.fma(tl.dot(input_tile(x, row, rows, walk, across(0, BLOCK_K), K), tl.trans(w)), scale, shift)
        if shortcut_matrix is not None:
            source = input_tile(residual, row, rows, shortcut_walk, across(0, SHORTCUT_BLOCK_K), SHORTCUT_K)
            z += tl.dot(source, tl.trans(shortcut_w)) * shortcut_scale
        elif shortcut_table is not None:
            z += tile(residual, row, rows, channel, N).to(tl.float32) * shortcut_scale
        elif residual is not None:
            z += tile(residual, row, rows, channel, N).to(tl.float32)
        store(out, row * N + channel, activate(z, slope, ACTIVATION), (row < rows) & (channel < N))
        if gates is not None:
            store_gates(gates, is_open(z, ACTIVATION), row, rows, head, N)


@triton.jit(do_not_specialize=["rows", "splits"])
def moments_kernel(
    x: tl.tensor,
    matrix: tl.tensor,
    offset: tl.tensor,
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
    added = load_offset(offset, channel, live, DTYPE)
    count, mean, m2 = 0.0, zeros(BLOCK_N, 1, False), zeros(BLOCK_N, 1, False)
    for start in tl.range(split * BLOCK_ROWS, rows, splits * BLOCK_ROWS):
        product = zeros(BLOCK_N, BLOCK_ROWS, False)
        for first in tl.range(0, K, BLOCK_K, num_stages=STAGES):
            part = tile(x, down(start, BLOCK_ROWS), rows, across(first, BLOCK_K), K)
            product = tl.dot(tile(matrix, channel, N, across(first, BLOCK_K), K), tl.trans(part), product)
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
