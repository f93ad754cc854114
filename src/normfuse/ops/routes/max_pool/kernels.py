"""Normalize, activate and max-pool channels-last images, and the input's gradient.

A tile's rows are pixels. `choices` has a byte for each output, the place of its maximum in the window, and `winners`
has the input there. Batch norm's own kernels take the statistics, and sum the gradient over the winners. With no
`table` of statistics, the kernels only pool.
"""

import triton
import triton.language as tl

from normfuse.ops.routes.batch_norm.kernels_layout import locate, spread
from normfuse.ops.shared.kernels import await_predecessor, load, scalar, store, zeros
from normfuse.ops.shared.kernels_activations import activate

_SIZES = ["pixels", "width", "blocks", "height_in", "width_in", "height_out", "width_out"]
_DIVISIONS = ["column_magic", "column_shift", "line_magic", "line_shift"]


@triton.jit
def _coordinates(pixel: tl.tensor, height: tl.tensor, width: tl.tensor, divisions: tl.tuple) -> tl.tuple:
    """The image, line and column of each pixel."""
    column_magic, column_shift, line_magic, line_shift = divisions
    line = ((pixel.to(tl.int64) * column_magic) >> column_shift).to(tl.int32)
    image = ((line.to(tl.int64) * line_magic) >> line_shift).to(tl.int32)
    return image, line - image * height, pixel - line * width


@triton.jit
def _bytes(offsets: tl.tensor, VECTOR: tl.constexpr) -> tl.tensor:
    """Keeps each byte with the thread that holds its value."""
    return tl.max_contiguous(offsets, (1, VECTOR))


@triton.jit(do_not_specialize=_SIZES + _DIVISIONS)
def pool_kernel(
    x: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    winners: tl.tensor,
    choices: tl.tensor,
    slope: tl.tensor,
    pixels: tl.tensor,
    width: tl.tensor,
    channels: tl.tensor,
    blocks: tl.tensor,
    height_in: tl.tensor,
    width_in: tl.tensor,
    height_out: tl.tensor,
    width_out: tl.tensor,
    column_magic: tl.tensor,
    column_shift: tl.tensor,
    line_magic: tl.tensor,
    line_shift: tl.tensor,
    WINDOW: tl.constexpr,
    ACTIVATION: tl.constexpr,
    VECTOR: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    RUN: tl.constexpr,
    DOUBLE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """WINDOW is the size, stride and padding, each down and across. As in PyTorch, the first maximum wins, or a NaN."""
    split, first, room, channel, _, live = locate(blocks, width, channels, 1, "rows", VECTOR, BLOCK_COLUMNS, False)
    # These keep the order of values, and where they make a tie, no gradient passes.
    RISING: tl.constexpr = ACTIVATION == "relu" or ACTIVATION == "relu6"
    await_predecessor(DEPENDENT)
    if table is not None:
        mean, scale = load(table, channel, live, DOUBLE), load(table + 2 * channels, channel, live, DOUBLE)
        beta, leak = load(table + 3 * channels, channel, live, DOUBLE), scalar(slope, DOUBLE)
    for turn in range(RUN):  # Backwards, because the end of the input is still in L2.
        pixel = ((tl.num_programs(0) // blocks - split) * RUN - 1 - turn) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[
            :, None
        ]
        image, top, left = _coordinates(
            pixel, height_out, width_out, (column_magic, column_shift, line_magic, line_shift)
        )
        top, left = top * WINDOW.step_down - WINDOW.top, left * WINDOW.step_across - WINDOW.left
        for place in tl.static_range(tl.constexpr(WINDOW.height * WINDOW.width)):
            # In the padding's place it reads the nearest pixel again, which changes no choice.
            line = tl.minimum(tl.maximum(top + place // WINDOW.width, 0), height_in - 1)
            column = tl.minimum(tl.maximum(left + place % WINDOW.width, 0), width_in - 1)
            start = ((image * height_in + line) * width_in + column) * width + first
            offsets, mask = spread(start, pixel < pixels, room, VECTOR, BLOCK_COLUMNS)
            value = load(x, offsets, mask, DOUBLE)
            activated, own = value, (line - top) * WINDOW.width + column - left
            if table is not None:
                activated = activate(tl.fma(value - mean, scale, beta), leak, None if RISING else ACTIVATION)
            if place == 0:
                best, winner, choice = activated, value, tl.broadcast_to(own, value.shape)
            elif choices is None:
                best = tl.maximum(best, activated, propagate_nan=tl.PropagateNan.ALL)
            else:
                takes = (activated > best) | (activated != activated)
                best, winner = tl.where(takes, activated, best), tl.where(takes, value, winner)
                choice = tl.where(takes, own, choice)
        offsets, mask = spread(pixel * width + first, pixel < pixels, room, VECTOR, BLOCK_COLUMNS)
        if RISING:
            best = activate(best, leak, ACTIVATION)
        store(out, offsets, best, mask)
        if winners is not None:
            store(winners, offsets, winner, mask)
        if choices is not None:
            tl.store(choices + _bytes(offsets, VECTOR), choice.to(tl.uint8), mask)


@triton.jit(do_not_specialize=_SIZES + _DIVISIONS)
def unpool_kernel(
    dz: tl.tensor,
    choices: tl.tensor,
    x: tl.tensor,
    table: tl.tensor,
    sums: tl.tensor,
    dx: tl.tensor,
    share: tl.tensor,
    pixels: tl.tensor,
    width: tl.tensor,
    channels: tl.tensor,
    blocks: tl.tensor,
    height_in: tl.tensor,
    width_in: tl.tensor,
    height_out: tl.tensor,
    width_out: tl.tensor,
    column_magic: tl.tensor,
    column_shift: tl.tensor,
    line_magic: tl.tensor,
    line_shift: tl.tensor,
    WINDOW: tl.constexpr,
    TRAINING: tl.constexpr,
    VECTOR: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    RUN: tl.constexpr,
    DOUBLE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """Each input pixel gathers `dz`, the pooled gradient before the activation, from the windows that chose it."""
    split, first, room, channel, _, live = locate(blocks, width, channels, 1, "rows", VECTOR, BLOCK_COLUMNS, False)
    DOWN: tl.constexpr = (WINDOW.height + WINDOW.step_down - 1) // WINDOW.step_down
    ACROSS: tl.constexpr = (WINDOW.width + WINDOW.step_across - 1) // WINDOW.step_across
    await_predecessor(DEPENDENT)
    scale = 1.0 if table is None else load(table + 2 * channels, channel, live, DOUBLE)
    if TRAINING:
        mean, invstd = load(table, channel, live, DOUBLE), load(table + channels, channel, live, DOUBLE)
        mean_dz = load(sums, channel, live, DOUBLE) * scalar(share, DOUBLE)
        projection = load(sums + channels, channel, live, DOUBLE) * scalar(share, DOUBLE) * invstd * invstd
    for turn in range(RUN):
        pixel = ((tl.num_programs(0) // blocks - split) * RUN - 1 - turn) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[
            :, None
        ]
        image, line, column = _coordinates(
            pixel, height_in, width_in, (column_magic, column_shift, line_magic, line_shift)
        )
        line, column = line + WINDOW.top, column + WINDOW.left
        own, exists = spread(pixel * width + first, pixel < pixels, room, VECTOR, BLOCK_COLUMNS)
        total = zeros(BLOCK_ROWS, BLOCK_COLUMNS, DOUBLE)
        if TRAINING:
            total = -mean_dz - (load(x, own, exists, DOUBLE) - mean) * projection
        for window in tl.static_range(DOWN * ACROSS):
            top, left = line // WINDOW.step_down - window // ACROSS, column // WINDOW.step_across - window % ACROSS
            down, across = line - top * WINDOW.step_down, column - left * WINDOW.step_across
            covers = (pixel < pixels) & (down < WINDOW.height) & (across < WINDOW.width)
            covers &= (top >= 0) & (top < height_out) & (left >= 0) & (left < width_out)
            start = ((image * height_out + top) * width_out + left) * width + first
            offsets, mask = spread(start, covers, room, VECTOR, BLOCK_COLUMNS)
            chosen = tl.load(choices + _bytes(offsets, VECTOR), mask, other=0) == down * WINDOW.width + across
            total += tl.where(chosen, load(dz, offsets, mask, DOUBLE), 0)
        store(dx, own, total * scale, exists)
