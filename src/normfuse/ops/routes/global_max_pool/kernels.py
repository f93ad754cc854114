"""The largest activation of each sample and channel, and the input's gradient.

`choices` has the position of each maximum, and `winners` the input there.
"""

import triton
import triton.language as tl

from normfuse.ops.shared.kernels import await_predecessor, load, scalar, store, zeros
from normfuse.ops.shared.kernels_activations import activate
from normfuse.ops.shared.kernels_samples import SIZES, locate, offsets_of, position_count, tile_positions


@triton.jit(do_not_specialize=SIZES)
def global_pool_kernel(
    x: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    winners: tl.tensor,
    choices: tl.tensor,
    slope: tl.tensor,
    channels: tl.tensor,
    positions: tl.tensor,
    blocks: tl.tensor,
    block_width: tl.tensor,
    splits: tl.tensor,
    span: tl.tensor,
    ACTIVATION: tl.constexpr,
    TILING: tl.constexpr,
    STAGES: tl.constexpr,
    DOUBLE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """A program walks all positions. As in PyTorch, the first maximum wins, or a NaN."""
    sizes = (channels, positions, blocks, block_width, splits)
    sample, _, channel, live, count = locate(sizes, TILING, True)
    # These keep the order of values, and where they make a tie, no gradient passes.
    RISING: tl.constexpr = ACTIVATION == "relu" or ACTIVATION == "relu6"
    await_predecessor(DEPENDENT)
    mean, scale = load(table, channel, live, DOUBLE), load(table + 2 * count, channel, live, DOUBLE)
    beta, leak = load(table + 3 * count, channel, live, DOUBLE), scalar(slope, DOUBLE)
    best = zeros(TILING.rows, TILING.columns, DOUBLE) - float("inf")
    best_tile = tl.zeros(best.shape, tl.int32)
    for tile in tl.range(0, span, num_stages=STAGES):
        position, exists = tile_positions(tile, sizes, TILING)
        value = load(x, offsets_of((sample, position, channel), None, sizes, TILING), exists & live, DOUBLE)
        value = activate(tl.fma(value - mean, scale, beta), leak, None if RISING else ACTIVATION)
        takes = exists & ((value > best) | (value != value))
        best, best_tile = tl.where(takes, value, best), tl.where(takes, tile, best_tile)
    has_nan = tl.max((best != best).to(tl.int32), 0, keep_dims=True) != 0
    wins = tl.where(has_nan, best != best, best == tl.max(best, 0, keep_dims=True))
    found = best_tile * TILING.rows + tl.arange(0, TILING.rows)[:, None]
    choice = tl.min(tl.where(wins, found, position_count(sizes, TILING) - 1), 0, keep_dims=True)
    winner = load(x, offsets_of((sample, choice, channel), None, sizes, TILING), live, DOUBLE)
    store(out, sample * count + channel, activate(tl.fma(winner - mean, scale, beta), leak, ACTIVATION), live)
    if winners is not None:
        store(winners, sample * count + channel, winner, live)
        tl.store(choices + sample * count + channel, choice, live)


@triton.jit(do_not_specialize=SIZES)
def global_unpool_kernel(
    dz: tl.tensor,
    choices: tl.tensor,
    x: tl.tensor,
    table: tl.tensor,
    sums: tl.tensor,
    dx: tl.tensor,
    share: tl.tensor,
    channels: tl.tensor,
    positions: tl.tensor,
    blocks: tl.tensor,
    block_width: tl.tensor,
    splits: tl.tensor,
    span: tl.tensor,
    TRAINING: tl.constexpr,
    TILING: tl.constexpr,
    STAGES: tl.constexpr,
    DOUBLE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """`dz` is the pooled gradient before the activation."""
    sizes = (channels, positions, blocks, block_width, splits)
    sample, split, channel, live, count = locate(sizes, TILING, False)
    await_predecessor(DEPENDENT)
    scale, given = load(table + 2 * count, channel, live, DOUBLE), load(dz, sample * count + channel, live, DOUBLE)
    choice = tl.load(choices + sample * count + channel, live, other=0)
    if TRAINING:
        mean, invstd = load(table, channel, live, DOUBLE), load(table + count, channel, live, DOUBLE)
        mean_dz = load(sums, channel, live, DOUBLE) * scalar(share, DOUBLE)
        projection = load(sums + count, channel, live, DOUBLE) * scalar(share, DOUBLE) * invstd * invstd
    for turn in tl.range(0, span, num_stages=STAGES):
        position, exists = tile_positions(split * span + turn, sizes, TILING)
        offsets = offsets_of((sample, position, channel), None, sizes, TILING)
        total = tl.where(position == choice, given, 0)
        if TRAINING:
            total -= mean_dz + (load(x, offsets, exists & live, DOUBLE) - mean) * projection
        store(dx, offsets, total * scale, exists & live)
