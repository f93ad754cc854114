"""A product whose epilogue normalizes and activates."""

import triton
import triton.language as tl

from normfuse.ops.routes.conv1x1.kernels_tiles import input_tile, kept, scale_and_shift, store_mask_bits, tile
from normfuse.ops.shared.kernels import await_predecessor, store
from normfuse.ops.shared.kernels_activations import activate, passes_gradient
from normfuse.ops.shared.kernels_products import across, down


@triton.jit(do_not_specialize=["rows", "pixels", "splits"])
def apply_kernel(
    x: tl.tensor,
    conv_weight: tl.tensor,
    table: tl.tensor,
    residual: tl.tensor,
    shortcut_weight: tl.tensor,
    shortcut_table: tl.tensor,
    out: tl.tensor,
    mask_bits: tl.tensor,
    drop_scale: tl.tensor,
    slope: tl.tensor,
    rows: tl.tensor,
    pixels: tl.tensor,
    splits: tl.tensor,
    index_map: tl.tuple,
    shortcut_index_map: tl.tuple,
    K: tl.constexpr,
    N: tl.constexpr,
    PITCH: tl.constexpr,
    SHORTCUT_K: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SHORTCUT_BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """The residual is multiplied by `shortcut_weight` and normalized by `shortcut_table`, where those are given."""
    BLOCKS: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    head, split = tl.program_id(0) % BLOCKS * BLOCK_N, tl.program_id(0) // BLOCKS
    channel, tiles = across(head, BLOCK_N), tl.cdiv(rows, BLOCK_ROWS)
    await_predecessor(DEPENDENT)
    scale, shift = scale_and_shift(table, channel, N)
    if shortcut_table is not None:
        shortcut_scale, shortcut_shift = scale_and_shift(shortcut_table, channel, N)
        shift += shortcut_shift
    if shortcut_weight is not None:
        shortcut_w = tile(shortcut_weight, down(head, BLOCK_N), N, across(0, SHORTCUT_BLOCK_K), SHORTCUT_K)
    w = tile(conv_weight, down(head, BLOCK_N), N, across(0, BLOCK_K), K)
    for turn in tl.range(split, tiles, splits, num_stages=STAGES):
        row = down((tiles - 1 - turn) * BLOCK_ROWS, BLOCK_ROWS)
        z = tl.fma(tl.dot(input_tile(x, row, rows, index_map, across(0, BLOCK_K), K), tl.trans(w)), scale, shift)
        z = kept(z, drop_scale, row, rows, pixels)
        if shortcut_weight is not None:
            source = input_tile(residual, row, rows, shortcut_index_map, across(0, SHORTCUT_BLOCK_K), SHORTCUT_K)
            z += tl.dot(source, tl.trans(shortcut_w)) * shortcut_scale
        elif shortcut_table is not None:
            z += tile(residual, row, rows, channel, N).to(tl.float32) * shortcut_scale
        elif residual is not None:
            z += tile(residual, row, rows, channel, N).to(tl.float32)
        store(out, row * PITCH + channel, activate(z, slope, ACTIVATION), (row < rows) & (channel < N))
        if mask_bits is not None:
            store_mask_bits(mask_bits, passes_gradient(z, ACTIVATION), row, rows, head, N)
