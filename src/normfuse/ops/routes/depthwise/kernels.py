"""Depthwise convolution of channels-last images.

A **strip** is COLUMNS neighbouring columns of one image. A thread owns VECTOR channels of a strip, and walks down it
with the filter in registers. A program has BLOCK channels of a **group** of STRIPS strips. The rows of all groups are
numbered one after another, and each program takes `share` of them.

A **part** of a tensor is a tuple: each strip's pointer and first column, the width, and the range of rows to use.

Values are (STRIPS, BLOCK) tiles, in flat tuples by row and then by column. Where STAGES is 1, a step loads the next
step's rows into registers itself. That takes no barriers, and works for loads too narrow for Triton to pipeline.

Triton's compile time grows with the number of loads and stores, times the square of the number of operations. So
products are `tl.fma`, and loops that slide a tuple along take the place of unrolled code where time allows.
"""

# Triton grows a tuple by assigning a longer one.
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

from normfuse.ops.routes.batch_norm.kernels_statistics import folded, merge_lanes, store_moments
from normfuse.ops.shared.kernels import INTERPRETED, await_predecessor, narrow, zeros
from normfuse.ops.shared.kernels_activations import activate

SIZES = ["images", "height", "width", "out_height", "out_width", "vectors", "share"]
FAR = tl.constexpr(1 << 30)
"""Added to the columns of a thread that has no image or no channels, it puts them outside."""
_UNPACK = tl.constexpr("shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;")


@triton.jit
def place(channels: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    """Which share of the rows this program takes, and its channels."""
    blocks = tl.cdiv(channels, BLOCK)
    return tl.program_id(0) // blocks, tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)[None, :]


@triton.jit
def strips_of(group: tl.tensor, across: tl.tensor, STRIPS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    """The image and first column of each strip, where an image has `across` strips."""
    strip = group * STRIPS + tl.arange(0, STRIPS)[:, None]
    return strip // across, strip % across * COLUMNS


@triton.jit
def repeated(value: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    values = ()
    for _ in tl.static_range(COUNT):
        values += (value,)
    return values


@triton.jit
def slide(values: tl.tuple, new: tl.tuple, PIPELINED: tl.constexpr = False) -> tl.tuple:
    """Drops as many values at the front as it adds at the back."""
    kept = ()
    for index in tl.static_range(len(new), len(values)):
        # Triton pipelines no loop that hands a value on unchanged. An addition costs what a move does.
        kept += (values[index] + 0.0 if PIPELINED else values[index],)
    return kept + new


@triton.jit
def widened(values: tl.tuple, VECTOR: tl.constexpr) -> tl.tuple:
    """Triton's own conversion of bfloat16 takes two or three instructions a value here, and these take one."""
    wide = ()
    for index in tl.static_range(len(values)):
        if INTERPRETED or not values[index].dtype.is_bf16():
            wide += (values[index].to(tl.float32),)
        elif VECTOR == 1:
            wide += (tl.inline_asm_elementwise("cvt.f32.bf16 $0, $1;", "=r,h", [values[index]], tl.float32, True, 1),)
        else:
            wide += (tl.inline_asm_elementwise(_UNPACK, "=&r,=r,r", [values[index]], tl.float32, True, 2),)
    return wide


@triton.jit
def rounded(value: tl.tensor, DTYPE: tl.constexpr, VECTOR: tl.constexpr) -> tl.tensor:
    """Triton would round values that are used again one by one, on a unit with an eighth of the throughput."""
    if INTERPRETED or VECTOR == 1 or DTYPE.is_fp32():
        return narrow(value, DTYPE)
    elif DTYPE.is_bf16():
        return tl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,r,r", [value], tl.bfloat16, True, 2)
    else:
        return tl.inline_asm_elementwise("cvt.rn.f16x2.f32 $0, $2, $1;", "=r,r,r", [value], tl.float16, True, 2)


@triton.jit
def load_filters(
    weight: tl.tensor, channel: tl.tensor, channels: tl.tensor, TAPS: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tuple:
    """Each channel's TAPS values, rounded to DTYPE as autocast would."""
    first, taps = weight + tl.minimum(channel, channels - 1) * TAPS, ()
    for tap in tl.static_range(TAPS):
        taps += (narrow(tl.load(first + tap), DTYPE).to(tl.float32),)
    return taps


@triton.jit
def locate(part: tl.tuple, row: tl.tensor, channels: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """A pointer to a row of a part, and whether each of its first COUNT pixels exists: one comparison each."""
    start, column, width, top, bottom = part
    reach, masks = tl.where((row >= top) & (row < bottom), width, 0).to(tl.uint32), ()
    for c in tl.static_range(COUNT):
        masks += ((column + c).to(tl.uint32) < reach,)
    return start + row * width * channels, masks


@triton.jit
def load_rows(
    part: tl.tuple, first: tl.tensor, channels: tl.tensor, ROWS: tl.constexpr, COUNT: tl.constexpr
) -> tl.tuple:
    """COUNT pixels of ROWS rows from `first` on. Those outside the part are zero."""
    values = ()
    for r in tl.static_range(ROWS):
        pointer, masks = locate(part, first + r, channels, COUNT)
        for c in tl.static_range(COUNT):
            values += (tl.load(pointer + c * channels, masks[c], other=0),)
    return values


@triton.jit
def store_rows(
    part: tl.tuple,
    first: tl.tensor,
    channels: tl.tensor,
    sums: tl.tuple,
    bias: tl.tensor,
    ROWS: tl.constexpr,
    COUNT: tl.constexpr,
    VECTOR: tl.constexpr,
    slope: tl.tensor = None,
    ACTIVATION: tl.constexpr = None,
) -> tl.tuple:
    """Stores the first ROWS rows of `sums`, and returns them as they were rounded."""
    values = ()
    for r in tl.static_range(ROWS):
        pointer, masks = locate(part, first + r, channels, COUNT)
        for c in tl.static_range(COUNT):
            value = sums[r * COUNT + c] if bias is None else sums[r * COUNT + c] + bias
            values += (rounded(activate(value, slope, ACTIVATION), pointer.dtype.element_ty, VECTOR),)
            tl.store(pointer + c * channels, values[r * COUNT + c], masks[c])
    return values


@triton.jit
def add_row(moments: tl.tuple, part: tl.tuple, row: tl.tensor, values: tl.tuple) -> tl.tuple:
    """Deviations from a thread's mean so far, which starts at a value of the data, do not cancel."""
    count, mean, m2 = moments
    _, masks = locate(part, row, 0, len(values))
    _, column, width, _, _ = part
    mean = tl.where((count == 0) & masks[0], values[0], mean)
    deviations = tl.where(masks[0], values[0] - mean, 0.0)
    squares = deviations * deviations
    for c in tl.static_range(1, len(values)):
        deviation = tl.where(masks[c], values[c] - mean, 0.0)
        deviations += deviation
        squares = tl.fma(deviation, deviation, squares)
    count += tl.where(masks[0], tl.minimum(width - column, len(values)).to(tl.float32), 0.0)
    root = tl.rsqrt(tl.maximum(count, 1.0))  # One instruction, where a division takes six.
    move = deviations * (root * root)
    return count, mean + move, m2 + (squares - deviations * move)


@triton.jit(do_not_specialize=SIZES)
def depthwise_forward_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    gamma: tl.tensor,
    beta: tl.tensor,
    mean: tl.tensor,
    variance: tl.tensor,
    y: tl.tensor,
    partials: tl.tensor,
    eps: tl.tensor,
    slope: tl.tensor,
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
    ACTIVATION: tl.constexpr,
    STAGES: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """Stores `y`, and with `partials` its moments, as batch norm's first launch would. Or else it applies a norm.

    A step adds STRIDE_Y rows of `x` to the OPEN rows of `y` that they reach, and so completes the first of those.
    """
    DTYPE: tl.constexpr = x.dtype.element_ty
    OPEN: tl.constexpr = (FILTER_Y + STRIDE_Y - 1) // STRIDE_Y
    SPAN: tl.constexpr = (COLUMNS - 1) * STRIDE_X + FILTER_X
    MOMENTS: tl.constexpr = partials is not None
    channels = vectors * VECTOR
    across, zero = tl.cdiv(out_width, COLUMNS), zeros(STRIPS, BLOCK, False)
    split, channel = place(channels, BLOCK)
    await_predecessor(DEPENDENT)
    taps = load_filters(weight, channel, channels, FILTER_Y * FILTER_X, DTYPE)
    if eps is not None:
        scale, shift = folded(bias, gamma, beta, mean, variance, eps, channel, channel < channels)
        unscaled, taps = taps, ()
        for tap in tl.static_range(FILTER_Y * FILTER_X):
            taps += (unscaled[tap] * scale,)
    else:
        shift = None if bias is None else load_filters(bias, channel, channels, 1, DTYPE)[0]
    moments = (zero, zero, zero)
    begin = split * share
    end = tl.minimum(begin + share, tl.cdiv(images * across, STRIPS) * out_height)
    for group in range(begin // out_height, tl.cdiv(end, out_height)):
        top, bottom = tl.maximum(begin - group * out_height, 0), tl.minimum(end - group * out_height, out_height)
        image, column = strips_of(group, across, STRIPS, COLUMNS)
        left, absent = column * STRIDE_X - PAD_X, tl.where((image < images) & (channel < channels), 0, FAR)
        limit = tl.minimum(height, (bottom - 1) * STRIDE_Y + FILTER_Y - PAD_Y)
        start = x + ((image * height * width + left) * channels + channel)
        source = (start, left + absent, width, 0, limit)
        start = y + ((image * out_height * out_width + column) * channels + channel)
        target = (start, column + absent, out_width, top, bottom)
        # Steps that would read only padding are left out at the top, and do no arithmetic at the bottom.
        first = tl.minimum(tl.maximum(top, PAD_Y // STRIDE_Y), top + OPEN - 1)
        last = tl.maximum(tl.minimum(bottom + OPEN - 1, tl.cdiv(height + PAD_Y, STRIDE_Y)), first)
        sums = repeated(zero, OPEN * COLUMNS)
        if STAGES == 1:
            rows = widened(load_rows(source, first * STRIDE_Y - PAD_Y, channels, STRIDE_Y, SPAN), VECTOR)
        for step in tl.range(first, last, num_stages=STAGES):
            loaded = load_rows(source, (step + (1 if STAGES == 1 else 0)) * STRIDE_Y - PAD_Y, channels, STRIDE_Y, SPAN)
            if STAGES > 1:
                rows = widened(loaded, VECTOR)
            grown = ()
            for age in tl.static_range(OPEN - 1, -1, -1):
                for c in tl.static_range(COLUMNS):
                    value = zero if age == 0 else sums[(OPEN - age) * COLUMNS + c]
                    for i in tl.static_range(age * STRIDE_Y, min((age + 1) * STRIDE_Y, FILTER_Y)):
                        for j in tl.static_range(FILTER_X):
                            value = tl.fma(rows[i % STRIDE_Y * SPAN + c * STRIDE_X + j], taps[i * FILTER_X + j], value)
                    grown += (value,)
            sums = grown
            stored = store_rows(target, step - (OPEN - 1), channels, sums, shift, 1, COLUMNS, VECTOR, slope, ACTIVATION)
            if MOMENTS:
                moments = add_row(moments, target, step - (OPEN - 1), widened(stored, VECTOR))
            if STAGES == 1:
                rows = widened(loaded, VECTOR)
        for row in range(last - (OPEN - 1), bottom):
            sums = slide(sums, repeated(zero, COLUMNS))
            stored = store_rows(target, row, channels, sums, shift, 1, COLUMNS, VECTOR, slope, ACTIVATION)
            if MOMENTS:
                moments = add_row(moments, target, row, widened(stored, VECTOR))
    if MOMENTS:
        count, centre, m2 = moments
        store_moments(partials, split, channel, channels, merge_lanes(count, centre, m2, False, DTYPE.is_fp32()))
