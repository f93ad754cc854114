"""Device code for per-channel statistics: merging moments, the finalize step, and its kernel of its own.

Moments are a count, a mean and a sum of squared deviations (m2). Per-channel values are tiles of one row.
"""

import triton
import triton.language as tl

from normfuse.ops.shared.kernels import INTERPRETED, at_least, inverse_sqrt, load, scalar, store, widen, zeros


@triton.jit
def total(tile: tl.tensor, PLANES: tl.constexpr) -> tl.tensor:
    """The sum for each channel. In the planes layout the whole tile is one channel."""
    if PLANES:
        return tl.full((1, 1), tl.sum(tile), tile.dtype)
    elif INTERPRETED and tile.shape[0] > 32:  # A GPU adds rows as a tree. NumPy adds them in a line, and drifts.
        return tl.sum(tl.sum(tl.reshape(tile, (tile.shape[0] // 32, 32, tile.shape[1])), 1), 0, keep_dims=True)
    else:
        return tl.sum(tile, 0, keep_dims=True)


@triton.jit
def choose_pivot(x: tl.tensor, step: tl.tensor, heads: tl.tensor, live: tl.tensor, DOUBLE: tl.constexpr) -> tl.tensor:
    """What to subtract from a channel before taking its moments: its first value, if five others nearly agree."""
    # Partial means would round away the variance's last digits. But a pivot far from the mean would cost the mean's.
    first = load(x, heads, live, DOUBLE)
    for turn in tl.static_range(1, 6):
        first = tl.where(4 * tl.abs(first - load(x + turn * step, heads, live, DOUBLE)) < tl.abs(first), first, 0)
    return first


@triton.jit
def add_vectors(
    count: tl.tensor, mean: tl.tensor, m2: tl.tensor, value: tl.tensor, taken: tl.tensor, size: tl.tensor
) -> "tl.tuple":
    """Adds the `taken` values of each row, `size` in number, to that row's moments."""
    delta = tl.where(taken, value - mean, 0)
    grown = count + size.to(count.dtype)
    move = tl.sum(delta, 1, keep_dims=True) / tl.maximum(grown, 1)
    deviation = tl.where(taken, delta - move, 0)
    return grown, mean + move, m2 + (tl.sum(deviation * deviation, 1, keep_dims=True) + count * move * move)


@triton.jit
def merge_lanes(
    count: tl.tensor, mean: tl.tensor, m2: tl.tensor, PLANES: tl.constexpr, REFINED: tl.constexpr = False
) -> "tl.tuple":
    """Merges a tile of moments into one set for each channel, by Chan's formula. A row may share one count.

    REFINED takes the sum's rounding out of the mean, which matters for large means with no pivot.
    """
    merged = total(count, PLANES) * (mean.shape[1] if PLANES else 1)
    merged_mean = total(count * mean, PLANES) / at_least(merged, 1)
    if REFINED:
        merged_mean += total(count * (mean - merged_mean), PLANES) / at_least(merged, 1)
    deviation = mean - merged_mean
    return merged, merged_mean, total(m2 + count * deviation * deviation, PLANES)


@triton.jit
def store_moments(
    partials: tl.tensor, split: tl.tensor, channel: tl.tensor, channels: tl.tensor, moments: "tl.tuple"
) -> None:
    """A convolution's share of the moments, with no pivot, as `merge_partials` reads them."""
    count, mean, m2 = moments
    slot, live, zero = partials + (3 * split + 1) * channels, channel < channels, tl.zeros_like(mean)
    store(partials, channel, zero, live & (split == 0))
    store(slot, channel, zero + count, live)
    store(slot + channels, channel, mean, live)
    store(slot + 2 * channels, channel, m2, live)


@triton.jit
def merge_partials(
    partials: tl.tensor,
    depth: tl.tensor,
    channel: tl.tensor,
    live: tl.tensor,
    channels: tl.tensor,
    eps: tl.tensor,
    GATHERED: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
    DOUBLE: tl.constexpr,
    REFINED: tl.constexpr = False,
) -> "tl.tuple":
    """Merges, in a fixed order, a row of pivots and then (depth, 3, channels) moments about them.

    If GATHERED, `partials` holds each rank's message instead, as `ranks.py` defines it.
    """
    count = zeros(BLOCK_DEPTH, channel.shape[1], DOUBLE)
    mean, m2 = count, count
    pivot = 0 if GATHERED else load(partials, channel, live, DOUBLE)
    for first in range(0, depth, BLOCK_DEPTH):
        slot = first + tl.arange(0, BLOCK_DEPTH)[:, None]
        mask = (slot < depth) & live
        if GATHERED:
            message = partials + slot * (2 * channels + 1)
            added = load(message + 2 * channels, tl.zeros_like(channel), mask, DOUBLE)
            delta = load(message, channel, mask, DOUBLE) - mean
            invstd = load(message + channels, channel, mask, DOUBLE)
            squares = tl.where(added > 0, added * at_least(1 / (invstd * invstd) - scalar(eps, DOUBLE), 0), 0)
        else:
            offsets = (slot * 3 + 1) * channels + channel
            added = load(partials, offsets, mask, DOUBLE)
            delta = load(partials + channels, offsets, mask, DOUBLE) - mean
            squares = load(partials + 2 * channels, offsets, mask, DOUBLE)
        share = added / at_least(count + added, 1)
        m2 += squares + count * share * delta * delta
        mean += delta * share
        count += added
    count, mean, m2 = merge_lanes(count, mean, m2, False, REFINED)
    return count, pivot + mean, m2


@triton.jit
def sum_partials(
    partials: tl.tensor,
    depth: tl.tensor,
    channel: tl.tensor,
    live: tl.tensor,
    channels: tl.tensor,
    BLOCK_DEPTH: tl.constexpr,
    DOUBLE: tl.constexpr,
) -> "tl.tuple":
    """Adds up pairs of sums stored as (depth, 2, channels), in a fixed order."""
    if BLOCK_DEPTH == 1:
        left, right = load(partials, channel, live, DOUBLE), load(partials + channels, channel, live, DOUBLE)
    else:
        left = zeros(BLOCK_DEPTH, channel.shape[1], DOUBLE)
        right = left
        for first in range(0, depth, BLOCK_DEPTH):
            slot = first + tl.arange(0, BLOCK_DEPTH)[:, None]
            offsets, mask = slot * 2 * channels + channel, (slot < depth) & live
            left += load(partials, offsets, mask, DOUBLE)
            right += load(partials + channels, offsets, mask, DOUBLE)
        left, right = total(left, False), total(right, False)
    return left, right


@triton.jit
def inverse_deviation(count: tl.tensor, m2: tl.tensor, eps: tl.tensor, DOUBLE: tl.constexpr) -> tl.tensor:
    return inverse_sqrt(m2 / at_least(count, 1) + scalar(eps, DOUBLE))


@triton.jit
def scaled(
    invstd: tl.tensor, weight: tl.tensor, channel: tl.tensor, live: tl.tensor, DOUBLE: tl.constexpr
) -> tl.tensor:
    """The normalized value is `(x - mean) * scaled(...) + load_bias(...)`."""
    if weight is not None:
        invstd *= load(weight, channel, live, DOUBLE)
    return invstd


@triton.jit
def load_bias(bias: tl.tensor, channel: tl.tensor, live: tl.tensor, DOUBLE: tl.constexpr) -> tl.tensor:
    if bias is None:
        return widen(tl.zeros_like(channel), DOUBLE)
    else:
        return load(bias, channel, live, DOUBLE)


@triton.jit
def folded(
    conv_bias: tl.tensor, gamma: tl.tensor, beta: tl.tensor, mean: tl.tensor, variance: tl.tensor, eps: tl.tensor,
    channel: tl.tensor, live: tl.tensor,
) -> "tl.tuple":  # fmt: skip
    """A convolution's bias and an eval-mode norm, as a scale and a shift in float32. Any of them may be None."""
    scale, shift = tl.full(channel.shape, 1, tl.float32), load_bias(conv_bias, channel, live, False)
    if variance is not None:
        scale = tl.rsqrt(load(variance, channel, live, False) + eps)
        shift -= load(mean, channel, live, False)
    scale = scaled(scale, gamma, channel, live, False)
    return scale, shift * scale + load_bias(beta, channel, live, False)


@triton.jit
def move_average(
    average: tl.tensor,
    value: tl.tensor,
    momentum: tl.tensor,
    channel: tl.tensor,
    mask: tl.tensor,
    DOUBLE: tl.constexpr,
    loaded: tl.tensor = None,
) -> None:
    """`loaded` is the average so far, if the caller has it."""
    if average is not None:
        old = load(average, channel, mask, DOUBLE) if loaded is None else loaded
        store(average, channel, (1 - momentum) * old + momentum * value, mask)


@triton.jit(do_not_specialize=["channels"])
def finalize_kernel(
    sums: tl.tensor,
    squares: tl.tensor,
    count: tl.tensor,
    running_mean: tl.tensor,
    running_var: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    mean_out: tl.tensor,
    invstd_out: tl.tensor,
    scale_out: tl.tensor,
    shift_out: tl.tensor,
    momentum: tl.tensor,
    eps: tl.tensor,
    host_count: tl.tensor,
    channels: tl.tensor,
    UNBIASED: tl.constexpr,
    BLOCK: tl.constexpr,
    DOUBLE: tl.constexpr,
) -> None:
    """Statistics from raw sums, or from the running statistics where `sums` is None."""
    for first in range(tl.program_id(0) * BLOCK, channels, tl.num_programs(0) * BLOCK):
        channel = first + tl.arange(0, BLOCK)
        live = channel < channels
        if sums is None:
            mean, variance = load(running_mean, channel, live, DOUBLE), load(running_var, channel, live, DOUBLE)
        else:
            if count is None:
                n = scalar(host_count, DOUBLE)
            else:
                n = widen(tl.load(count), DOUBLE)
            n = tl.full((BLOCK,), n, n.dtype)
            mean = load(sums, channel, live, DOUBLE) / n
            variance = at_least(load(squares, channel, live, DOUBLE) / n - mean * mean, 0)
            # The host cannot refuse a count that is on the device, so too small a one moves nothing.
            enough = live & (n > (1 if UNBIASED else 0))
            target = variance * (n / (n - 1)) if UNBIASED else variance
            move_average(running_mean, mean, scalar(momentum, DOUBLE), channel, enough, DOUBLE)
            move_average(running_var, target, scalar(momentum, DOUBLE), channel, enough, DOUBLE)
        invstd = inverse_sqrt(variance + scalar(eps, DOUBLE))
        scale = scaled(invstd, weight, channel, live, DOUBLE)
        store(mean_out, channel, mean, live)
        store(invstd_out, channel, invstd, live)
        store(scale_out, channel, scale, live)
        store(shift_out, channel, load_bias(bias, channel, live, DOUBLE) - mean * scale, live)
