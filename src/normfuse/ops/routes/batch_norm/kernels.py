"""Batch norm's forward kernel.

A kernel gets its per-channel numbers from the data, or from the `partials` of an earlier launch. It then stores them
in `merged` for a later launch, or applies them to the data. Which pointers are None decides, so the same code serves
routes of one, two and three launches. The apply pass walks backwards, because the end of the data is still in L2.

A tensor with a gap, which is None for a dense one, is a slice of a wider channels-last tensor.

In full it computes `activate(keep * norm(BEFORE(x + offset)) + residual)`. BEFORE is an activation too.
"""

import triton
import triton.language as tl

from normfuse.ops.routes.batch_norm.kernels_layout import is_own, locate, spread_bits, store_own, tile_at, with_gaps
from normfuse.ops.routes.batch_norm.kernels_statistics import (
    add_vectors,
    choose_pivot,
    inverse_deviation,
    load_bias,
    merge_lanes,
    merge_partials,
    move_average,
    scaled,
)
from normfuse.ops.shared.kernels import await_predecessor, inverse_sqrt, load, pack_bits, scalar, store, zeros
from normfuse.ops.shared.kernels_activations import activate, passes_gradient

SIZES = ["rows", "width", "positions", "copies", "magic", "shift", "blocks", "depth", "span", "reach", "step"]
SIZES += ["x_gap", "vectors_per_sample"]


@triton.jit
def load_input(
    x: tl.tensor,
    tile: tl.tuple,
    gap: tl.tensor,
    added: tl.tensor,
    BEFORE: tl.constexpr,
    TILING: tl.constexpr,
    DOUBLE: tl.constexpr,
) -> tl.tensor:
    value = load(x, with_gaps(tile, gap, TILING), tile.mask, DOUBLE)
    if BEFORE.name is not None:
        value = activate(value + added, BEFORE.slope, tl.constexpr(BEFORE.name))
    return value


@triton.jit
def kept(value: tl.tensor, drop_scale: tl.tensor, tile: tl.tuple, vectors: tl.tensor) -> tl.tensor:
    """Each row of a tile lies in one sample, which has this many `vectors`."""
    if drop_scale is not None:
        value *= load(drop_scale, tile.start // vectors, tile.exists, value.dtype == tl.float64)
    return value


@triton.jit(do_not_specialize=[*SIZES, "sample", "out_gap", "known"])
def forward_kernel(
    x: tl.tensor,
    earlier: tl.tensor,
    partials: tl.tensor,
    merged: tl.tensor,
    residual: tl.tensor,
    shortcut: tl.tensor,
    out: tl.tensor,
    mask_bits: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    running_mean: tl.tensor,
    running_var: tl.tensor,
    counter: tl.tensor,
    saved: tl.tensor,
    offset: tl.tensor,
    slopes: tl.tensor,
    drop_scale: tl.tensor,
    second: tl.tensor,
    momentum: tl.tensor,
    eps: tl.tensor,
    slope: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    channels: tl.tensor,
    positions: tl.tensor,
    copies: tl.tensor,
    magic: tl.tensor,
    shift: tl.tensor,
    blocks: tl.tensor,
    depth: tl.tensor,
    span: tl.tensor,
    reach: tl.tensor,
    step: tl.tensor,
    sample: tl.tensor,
    x_gap: tl.tensor,
    out_gap: tl.tensor,
    known: tl.tensor,
    vectors_per_sample: tl.tensor,
    TRAINING: tl.constexpr,
    RANKS: tl.constexpr,
    BEFORE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    TILING: tl.constexpr,
    STAGES: tl.constexpr,
    DOUBLE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """`saved` gets rows of the mean, invstd, scale and bias. As `shortcut`, such a table normalizes the residual.

    With RANKS, the merging launch writes this rank's message, and the last reads all ranks' and saves their count
    in the scale's place.
    `earlier` has the merged moments of the first `known` channels, and `partials` then only those of the others.
    `second` gets the output too, in a dtype of its own.
    """
    LAYOUT: tl.constexpr = TILING.layout
    split, first, room, channel, copy, live = locate(
        blocks, width, channels, positions, LAYOUT, TILING.vector, TILING.columns, TILING.int64
    )
    PLANES: tl.constexpr = LAYOUT == "planes" or LAYOUT == "ragged"
    geometry = (first, room, rows, width, channels, positions, copies, magic, shift)
    tiles = tl.cdiv(rows, TILING.rows)
    begin = split * span
    end = tl.minimum(begin + reach, tiles)
    await_predecessor(DEPENDENT)

    added = load_bias(offset, channel, live, DOUBLE)
    FINALIZED: tl.constexpr = partials is not None and TILING.depth == 1
    # Asked for only when the statistics are known, each of these would add a trip to memory to a short program.
    EARLY: tl.constexpr = PLANES and TRAINING and merged is None and not FINALIZED
    if EARLY:
        gamma, beta = scaled(1.0, weight, channel, live, DOUBLE), load_bias(bias, channel, live, DOUBLE)
        old_mean = load_bias(running_mean, channel, live, DOUBLE)
        old_var = load_bias(running_var, channel, live, DOUBLE)
    if not TRAINING:
        mean = load_bias(running_mean, channel, live, DOUBLE)
        if BEFORE.name is None and offset is not None:
            mean -= added
        if running_var is None:  # There is no norm.
            invstd = tl.full(mean.shape, 1, mean.dtype)
        else:
            invstd = inverse_sqrt(load(running_var, channel, live, DOUBLE) + scalar(eps, DOUBLE))
    elif FINALIZED:
        mean = load(partials + channels, channel, live, DOUBLE)
    elif earlier is not None:
        old, new = channel < known, live & (channel >= known)
        count, mean, m2 = merge_partials(
            partials, depth, channel - known, new, channels - known, eps, False, TILING.depth, DOUBLE
        )
        count = tl.where(old, load(earlier, channel, old, DOUBLE), count)
        mean = tl.where(old, load(earlier + known, channel, old, DOUBLE), mean)
        m2 = tl.where(old, load(earlier + 2 * known, channel, old, DOUBLE), m2)
    elif partials is not None:
        GATHERED: tl.constexpr = RANKS and merged is None
        count, mean, m2 = merge_partials(
            partials, depth, channel, live, channels, eps, GATHERED, TILING.depth, DOUBLE, merged is not None
        )
    else:
        heads = channel if LAYOUT == "rows" else channel * positions
        apart = sample.to(tl.int64 if TILING.int64 else tl.int32) * (1 if LAYOUT == "ragged" else TILING.vector)
        pivot = choose_pivot(x, apart, heads, live, DOUBLE)
        if BEFORE.name is not None:
            pivot = tl.where(pivot == 0, 0, activate(pivot + added, BEFORE.slope, tl.constexpr(BEFORE.name)))
        # Welford's update in every lane. Only the last tile is ragged, so the lanes share one divisor.
        mean = zeros(TILING.rows, 1 if LAYOUT == "ragged" else TILING.columns, DOUBLE)
        count, m2, seen = zeros(TILING.rows, 1, DOUBLE), mean, zeros(1, 1, DOUBLE)
        for index in tl.range(begin, end, step, num_stages=STAGES):
            tile = tile_at(index, geometry, TILING)
            value = load_input(x, tile, x_gap, added, BEFORE, TILING, DOUBLE) - pivot
            if LAYOUT == "ragged":
                count, mean, m2 = add_vectors(count, mean, m2, value, is_own(tile.own, TILING.vector), tile.size)
            else:
                seen += 1
                delta = tl.where(tile.exists, value - mean, 0)
                mean += delta * (1 / seen)
                m2 += delta * (value - mean)
                count += tile.exists.to(count.dtype)
        count, mean, m2 = merge_lanes(count, mean, m2, PLANES)
        if merged is None:
            mean += pivot

    if RANKS and merged is not None and partials is not None:
        store(merged, channel, mean, live)
        store(merged + channels, channel, inverse_deviation(count, m2, eps, DOUBLE), live)
        store(merged + 2 * channels, channel, count, channel == 0)
    elif merged is not None:
        slot = channel
        if partials is None:
            store(merged, channel, pivot, live & (split == 0) & (copy == 0))
            slot += ((split * copies + copy) * 3 + 1) * channels
        else:
            scale = scaled(inverse_deviation(count, m2, eps, DOUBLE), weight, channel, live, DOUBLE)
            store(merged + 3 * channels, channel, scale, live)
        store(merged, slot, count, live)
        store(merged + channels, slot, mean, live)
        store(merged + 2 * channels, slot, m2, live)
    else:
        if FINALIZED:  # Thousands of programs pass here, so they load no more than they need.
            scale = load(partials + 3 * channels, channel, live, DOUBLE)
        else:
            if TRAINING:
                invstd = inverse_deviation(count, m2, eps, DOUBLE)
            scale = invstd * gamma if EARLY else scaled(invstd, weight, channel, live, DOUBLE)
        if not EARLY:
            beta = load_bias(bias, channel, live, DOUBLE)
        if split == 0:
            owned = live & (copy == 0)
            if FINALIZED:
                count, m2 = load(partials, channel, live, DOUBLE), load(partials + 2 * channels, channel, live, DOUBLE)
                invstd = inverse_deviation(count, m2, eps, DOUBLE)
            if saved is not None:
                store(saved, channel, mean, owned)
                store(saved + channels, channel, invstd, owned)
                store(saved + 2 * channels, channel, count if RANKS else scale, owned)
                store(saved + 3 * channels, channel, beta, owned)
            if TRAINING:
                updates = owned & (count > 1)  # The host does not know the count over all ranks.
                rate = scalar(momentum, DOUBLE)
                move_average(running_mean, mean, rate, channel, updates, DOUBLE, old_mean if EARLY else None)
                move_average(running_var, m2 / (count - 1), rate, channel, updates, DOUBLE, old_var if EARLY else None)
            if counter is not None:
                if tl.program_id(0) == 0:
                    tl.atomic_add(counter, 1, sem="relaxed")
    if out is not None:
        leak = scalar(slope, DOUBLE) if slopes is None else load(slopes, channel, live, DOUBLE)
        if shortcut is not None:
            residual_mean = load(shortcut, channel, live, DOUBLE)
            residual_scale = load(shortcut + 2 * channels, channel, live, DOUBLE)
            beta += load(shortcut + 3 * channels, channel, live, DOUBLE)
        for index in tl.range(begin, end, step, num_stages=STAGES):
            tile = tile_at(tiles - 1 - index, geometry, TILING)
            z = load_input(x, tile, x_gap, added, BEFORE, TILING, DOUBLE)
            z = kept(tl.fma(z - mean, scale, beta), drop_scale, tile, vectors_per_sample)
            if shortcut is not None:
                z += (load(residual, tile.offsets, tile.mask, DOUBLE) - residual_mean) * residual_scale
            elif residual is not None:
                z += load(residual, tile.offsets, tile.mask, DOUBLE)
            result = activate(z, leak, ACTIVATION)
            store_own(out, with_gaps(tile, out_gap, TILING), result, tile, TILING)
            if second is not None:
                store_own(second, tile.offsets, result, tile, TILING)
            if mask_bits is not None:
                bit_offsets, bit_mask = spread_bits(tile, room, TILING)
                tl.store(mask_bits + bit_offsets, pack_bits(passes_gradient(z, ACTIVATION), TILING.vector), bit_mask)
