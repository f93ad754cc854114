"""Batch norm's backward kernel. It serves one, two and three launches as the one in `kernels.py` does."""

import triton
import triton.language as tl

from normfuse.ops.routes.batch_norm.kernels import SIZES, kept, load_input
from normfuse.ops.routes.batch_norm.kernels_layout import (
    is_own,
    locate,
    pixels,
    row_starts,
    spread,
    spread_bits,
    store_own,
    with_gaps,
)
from normfuse.ops.routes.batch_norm.kernels_statistics import (
    load_bias,
    scaled,
    sum_partials,
    total,
)
from normfuse.ops.shared.kernels import (
    await_predecessor,
    load,
    scalar,
    store,
    unpack_bits,
    zeros,
)
from normfuse.ops.shared.kernels_activations import gradient, masked_gradient


@triton.jit
def _own_total(tile: tl.tensor, own: tl.tensor, mask: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    """What a tile adds to the sums of its lanes."""
    if LAYOUT == "ragged":
        return tl.sum(tl.where(is_own(own, tile.shape[1]), tile, 0), 1, keep_dims=True)
    else:
        return tl.where(mask, tile, 0)


@triton.jit
def _load_mask_bits(mask_bits: tl.tensor, starts: tl.tuple, room: tl.tensor, VECTORS: tl.constexpr) -> tl.tensor:
    offsets, mask = spread_bits(starts[2], starts[1], room, VECTORS)
    return tl.load(mask_bits + offsets, mask)


@triton.jit
def _load_gradient(
    grad: tl.tensor,
    fork_grad: tl.tensor,
    x: tl.tensor,
    residual: tl.tensor,
    packed: tl.tensor,
    drop_scale: tl.tensor,
    place: tl.tuple,
    numbers: tl.tuple,
    x_gap: tl.tensor,
    grad_gap: tl.tensor,
    fork_gap: tl.tensor,
    BEFORE: tl.constexpr,
    BEFORE_SLOPE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    VECTOR: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    DOUBLE: tl.constexpr,
) -> tl.tuple:
    """For one tile: the gradient before the activation, `x - mean`, the terms of a slope's gradient, offsets, mask."""
    start, exists, room, pixel, vectors_per_sample = place
    mean, scale, beta, leak, added = numbers
    offsets, mask = spread(start, exists, room, VECTOR, BLOCK_COLUMNS)
    dz = load(grad, with_gaps(offsets, pixel, grad_gap, VECTOR), mask, DOUBLE)
    if fork_grad is not None:
        dz += load(fork_grad, with_gaps(offsets, pixel, fork_gap, VECTOR), mask, DOUBLE)
    centred, sloped = tl.zeros_like(dz), dz
    if x is not None:
        centred = (
            load_input(x, with_gaps(offsets, pixel, x_gap, VECTOR), mask, added, BEFORE, BEFORE_SLOPE, DOUBLE) - mean
        )
    if packed is not None:
        dz = masked_gradient(dz, unpack_bits(packed, VECTOR), leak, ACTIVATION)
    else:
        # The same bits as in forward, so that both see a kink alike.
        z = kept(tl.fma(centred, scale, beta), drop_scale, start, exists, vectors_per_sample)
        if residual is not None:
            z += load(residual, offsets, mask, DOUBLE)
        dz, sloped = gradient(dz, z, leak, ACTIVATION), tl.where(z > 0, 0, dz * z)
    return dz, centred, sloped, offsets, mask


@triton.jit
def _through_before(
    grad: tl.tensor,
    x: tl.tensor,
    offsets: tl.tensor,
    mask: tl.tensor,
    added: tl.tensor,
    BEFORE: tl.constexpr,
    BEFORE_SLOPE: tl.constexpr,
) -> tl.tensor:
    """The compiler merges this load of `x` with the one for the norm."""
    if BEFORE is not None:
        grad = gradient(grad, load(x, offsets, mask, grad.dtype == tl.float64) + added, BEFORE_SLOPE, BEFORE)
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
    sample: tl.tensor,
    x_gap: tl.tensor,
    grad_gap: tl.tensor,
    fork_gap: tl.tensor,
    vectors_per_sample: tl.tensor,
    RELAYS: tl.constexpr,
    TRAINING: tl.constexpr,
    FROZEN: tl.constexpr,
    RANKS: tl.constexpr,
    BEFORE: tl.constexpr,
    BEFORE_SLOPE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    LAYOUT: tl.constexpr,
    VECTOR: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
    STAGES: tl.constexpr,
    INT64: tl.constexpr,
    DOUBLE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """`share` is one over the number of values in a channel. With RELAYS, `fork_grad` is added to `dx`.

    `offset_sums` and `slope_sums` get each program's part of those gradients.
    """
    split, first, room, channel, copy, live = locate(
        blocks, width, channels, positions, LAYOUT, VECTOR, BLOCK_COLUMNS, INT64
    )
    PLANES: tl.constexpr = LAYOUT == "planes" or LAYOUT == "ragged"
    geometry = (first, rows, width, channels, positions, magic, shift)
    tiles = tl.cdiv(rows, BLOCK_ROWS)
    begin = split * span
    end = tl.minimum(begin + reach, tiles)
    await_predecessor(DEPENDENT)

    VECTORS: tl.constexpr = BLOCK_COLUMNS // VECTOR
    invstd = load(saved + channels, channel, live, DOUBLE)
    scale = (
        load(saved + 2 * channels, channel, live, DOUBLE) if FROZEN else scaled(invstd, weight, channel, live, DOUBLE)
    )
    beta = load(saved + 3 * channels, channel, live, DOUBLE)
    leak = scalar(slope, DOUBLE) if slopes is None else load(slopes, channel, live, DOUBLE)
    added = load_bias(offset, channel, live, DOUBLE)
    numbers = (load(saved, channel, live, DOUBLE), scale, beta, leak, added)
    sum_dx = zeros(BLOCK_ROWS, 1 if LAYOUT == "ragged" else BLOCK_COLUMNS, DOUBLE)

    if partials is not None:
        sum_dz, sum_product = sum_partials(partials, depth, channel, live, channels, BLOCK_DEPTH, DOUBLE)
    else:
        sum_dz, sum_product, sum_sloped = sum_dx, sum_dx, sum_dx
        if mask_bits is not None:
            ahead = _load_mask_bits(
                mask_bits, row_starts(begin, geometry, LAYOUT, VECTOR, BLOCK_ROWS, INT64), room, VECTORS
            )
        for tile in tl.range(begin, end, step, num_stages=STAGES):
            start, exists, byte, own, _ = row_starts(tile, geometry, LAYOUT, VECTOR, BLOCK_ROWS, INT64)
            if mask_bits is not None:  # Triton does not pipeline single bytes, so fetch them a tile ahead.
                packed = ahead
                ahead = _load_mask_bits(
                    mask_bits, row_starts(tile + step, geometry, LAYOUT, VECTOR, BLOCK_ROWS, INT64), room, VECTORS
                )
            pixel = pixels(tile, first, channels, copies, LAYOUT, VECTOR, BLOCK_ROWS, BLOCK_COLUMNS)
            dz, centred, sloped, offsets, mask = _load_gradient(
                grad, None if RELAYS else fork_grad, x, residual, None if mask_bits is None else packed, drop_scale,
                (start, exists, room, pixel, vectors_per_sample), numbers, x_gap, grad_gap, fork_gap,
                BEFORE, BEFORE_SLOPE, ACTIVATION, VECTOR, BLOCK_COLUMNS, DOUBLE,
            )  # fmt: skip
            if dresidual is not None:
                store_own(dresidual, offsets, dz, mask, own, LAYOUT)
            if slope_sums is not None:
                sum_sloped += _own_total(sloped, own, mask, LAYOUT)
            dz = kept(dz, drop_scale, start, exists, vectors_per_sample)
            if not TRAINING and dx is not None:
                result = _through_before(
                    dz * scale, x, with_gaps(offsets, pixel, x_gap, VECTOR), mask, added, BEFORE, BEFORE_SLOPE
                )
                if offset_sums is not None:
                    sum_dx += _own_total(result, own, mask, LAYOUT)
                if RELAYS:
                    result += load(fork_grad, with_gaps(offsets, pixel, fork_gap, VECTOR), mask, DOUBLE)
                store_own(dx, offsets, result, mask, own, LAYOUT)
            if LAYOUT == "ragged":
                sum_dz += tl.sum(tl.where(is_own(own, VECTOR), dz, 0), 1, keep_dims=True)
                sum_product += tl.sum(tl.where(is_own(own, VECTOR), dz * centred, 0), 1, keep_dims=True)
            else:
                sum_dz += dz
                sum_product += dz * centred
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
        for tile in tl.range(begin, end, step, num_stages=STAGES):
            start, exists, byte, own, _size = row_starts(tiles - 1 - tile, geometry, LAYOUT, VECTOR, BLOCK_ROWS, INT64)
            if mask_bits is not None:
                packed = _load_mask_bits(mask_bits, (start, exists, byte), room, VECTORS)
            pixel = pixels(tiles - 1 - tile, first, channels, copies, LAYOUT, VECTOR, BLOCK_ROWS, BLOCK_COLUMNS)
            dz, centred, _sloped, offsets, mask = _load_gradient(
                grad, None if RELAYS else fork_grad, x, residual, None if mask_bits is None else packed, drop_scale,
                (start, exists, room, pixel, vectors_per_sample), numbers, x_gap, grad_gap, fork_gap,
                BEFORE, BEFORE_SLOPE, ACTIVATION, VECTOR, BLOCK_COLUMNS, DOUBLE,
            )  # fmt: skip
            result = (kept(dz, drop_scale, start, exists, vectors_per_sample) - mean_dz - centred * projection) * scale
            result = _through_before(
                result, x, with_gaps(offsets, pixel, x_gap, VECTOR), mask, added, BEFORE, BEFORE_SLOPE
            )
            if offset_sums is not None:
                sum_dx += _own_total(result, own, mask, LAYOUT)
            if RELAYS:
                result += load(fork_grad, with_gaps(offsets, pixel, fork_gap, VECTOR), mask, DOUBLE)
            store_own(dx, offsets, result, mask, own, LAYOUT)
    if offset_sums is not None:
        store(offset_sums, (split * copies + copy) * channels + channel, total(sum_dx, PLANES), live)
