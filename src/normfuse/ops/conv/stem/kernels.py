"""Copies each window of an image into the channels of one pixel."""

import triton
import triton.language as tl

from normfuse.ops.shared.kernels import await_predecessor, load, store

_SIZES = ["blocks", "frames", "height", "width", "out_width", "pixels"]
_STEPS = [f"{name}_step" for name in ("image", "channel", "frame", "row", "column")]


@triton.jit(do_not_specialize=_SIZES + _STEPS)
def windows_kernel(
    images: tl.tensor,
    out: tl.tensor,
    blocks: tl.tensor,
    frames: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    out_width: tl.tensor,
    pixels: tl.tensor,
    image_step: tl.tensor,
    channel_step: tl.tensor,
    frame_step: tl.tensor,
    row_step: tl.tensor,
    column_step: tl.tensor,
    CHANNELS: tl.constexpr,
    SIZE: tl.constexpr,
    BEFORE: tl.constexpr,
    OUT_CHANNELS: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    frame = (tl.program_id(0) // blocks).to(tl.int64)
    pixel = tl.program_id(0) % blocks * BLOCK_PIXELS + tl.arange(0, BLOCK_PIXELS)[:, None]
    value = tl.arange(0, OUT_CHANNELS)[None, :]
    tap, channel = value // CHANNELS, value % CHANNELS
    top, left = pixel // out_width * 2 - BEFORE, pixel % out_width * 2 - BEFORE
    row, column = top + tap // SIZE, left + tap % SIZE
    inside = (row.to(tl.uint32) < height.to(tl.uint32)) & (column.to(tl.uint32) < width.to(tl.uint32))
    within = channel * channel_step + tap // SIZE * row_step + tap % SIZE * column_step
    source = images + frame // frames * image_step + frame % frames * frame_step
    await_predecessor(DEPENDENT)
    tile = load(source, within + (top * row_step + left * column_step), inside & (tap < SIZE * SIZE), False)
    store(out + frame * pixels * OUT_CHANNELS, pixel * OUT_CHANNELS + value, tile, pixel < pixels)
