"""The small kernels between the passes: they merge partial results over a group, and add gradients over the samples.

In backward, `merged` has a row of (samples, channels) numbers for each of: the gradients of the offset, weight, bias
and slope, and the `shift` and `pull` of `dx = dz * scale - shift - centred * pull`.
"""

import triton
import triton.language as tl

from normfuse.ops.routes.batch_norm.kernels_statistics import load_bias, scaled, total
from normfuse.ops.shared.kernels import await_predecessor, inverse_sqrt, load, program, scalar, store, widen, zeros
from normfuse.runtime.compat.triton import require_tuples

require_tuples("group norm")

_SIZES = ["channels", "positions", "splits", "plane", "group_width"]


@triton.jit
def own_index(at: tl.tensor, channel: tl.tensor, PER_SAMPLE: tl.constexpr) -> tl.tensor:
    if PER_SAMPLE:
        return at
    else:
        return channel


@triton.jit
def store_table(first: tl.tensor, plane: tl.tensor, rows: tl.tuple, live: tl.tensor) -> None:
    for row in tl.static_range(len(rows)):
        store(first, row * plane, rows[row], live)


@triton.jit
def store_gradients(
    first: tl.tensor,
    plane: tl.tensor,
    sums: tl.tuple,
    weighted: tl.tuple,
    numbers: tl.tuple,
    positions: tl.tensor,
    group_width: tl.tensor,
    live: tl.tensor,
) -> tl.tuple:
    """`sums` are a channel's, and `weighted` its group's first two, each times its weight. Returns shift and pull."""
    sum_dz, sum_product, dslope = sums
    scale, invstd, lead = numbers
    group_dz, group_product = weighted
    number = positions.to(invstd.dtype)
    share = invstd / (number * group_width)
    shift, pull = group_dz * share, group_product * share * invstd * invstd
    # A group of one channel takes its offset away again.
    doffset = tl.where(group_width == 1, 0, scale * sum_dz - number * (shift + pull * lead))
    store_table(first, plane, (doffset, sum_product * invstd, sum_dz, dslope, shift, pull), live)
    return shift, pull


@triton.jit
def _columns(head: tl.tensor, first: tl.tensor, group_width: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    column = first + tl.arange(0, BLOCK)[None, :]
    return head + column, column < group_width


@triton.jit
def _load_partials(
    rows: tl.tensor, step: tl.tensor, splits: tl.tensor, live: tl.tensor, BLOCK: tl.constexpr, DOUBLE: tl.constexpr
) -> tl.tensor:
    """All splits, which lie `step` apart."""
    split = tl.arange(0, BLOCK)[:, None]
    return load(rows, split * step, (split < splits) & live, DOUBLE)


@triton.jit(do_not_specialize=[*_SIZES, "run"])
def merge_moments_kernel(
    partials: tl.tensor,
    offset: tl.tensor,
    table: tl.tensor,
    eps: tl.tensor,
    channels: tl.tensor,
    positions: tl.tensor,
    splits: tl.tensor,
    run: tl.tensor,
    plane: tl.tensor,
    group_width: tl.tensor,
    PER_SAMPLE: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
    INT64: tl.constexpr,
    DOUBLE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """A program takes one group of one sample. Each split but the last has `run` positions."""
    start = program(INT64) * group_width
    sample, head = start // channels, start % channels
    rows, step = partials + sample * splits * 2 * channels, 2 * channels
    share = widen(
        tl.minimum(tl.maximum(positions - tl.arange(0, BLOCK_SPLITS)[:, None].to(start.dtype) * run, 0), run), DOUBLE
    )
    share /= widen(positions, DOUBLE)
    await_predecessor(DEPENDENT)
    # Deviations from one of the means are small, so their sum keeps the digits that the variance needs.
    pivot = load(rows, head + tl.zeros((1, 1), tl.int32), None, DOUBLE)
    base = load_bias(offset, own_index(start, head, PER_SAMPLE.offset) + tl.zeros((1, 1), tl.int32), None, DOUBLE)
    sums = zeros(BLOCK_SPLITS, BLOCK, DOUBLE)
    for first in range(0, group_width, BLOCK):
        channel, live = _columns(head, first, group_width, BLOCK)
        added = (
            load_bias(offset, own_index(sample * channels + channel, channel, PER_SAMPLE.offset), live, DOUBLE) - base
        )
        mean = _load_partials(rows + channel, step, splits, live, BLOCK_SPLITS, DOUBLE)
        sums += tl.where(live, share * (mean - pivot + added), 0)
    above, sums = tl.sum(sums) / group_width, zeros(BLOCK_SPLITS, BLOCK, DOUBLE)
    for first in range(0, group_width, BLOCK):
        channel, live = _columns(head, first, group_width, BLOCK)
        at = sample * channels + channel
        added = load_bias(offset, own_index(at, channel, PER_SAMPLE.offset), live, DOUBLE) - base
        centre = pivot + (above - added)
        deviation = _load_partials(rows + channel, step, splits, live, BLOCK_SPLITS, DOUBLE) - centre
        m2 = _load_partials(rows + channels + channel, step, splits, live, BLOCK_SPLITS, DOUBLE)
        sums += tl.where(live & (share > 0), m2 / widen(positions, DOUBLE) + share * deviation * deviation, 0)
        store(table, at, centre, live)
        store(table + 2 * plane, at, total(share * deviation, False), live)
    variance = zeros(1, BLOCK, DOUBLE) + tl.sum(sums) / group_width
    for first in range(0, group_width, BLOCK):
        at, live = _columns(start, first, group_width, BLOCK)
        store(table + plane, at, inverse_sqrt(variance + scalar(eps, DOUBLE)), live)
        store(table + 3 * plane, at, variance, live)


@triton.jit(do_not_specialize=_SIZES)
def merge_sums_kernel(
    partials: tl.tensor,
    weight: tl.tensor,
    table: tl.tensor,
    merged: tl.tensor,
    channels: tl.tensor,
    positions: tl.tensor,
    splits: tl.tensor,
    plane: tl.tensor,
    group_width: tl.tensor,
    PER_SAMPLE: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
    INT64: tl.constexpr,
    DOUBLE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """A program takes one group of one sample."""
    start = program(INT64) * group_width
    sample, head = start // channels, start % channels
    rows, step = partials + sample * splits * 3 * channels, 3 * channels
    await_predecessor(DEPENDENT)
    left, right = zeros(BLOCK_SPLITS, BLOCK, DOUBLE), zeros(BLOCK_SPLITS, BLOCK, DOUBLE)
    for first in range(0, group_width, BLOCK):
        channel, live = _columns(head, first, group_width, BLOCK)
        gamma = scaled(
            1.0, weight, own_index(sample * channels + channel, channel, PER_SAMPLE.parameters), live, DOUBLE
        )
        left += gamma * _load_partials(rows + channel, step, splits, live, BLOCK_SPLITS, DOUBLE)
        right += gamma * _load_partials(rows + channels + channel, step, splits, live, BLOCK_SPLITS, DOUBLE)
    weighted = (tl.sum(left), tl.sum(right))
    for first in range(0, group_width, BLOCK):
        channel, live = _columns(head, first, group_width, BLOCK)
        at = sample * channels + channel
        sums = (
            total(_load_partials(rows + channel, step, splits, live, BLOCK_SPLITS, DOUBLE), False),
            total(_load_partials(rows + channels + channel, step, splits, live, BLOCK_SPLITS, DOUBLE), False),
            total(_load_partials(rows + 2 * channels + channel, step, splits, live, BLOCK_SPLITS, DOUBLE), False),
        )
        invstd, lead = load(table + plane, at, live, DOUBLE), load(table + 2 * plane, at, live, DOUBLE)
        scale = scaled(invstd, weight, own_index(at, channel, PER_SAMPLE.parameters), live, DOUBLE)
        store_gradients(merged + at, plane, sums, weighted, (scale, invstd, lead), positions, group_width, live)


@triton.jit
def _finish(
    rows: tl.tensor,
    out: tl.tensor,
    samples: tl.tensor,
    channels: tl.tensor,
    PER_SAMPLE: tl.constexpr,
    BLOCK_SAMPLES: tl.constexpr,
    BLOCK: tl.constexpr,
    DOUBLE: tl.constexpr,
) -> None:
    if out is not None:
        channel, live = _columns(0, tl.program_id(0) * BLOCK, channels, BLOCK)
        sums = zeros(BLOCK_SAMPLES, BLOCK, DOUBLE)
        for first in range(0, samples, BLOCK_SAMPLES):
            sample = first + tl.arange(0, BLOCK_SAMPLES)[:, None].to(tl.int64)
            values = load(rows, sample * channels + channel, (sample < samples) & live, DOUBLE)
            if PER_SAMPLE:
                store(out, sample * channels + channel, values, (sample < samples) & live)
            sums += values
        if not PER_SAMPLE:
            store(out, channel, total(sums, False), live)


@triton.jit(do_not_specialize=["samples", "channels"])
def parameters_kernel(
    merged: tl.tensor,
    doffset: tl.tensor,
    dweight: tl.tensor,
    dbias: tl.tensor,
    dslopes: tl.tensor,
    samples: tl.tensor,
    channels: tl.tensor,
    PER_SAMPLE: tl.constexpr,
    BLOCK_SAMPLES: tl.constexpr,
    BLOCK: tl.constexpr,
    DOUBLE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    plane = samples.to(tl.int64) * channels
    await_predecessor(DEPENDENT)
    _finish(merged, doffset, samples, channels, PER_SAMPLE.offset, BLOCK_SAMPLES, BLOCK, DOUBLE)
    _finish(merged + plane, dweight, samples, channels, PER_SAMPLE.parameters, BLOCK_SAMPLES, BLOCK, DOUBLE)
    _finish(merged + 2 * plane, dbias, samples, channels, PER_SAMPLE.parameters, BLOCK_SAMPLES, BLOCK, DOUBLE)
    _finish(merged + 3 * plane, dslopes, samples, channels, False, BLOCK_SAMPLES, BLOCK, DOUBLE)
