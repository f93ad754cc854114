"""Batch norm's backward kernel. It serves one, two and three launches as the one in `kernels.py` does."""

import triton
import triton.language as tl

from normfuse.ops.routes.batch_norm.kernels import SIZES, kept, load_input
from normfuse.ops.routes.batch_norm.kernels_layout import is_own, locate, spread_bits, store_own, tile_at, with_gaps
from normfuse.ops.routes.batch_norm.kernels_statistics import load_bias, scaled, sum_partials, total
from normfuse.ops.shared.kernels import await_predecessor, load, scalar, store, unpack_bits, zeros
from normfuse.ops.shared.kernels_activations import gradient, masked_gradient


@triton.jit
def _own_total(values: tl.tensor, tile: tl.tuple, TILING: tl.constexpr, MASKS: tl.constexpr = True) -> tl.tensor:
    """What a tile adds to the sums of its lanes."""
    if TILING.layout == "ragged":
        return tl.sum(tl.where(is_own(tile.own, TILING.vector), values, 0), 1, keep_dims=True)
    elif MASKS:
        return tl.where(tile.mask, values, 0)
    else:
        return values


@triton.jit
def _load_mask_bits(mask_bits: tl.tensor, tile: tl.tuple, room: tl.tensor, TILING: tl.constexpr) -> tl.tensor:
    offsets, mask = spread_bits(tile, room, TILING)
    return tl.load(mask_bits + offsets, mask)


@triton.jit
def _load_gradient(
    grad: tl.tensor,
    fork_grad: tl.tensor,
    x: tl.tensor,
    residual: tl.tensor,
    packed: tl.tensor,
    drop_scale: tl.tensor,
    tile: tl.tuple,
    numbers: tl.tuple,
    vectors_per_sample: tl.tensor,
    x_gap: tl.tensor,
    grad_gap: tl.tensor,
    fork_gap: tl.tensor,
    BEFORE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    TILING: tl.constexpr,
    DOUBLE: tl.constexpr,
) -> tl.tuple:
    """For one tile: the gradient before the activation, `x - mean`, and the terms of a slope's gradient."""
    mean, scale, beta, leak, added = numbers
    dz = load(grad, with_gaps(tile, grad_gap, TILING), tile.mask, DOUBLE)
    if fork_grad is not None:
        dz += load(fork_grad, with_gaps(tile, fork_gap, TILING), tile.mask, DOUBLE)
    centred, sloped = tl.zeros_like(dz), dz
    if x is not None:
        centred = load_input(x, tile, x_gap, added, BEFORE, TILING, DOUBLE) - mean
    if packed is not None:
        dz = masked_gradient(dz, unpack_bits(packed, TILING.vector), leak, ACTIVATION)
    else:
        # The same bits as in forward, so that both see a kink alike.
        z = kept(tl.fma(centred, scale, beta), drop_scale, tile, vectors_per_sample)
        if residual is not None:
            z += load(residual, tile.offsets, tile.mask, DOUBLE)
        dz, sloped = gradient(dz, z, leak, ACTIVATION), tl.where(z > 0, 0, dz * z)
    return dz, centred, sloped


@triton.jit
def _through_before(
    grad: tl.tensor, x: tl.tensor, offsets: tl.tensor, mask: tl.tensor, added: tl.tensor, BEFORE: tl.constexpr
) -> tl.tensor:
    """The compiler merges this load of `x` with the one for the norm."""
    if BEFORE.name is not None:
        grad = gradient(
            grad, load(x, offsets, mask, grad.dtype == tl.float64) + added, BEFORE.slope, tl.constexpr(BEFORE.name)
        )
    return grad


@triton.jit(do_not_specialize=[*SIZES, "grad_gap", "fork_gap"])
def backward_kernel(
    grad: tl.tensor,
    fork_grad: tl.tensor,
    x: tl.tensor,
    residual: tl.tensor,
    mask_bits: tl.tensor,
    weight: tl.tensor,
    saved: tl.tensor,
    partials: tl.tensor,
    merged: tl.tensor,
    dresidual: tl.tensor,
    dx: tl.tensor,
    dweight: tl.tensor,
    dbias: tl.tensor,
    offset: tl.tensor,
    slopes: tl.tensor,
    drop_scale: tl.tensor,
    offset_sums: tl.tensor,
    slope_sums: tl.tensor,
    slope: tl.tensor,
    share: tl.tensor,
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
    x_gap: tl.tensor,
    grad_gap: tl.tensor,
    fork_gap: tl.tensor,
    vectors_per_sample: tl.tensor,
    RELAYS: tl.constexpr,
    TRAINING: tl.constexpr,
    FROZEN: tl.constexpr,
    RANKS: tl.constexpr,
    BEFORE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    TILING: tl.constexpr,
    STAGES: tl.constexpr,
    DOUBLE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """`share` is one over the number of values in a channel. With RELAYS, `fork_grad` is added to `dx`.

    `offset_sums` and `slope_sums` get each program's part of those gradients.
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

    invstd = load(saved + channels, channel, live, DOUBLE)
    scale = (
        load(saved + 2 * channels, channel, live, DOUBLE) if FROZEN else scaled(invstd, weight, channel, live, DOUBLE)
    )
    beta = load(saved + 3 * channels, channel, live, DOUBLE)
    leak = scalar(slope, DOUBLE) if slopes is None else load(slopes, channel, live, DOUBLE)
    added = load_bias(offset, channel, live, DOUBLE)
    numbers = (load(saved, channel, live, DOUBLE), scale, beta, leak, added)
    sum_dx = zeros(TILING.rows, 1 if LAYOUT == "ragged" else TILING.columns, DOUBLE)

    if partials is not None:
        sum_dz, sum_product = sum_partials(partials, depth, channel, live, channels, TILING.depth, DOUBLE)
    else:
        sum_dz, sum_product, sum_sloped = sum_dx, sum_dx, sum_dx
        if mask_bits is not None:
            ahead = _load_mask_bits(mask_bits, tile_at(begin, geometry, TILING), room, TILING)
        for index in tl.range(begin, end, step, num_stages=STAGES):
            tile = tile_at(index, geometry, TILING)
            if mask_bits is not None:  # Triton does not pipeline single bytes, so fetch them a tile ahead.
                packed = ahead
                ahead = _load_mask_bits(mask_bits, tile_at(index + step, geometry, TILING), room, TILING)
            dz, centred, sloped = _load_gradient(
                grad, None if RELAYS else fork_grad, x, residual, None if mask_bits is None else packed, drop_scale,
                tile, numbers, vectors_per_sample, x_gap, grad_gap, fork_gap, BEFORE, ACTIVATION, TILING, DOUBLE,
            )  # fmt: skip
            if dresidual is not None:
                store_own(dresidual, tile.offsets, dz, tile, TILING)
            if slope_sums is not None:
                sum_sloped += _own_total(sloped, tile, TILING)
            dz = kept(dz, drop_scale, tile, vectors_per_sample)
            if not TRAINING and dx is not None:
                result = _through_before(dz * scale, x, with_gaps(tile, x_gap, TILING), tile.mask, added, BEFORE)
                if offset_sums is not None:
                    sum_dx += _own_total(result, tile, TILING)
                if RELAYS:
                    result += load(fork_grad, with_gaps(tile, fork_gap, TILING), tile.mask, DOUBLE)
                store_own(dx, tile.offsets, result, tile, TILING)
            sum_dz += _own_total(dz, tile, TILING, False)
            sum_product += _own_total(dz * centred, tile, TILING, False)
        sum_dz, sum_product = total(sum_dz, PLANES), total(sum_product, PLANES)
        if slope_sums is not None:
            store(slope_sums, (split * copies + copy) * channels + channel, total(sum_sloped, PLANES), live)

    if merged is not None:
        slot = (split * copies + copy) * 2 * channels + channel
        store(merged, slot, sum_dz, live)
        store(merged + channels, slot, sum_product, live)
    if split == 0:
        if dweight is not None:
            store(dweight, channel, sum_product * invstd, live & (copy == 0))
        if dbias is not None:
            store(dbias, channel, sum_dz, live & (copy == 0))
    if TRAINING and dx is not None:
        part = 1 / load(saved + 2 * channels, channel, live, DOUBLE) if RANKS else scalar(share, DOUBLE)
        mean_dz, projection = sum_dz * part, sum_product * part * invstd * invstd
        for index in tl.range(begin, end, step, num_stages=STAGES):
            tile = tile_at(tiles - 1 - index, geometry, TILING)
            if mask_bits is not None:
                packed = _load_mask_bits(mask_bits, tile, room, TILING)
            dz, centred, _sloped = _load_gradient(
                grad, None if RELAYS else fork_grad, x, residual, None if mask_bits is None else packed, drop_scale,
                tile, numbers, vectors_per_sample, x_gap, grad_gap, fork_gap, BEFORE, ACTIVATION, TILING, DOUBLE,
            )  # fmt: skip
            result = (kept(dz, drop_scale, tile, vectors_per_sample) - mean_dz - centred * projection) * scale
            result = _through_before(result, x, with_gaps(tile, x_gap, TILING), tile.mask, added, BEFORE)
            if offset_sums is not None:
                sum_dx += _own_total(result, tile, TILING)
            if RELAYS:
                result += load(fork_grad, with_gaps(tile, fork_gap, TILING), tile.mask, DOUBLE)
            store_own(dx, tile.offsets, result, tile, TILING)
    if offset_sums is not None:
        store(offset_sums, (split * copies + copy) * channels + channel, total(sum_dx, PLANES), live)
