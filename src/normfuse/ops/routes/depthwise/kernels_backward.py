"""A depthwise convolution's gradients. `kernels.py` explains the walk and its terms."""

# Triton grows a tuple by assigning a longer one.
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

from normfuse.ops.routes.batch_norm.kernels_statistics import scaled, total
from normfuse.ops.routes.depthwise.kernels import (
    FAR,
    SIZES,
    load_filters,
    load_rows,
    locate,
    place,
    repeated,
    slide,
    store_rows,
    strips_of,
    widened,
)
from normfuse.ops.shared.kernels import await_predecessor, load, scalar, store, zeros
from normfuse.ops.shared.kernels_activations import gradient


@triton.jit
def _load_gradients(
    part: tl.tuple, outputs: tl.tensor, row: tl.tensor, channels: tl.tensor, SPAN: tl.constexpr
) -> tl.tuple:
    """A row of the gradient, and then the same pixels of `outputs`, if there are any."""
    values = load_rows(part, row, channels, 1, SPAN)
    if outputs is not None:
        _, column, width, top, bottom = part
        values += load_rows((outputs, column, width, top, bottom), row, channels, 1, SPAN)
    return values


@triton.jit
def _before_norm(
    loaded: tl.tuple, part: tl.tuple, row: tl.tensor, norm: tl.tuple, ACTIVATION: tl.constexpr, VECTOR: tl.constexpr
) -> tl.tuple:
    """The gradient of the convolution's output. After a `norm`, it lacks the factor `scale`."""
    values = widened(loaded, VECTOR)
    if norm is not None:
        SPAN: tl.constexpr = len(loaded) // 2
        mean, scale, beta, leak, mean_dz, projection = norm
        _, masks = locate(part, row, 0, SPAN)
        found = ()
        for c in tl.static_range(SPAN):
            centred = values[SPAN + c] - mean
            # The same bits as in forward, so that both see a kink alike.
            dz = gradient(values[c], tl.fma(centred, scale, beta), leak, ACTIVATION)
            found += (tl.where(masks[c], dz - mean_dz - centred * projection, 0.0),)
        values = found
    return values


@triton.jit(do_not_specialize=SIZES)
def depthwise_backward_kernel(
    dy: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    dx: tl.tensor,
    partials: tl.tensor,
    y: tl.tensor,
    table: tl.tensor,
    gamma: tl.tensor,
    dgamma: tl.tensor,
    dbeta: tl.tensor,
    slope: tl.tensor,
    fraction: tl.tensor,
    images: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    out_height: tl.tensor,
    out_width: tl.tensor,
    vectors: tl.tensor,
    share: tl.tensor,
    FILTER_Y: tl.constexpr,
    FILTER_X: tl.constexpr,
    STRIDE_Y: tl.constexpr,
    STRIDE_X: tl.constexpr,
    PAD_Y: tl.constexpr,
    PAD_X: tl.constexpr,
    VECTOR: tl.constexpr,
    COLUMNS: tl.constexpr,
    STRIPS: tl.constexpr,
    BLOCK: tl.constexpr,
    STAGES: tl.constexpr,
    BIAS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """Stores `dx`, and in `partials` a row of sums for each tap's gradient, and then one for the BIAS's.

    A strip has COLUMNS columns of `dy`, and the PIXELS columns of `x` at the stride times those. A step takes a row of
    `dy`, from BEFORE columns earlier. It reaches FILTER_Y rows, in a window of `x` and one of `dx` that slide down.

    With `y`, `dy` is the gradient after a batch norm of `y` and its ACTIVATION, and is taken through those as it is
    loaded. `fraction` is one over the number of values in a channel.
    """
    DTYPE: tl.constexpr = dy.dtype.element_ty
    TAPS: tl.constexpr = FILTER_Y * FILTER_X
    PIXELS: tl.constexpr = COLUMNS * STRIDE_X
    ABOVE: tl.constexpr = max(FILTER_Y - 1 - PAD_Y, 0) // STRIDE_Y
    BEFORE: tl.constexpr = max(FILTER_X - 1 - PAD_X, 0) // STRIDE_X
    BELOW: tl.constexpr = (STRIDE_Y - 1 + PAD_Y) // STRIDE_Y
    SPAN: tl.constexpr = BEFORE + (PIXELS - 1 + PAD_X) // STRIDE_X + 1
    # Pixel c meets the filter's column j at (SHIFT + c - j) / STRIDE_X in the row of `dy`, where that is whole.
    SHIFT: tl.constexpr = BEFORE * STRIDE_X + PAD_X
    channels = vectors * VECTOR
    steps, zero = tl.maximum(tl.cdiv(height, STRIDE_Y), out_height), zeros(STRIPS, BLOCK, False)
    across = tl.cdiv(tl.maximum(tl.cdiv(width, STRIDE_X), out_width), COLUMNS)
    split, channel = place(channels, BLOCK)
    await_predecessor(DEPENDENT)
    taps = load_filters(weight, channel, channels, FILTER_Y * FILTER_X, DTYPE)
    norm = None
    if y is not None:
        live = channel < channels
        invstd, part = load(table + channels, channel, live, False), scalar(fraction, False)
        scale = scaled(invstd, gamma, channel, live, False)
        norm = (
            load(table, channel, live, False), scale, load(table + 3 * channels, channel, live, False),
            scalar(slope, False),
            load(dbeta, channel, live, False) * part, load(dgamma, channel, live, False) * part * invstd,
        )  # fmt: skip
        unscaled, taps = taps, ()
        for tap in tl.static_range(TAPS):
            taps += (unscaled[tap] * scale,)
    dtaps, dbias = repeated(zero, TAPS), zero
    begin = split * share
    end = tl.minimum(begin + share, tl.cdiv(images * across, STRIPS) * steps)
    for group in range(begin // steps, tl.cdiv(end, steps)):
        top, bottom = tl.maximum(begin - group * steps, 0), tl.minimum(end - group * steps, steps)
        image, column = strips_of(group, across, STRIPS, COLUMNS)
        absent = tl.where((image < images) & (channel < channels), 0, FAR)
        start = (image * out_height * out_width + column - BEFORE) * channels + channel
        first = tl.maximum(top - ABOVE, 0)
        last = tl.maximum(tl.minimum(bottom + BELOW, out_height), first)
        gradients = (dy + start, column - BEFORE + absent, out_width, 0, tl.minimum(last, out_height))
        outputs = None if y is None else y + start
        # Other rows of `x` count as zeros, and so add to the filter's gradient only in the program that has them.
        limit = tl.minimum(height, bottom * STRIDE_Y)
        bounds = (column * STRIDE_X + absent, width, top * STRIDE_Y, limit)
        offsets = (image * height * width + column * STRIDE_X) * channels + channel
        inputs = (x + offsets,) + bounds
        if dx is not None:
            target = (dx + offsets,) + bounds
        window, sums = repeated(zero, FILTER_Y * PIXELS), repeated(zero, FILTER_Y * PIXELS)
        if STAGES == 1:
            loaded = _load_gradients(gradients, outputs, first, channels, SPAN)
            row = _before_norm(loaded, gradients, first, norm, ACTIVATION, VECTOR)
        for early in range(FILTER_Y if STAGES == 1 else FILTER_Y - STRIDE_Y):
            pixels = load_rows(inputs, first * STRIDE_Y - PAD_Y + early, channels, 1, PIXELS)
            window = slide(window, widened(pixels, VECTOR))
        for step in tl.range(first, last, num_stages=STAGES):
            ahead = step + (1 if STAGES == 1 else 0)
            new_row = _load_gradients(gradients, outputs, ahead, channels, SPAN)
            new_pixels = load_rows(inputs, (ahead - 1) * STRIDE_Y + FILTER_Y - PAD_Y, channels, STRIDE_Y, PIXELS)
            if STAGES > 1:
                row = _before_norm(new_row, gradients, ahead, norm, ACTIVATION, VECTOR)
                window = slide(window, widened(new_pixels, VECTOR), True)
            if dx is not None:
                sums, grown = slide(sums, repeated(zero, STRIDE_Y * PIXELS)), ()
                for i in tl.static_range(FILTER_Y):
                    for c in tl.static_range(PIXELS):
                        value = sums[i * PIXELS + c]
                        for j in tl.static_range((c + PAD_X) % STRIDE_X, FILTER_X, STRIDE_X):
                            value = tl.fma(row[(SHIFT + c - j) // STRIDE_X], taps[i * FILTER_X + j], value)
                        grown += (value,)
                sums = grown
                store_rows(target, step * STRIDE_Y - PAD_Y, channels, sums, None, STRIDE_Y, PIXELS, VECTOR)
            if partials is not None:
                grown = ()
                for i in tl.static_range(FILTER_Y):
                    for j in tl.static_range(FILTER_X):
                        value = dtaps[i * FILTER_X + j]
                        for c in tl.static_range((j + PAD_X) % STRIDE_X, PIXELS, STRIDE_X):
                            value = tl.fma(row[(SHIFT + c - j) // STRIDE_X], window[i * PIXELS + c], value)
                        grown += (value,)
                dtaps = grown
            if BIAS:
                value = row[BEFORE]
                for c in tl.static_range(1, COLUMNS):
                    value += row[BEFORE + c]
                dbias += tl.where((step >= top) & (step < bottom), value, 0.0)
            if STAGES == 1:
                row = _before_norm(new_row, gradients, ahead, norm, ACTIVATION, VECTOR)
                window = slide(window, widened(new_pixels, VECTOR))
        if dx is not None:
            for rest in range(last * STRIDE_Y - PAD_Y, limit, STRIDE_Y):
                sums = slide(sums, repeated(zero, STRIDE_Y * PIXELS))
                store_rows(target, rest, channels, sums, None, STRIDE_Y, PIXELS, VECTOR)
    if partials is not None:
        slot, live = partials + split * (TAPS + BIAS) * channels, channel < channels
        for filter_row in range(FILTER_Y):
            for j in tl.static_range(FILTER_X):
                dtap = total(dtaps[j], False) if y is None else total(dtaps[j], False) * scale
                store(slot + (filter_row * FILTER_X + j) * channels, channel, dtap, live)
            dtaps = slide(dtaps, repeated(zero, FILTER_X))
        if BIAS:
            store(slot + TAPS * channels, channel, total(dbias, False), live)


@triton.jit(do_not_specialize=["splits", "channels", "taps", "columns"])
def depthwise_sum_kernel(
    partials: tl.tensor,
    dweight: tl.tensor,
    dbias: tl.tensor,
    splits: tl.tensor,
    channels: tl.tensor,
    taps: tl.tensor,
    columns: tl.tensor,
    BLOCK_SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """Adds up backward's (splits, columns) partial sums, in a fixed order."""
    column = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :]
    sums = zeros(BLOCK_SPLITS, BLOCK, False)
    await_predecessor(DEPENDENT)
    for first in range(0, splits, BLOCK_SPLITS):
        split = first + tl.arange(0, BLOCK_SPLITS)[:, None]
        sums += load(partials, split * columns + column, (split < splits) & (column < columns), False)
    tap, channel, value = column // channels, column % channels, total(sums, False)
    if dweight is not None:
        store(dweight, channel * taps + tap, value, tap < taps)
    if dbias is not None:
        store(dbias, channel, value, tap == taps)
