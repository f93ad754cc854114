"""The kernels that pass over the data, one for each direction. They compute `activate(norm(x + offset) + residual)`.

With `partials` a kernel only reduces its split of a sample, and `kernels_groups.py` merges those. With WHOLE, a program
holds whole groups of a sample: it reduces, merges and applies. Otherwise it only applies.

`table` has a row of (samples, channels) numbers for each of: what to subtract from `x`, the inverse deviation, how far
the channel's own mean lies above the first, the variance, and the bias. PER_SAMPLE says whether the offset, and
whether the weight and bias, have a row for each sample.
"""

import triton
import triton.language as tl

from normfuse.ops.routes.batch_norm.kernels_statistics import load_bias, scaled, total
from normfuse.ops.routes.group_norm.kernels_groups import own_index, store_gradients, store_table
from normfuse.ops.shared.kernels import at_least, await_predecessor, inverse_sqrt, load, scalar, store, zeros
from normfuse.ops.shared.kernels_activations import activate, gradient, masked_gradient, passes_gradient
from normfuse.ops.shared.kernels_samples import SIZES, as_bytes, locate, offsets_of, position_count, tile_positions


@triton.jit
def _group_total(values: tl.tensor, width: tl.tensor) -> tl.tensor:
    """For a row of whole groups of `width` channels: each channel's group's sum."""
    group = tl.arange(0, values.shape[1]) // width
    column = tl.trans(values)  # A reshape would spread a wasteful layout through the kernel.
    return tl.sum(tl.where(group[:, None] == group[None, :], column, 0), 0, keep_dims=True)


@triton.jit(do_not_specialize=[*SIZES, "plane", "group_width", "out_pitch"])
def group_forward_kernel(
    x: tl.tensor,
    partials: tl.tensor,
    table: tl.tensor,
    offset: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    slopes: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    second: tl.tensor,
    mask_bytes: tl.tensor,
    eps: tl.tensor,
    slope: tl.tensor,
    channels: tl.tensor,
    positions: tl.tensor,
    blocks: tl.tensor,
    block_width: tl.tensor,
    splits: tl.tensor,
    span: tl.tensor,
    plane: tl.tensor,
    group_width: tl.tensor,
    out_pitch: tl.tensor,
    WHOLE: tl.constexpr,
    PER_SAMPLE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    TILING: tl.constexpr,
    STAGES: tl.constexpr,
    DOUBLE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """`partials` gets a row of means and one of squared deviations. `second` is the output in another dtype."""
    sizes = (channels, positions, blocks, block_width, splits)
    sample, split, channel, live, count = locate(sizes, TILING, partials is None and not WHOLE)
    at, begin = sample * count + channel, split * span
    end = tl.minimum(begin + span, tl.cdiv(position_count(sizes, TILING), TILING.rows))
    await_predecessor(DEPENDENT)
    if out is not None:
        own = own_index(at, channel, PER_SAMPLE.parameters)
        gamma, beta = scaled(1.0, weight, own, live, DOUBLE), load_bias(bias, own, live, DOUBLE)
        leak = scalar(slope, DOUBLE) if slopes is None else load(slopes, channel, live, DOUBLE)
        if split == 0:
            store(table + 4 * plane, at, beta + tl.zeros_like(at), live)

    if WHOLE or partials is not None:
        added = load_bias(offset, own_index(at, channel, PER_SAMPLE.offset), live, DOUBLE)
        # Each lane sums about its own first value, so that the squares cannot cancel.
        position, exists = tile_positions(begin, sizes, TILING)
        pivot = load(x, offsets_of((sample, position, channel), None, sizes, TILING), exists & live, DOUBLE)
        seen, sums = exists.to(pivot.dtype), zeros(TILING.rows, TILING.columns, DOUBLE)
        squares = sums
        for tile in tl.range(begin + 1, end, num_stages=STAGES):
            position, exists = tile_positions(tile, sizes, TILING)
            value = load(x, offsets_of((sample, position, channel), None, sizes, TILING), exists & live, DOUBLE)
            delta = tl.where(exists, value - pivot, 0)
            seen, sums, squares = seen + exists.to(pivot.dtype), sums + delta, squares + delta * delta
        number = (tl.minimum(end * TILING.rows, position_count(sizes, TILING)) - begin * TILING.rows).to(pivot.dtype)
        moved = sums * (1 / at_least(seen, 1))
        rough = total(seen * pivot + sums, False) / number
        deviation = pivot - rough + moved
        rest = total(seen * deviation, False) / number
        m2 = total(squares - sums * moved + seen * deviation * deviation, False) - number * rest * rest
        mean, m2 = rough + rest, at_least(m2, 0)
        if partials is not None:
            slot = (sample * splits + split) * 2 * count + channel
            store(partials, slot, mean, live)
            store(partials + count, slot, m2, live)
        else:
            rough = _group_total(mean + added, group_width) / group_width
            lead = mean - rough + added
            rest = _group_total(lead, group_width) / group_width
            lead -= rest
            variance = _group_total(m2 / number + lead * lead, group_width) / group_width
            centre, invstd = (
                tl.where(group_width == 1, mean, rough - added + rest),
                inverse_sqrt(variance + scalar(eps, DOUBLE)),
            )
            if table is not None:
                store_table(table + at, plane, (centre, invstd, mean - centre, variance), live)
    else:
        centre, invstd = load(table, at, live, DOUBLE), load(table + plane, at, live, DOUBLE)

    if out is not None:
        scale = invstd * gamma
        for turn in tl.range(0, end - begin, num_stages=STAGES):
            position, exists = tile_positions(end - 1 - turn, sizes, TILING)
            place, mask = (sample, position, channel), exists & live
            offsets = offsets_of(place, None, sizes, TILING)
            z = tl.fma(load(x, offsets, mask, DOUBLE) - centre, scale, beta)
            if residual is not None:
                z += load(residual, offsets, mask, DOUBLE)
            result = activate(z, leak, ACTIVATION)
            store(out, offsets_of(place, out_pitch, sizes, TILING), result, mask)
            if second is not None:
                store(second, offsets, result, mask)
            if mask_bytes is not None:
                tl.store(mask_bytes + as_bytes(offsets, TILING), passes_gradient(z, ACTIVATION).to(tl.uint8), mask)


@triton.jit
def _load_gradient(
    grad: tl.tensor,
    fork_grad: tl.tensor,
    x: tl.tensor,
    residual: tl.tensor,
    mask_bytes: tl.tensor,
    grad_pitch: tl.tensor,
    fork_pitch: tl.tensor,
    place: tl.tuple,
    mask: tl.tensor,
    numbers: tl.tuple,
    sizes: tl.tuple,
    ACTIVATION: tl.constexpr,
    TILING: tl.constexpr,
    DOUBLE: tl.constexpr,
) -> tl.tuple:
    """For one tile: the gradient before the activation, the centred input, and the terms of a slope's gradient."""
    centre, scale, beta, leak = numbers
    offsets = offsets_of(place, None, sizes, TILING)
    dz = load(grad, offsets_of(place, grad_pitch, sizes, TILING), mask, DOUBLE)
    if fork_grad is not None:
        dz += load(fork_grad, offsets_of(place, fork_pitch, sizes, TILING), mask, DOUBLE)
    centred, sloped = load(x, offsets, mask, DOUBLE) - centre, dz
    if mask_bytes is not None:
        dz = masked_gradient(dz, tl.load(mask_bytes + as_bytes(offsets, TILING), mask, other=0) != 0, leak, ACTIVATION)
    else:
        z = tl.fma(centred, scale, beta)  # The same bits as in forward, so that both see a kink alike.
        if residual is not None:
            z += load(residual, offsets, mask, DOUBLE)
        dz, sloped = gradient(dz, z, leak, ACTIVATION), tl.where(z > 0, 0, dz * z)
    return dz, centred, sloped


@triton.jit(do_not_specialize=[*SIZES, "plane", "group_width", "grad_pitch", "fork_pitch"])
def group_backward_kernel(
    grad: tl.tensor,
    fork_grad: tl.tensor,
    x: tl.tensor,
    residual: tl.tensor,
    mask_bytes: tl.tensor,
    table: tl.tensor,
    weight: tl.tensor,
    slopes: tl.tensor,
    partials: tl.tensor,
    merged: tl.tensor,
    dresidual: tl.tensor,
    dx: tl.tensor,
    slope: tl.tensor,
    channels: tl.tensor,
    positions: tl.tensor,
    blocks: tl.tensor,
    block_width: tl.tensor,
    splits: tl.tensor,
    span: tl.tensor,
    plane: tl.tensor,
    group_width: tl.tensor,
    grad_pitch: tl.tensor,
    fork_pitch: tl.tensor,
    RELAYS: tl.constexpr,
    WHOLE: tl.constexpr,
    PER_SAMPLE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    TILING: tl.constexpr,
    STAGES: tl.constexpr,
    DOUBLE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """`partials` gets rows of the sums of `dz`, of its product with the centred input, and for the slopes.

    With RELAYS, `fork_grad` is added to `dx`.
    """
    sizes = (channels, positions, blocks, block_width, splits)
    sample, split, channel, live, count = locate(sizes, TILING, partials is None and not WHOLE)
    at, begin = sample * count + channel, split * span
    end = tl.minimum(begin + span, tl.cdiv(position_count(sizes, TILING), TILING.rows))
    await_predecessor(DEPENDENT)
    own, invstd = own_index(at, channel, PER_SAMPLE.parameters), load(table + plane, at, live, DOUBLE)
    gamma = scaled(1.0, weight, own, live, DOUBLE)
    leak = scalar(slope, DOUBLE) if slopes is None else load(slopes, channel, live, DOUBLE)
    scale = invstd * gamma
    numbers = (load(table, at, live, DOUBLE), scale, load(table + 4 * plane, at, live, DOUBLE), leak)

    if WHOLE or partials is not None:
        lead = load(table + 2 * plane, at, live, DOUBLE)
        sum_dz = zeros(TILING.rows, TILING.columns, DOUBLE)
        sum_product, sum_sloped = sum_dz, sum_dz
        for tile in tl.range(begin, end, num_stages=STAGES):
            position, exists = tile_positions(tile, sizes, TILING)
            dz, centred, sloped = _load_gradient(
                grad, None if RELAYS else fork_grad, x, residual, mask_bytes, grad_pitch, fork_pitch,
                (sample, position, channel), exists & live, numbers, sizes, ACTIVATION, TILING, DOUBLE,
            )  # fmt: skip
            if dresidual is not None:
                store(dresidual, offsets_of((sample, position, channel), None, sizes, TILING), dz, exists & live)
            sum_dz, sum_product = sum_dz + dz, sum_product + dz * centred
            if slopes is not None:
                sum_sloped += sloped
        sum_dz, sum_product = total(sum_dz, False), total(sum_product, False)
        dslope = sum_dz if slopes is None else total(sum_sloped, False)
        if partials is not None:
            slot = (sample * splits + split) * 3 * count + channel
            store(partials, slot, sum_dz, live)
            store(partials + count, slot, sum_product, live)
            store(partials + 2 * count, slot, dslope, live)
        else:
            shift, pull = store_gradients(
                merged + at, plane, (sum_dz, sum_product, dslope),
                (_group_total(gamma * sum_dz, group_width), _group_total(gamma * sum_product, group_width)),
                (scale, invstd, lead), position_count(sizes, TILING), group_width, live,
            )  # fmt: skip
    else:
        shift, pull = load(merged + 4 * plane, at, live, DOUBLE), load(merged + 5 * plane, at, live, DOUBLE)

    if dx is not None:
        for turn in tl.range(0, end - begin, num_stages=STAGES):
            position, exists = tile_positions(end - 1 - turn, sizes, TILING)
            place, mask = (sample, position, channel), exists & live
            dz, centred, sloped = _load_gradient(
                grad, None if RELAYS else fork_grad, x, residual, mask_bytes, grad_pitch, fork_pitch,
                place, mask, numbers, sizes, ACTIVATION, TILING, DOUBLE,
            )  # fmt: skip
            result = dz * scale - shift - centred * pull
            if RELAYS:
                result += load(fork_grad, offsets_of(place, fork_pitch, sizes, TILING), mask, DOUBLE)
            store(dx, offsets_of(place, None, sizes, TILING), result, mask)
