"""Computes again, group by group, the pixels of a dense convolution's result that are not finite."""

import triton
import triton.language as tl

from normfuse.ops.shared.kernels import load, store, zeros
from normfuse.ops.shared.kernels_products import across, down, fetch


@triton.jit
def _tapped(place: tl.tensor, shift: tl.tensor, size: tl.tensor, STRIDE: tl.constexpr, BACKWARD: tl.constexpr) -> tuple:
    """Along one axis: the place in the source that a tap reads, and whether there is one."""
    if BACKWARD:
        found = (place - shift) // STRIDE
        return found, (place >= shift) & ((place - shift) % STRIDE == 0) & (found < size)
    else:
        found = place * STRIDE + shift
        return found, (found >= 0) & (found < size)


@triton.jit(do_not_specialize=["pixels", "height", "width", "source_height", "source_width"])
def repair_kernel(
    target: tl.tensor,
    source: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    pixels: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    source_height: tl.tensor,
    source_width: tl.tensor,
    FILTER_HEIGHT: tl.constexpr,
    FILTER_WIDTH: tl.constexpr,
    OUTPUT_STEP: tl.constexpr,
    INPUT_STEP: tl.constexpr,
    ROW_STEP: tl.constexpr,
    COLUMN_STEP: tl.constexpr,
    STRIDE_H: tl.constexpr,
    STRIDE_W: tl.constexpr,
    PADDING_H: tl.constexpr,
    PADDING_W: tl.constexpr,
    DILATION_H: tl.constexpr,
    DILATION_W: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP_WIDTH: tl.constexpr,
    BACKWARD: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    """Both tensors are dense and channels-last. With BACKWARD, they are the gradients of the input and the output."""
    channels = GROUPS * GROUP_WIDTH
    pixel = down(tl.program_id(0).to(tl.int64) * BLOCK, BLOCK)
    # One of cuDNN's float16 kernels loses negative infinities. Of two groups, at least one then shows a NaN.
    LARGEST: tl.constexpr = 65504.0 if target.dtype.element_ty.is_fp16() else float("inf")
    head = load(target, pixel * channels, pixel < pixels, False)
    tail = load(target + channels - 1, pixel * channels, pixel < pixels, False)
    spoiled = ~((tl.abs(head) < LARGEST) & (tl.abs(tail) < LARGEST))
    if tl.max(spoiled.to(tl.int32)) != 0:
        image, row, column = pixel // (height * width), pixel // width % height, pixel % width
        inner, line = across(0, BLOCK_WIDTH), down(0, BLOCK_WIDTH)
        taps = line * OUTPUT_STEP + inner * INPUT_STEP if BACKWARD else line * INPUT_STEP + inner * OUTPUT_STEP
        for first in range(0, channels, GROUP_WIDTH):
            total = zeros(BLOCK, BLOCK_WIDTH, False)
            for tap in tl.range(FILTER_HEIGHT * FILTER_WIDTH, num_stages=1):
                down_by, across_by = tap // FILTER_WIDTH, tap % FILTER_WIDTH
                y, has_row = _tapped(row, down_by * DILATION_H - PADDING_H, source_height, STRIDE_H, BACKWARD)
                x, has_column = _tapped(column, across_by * DILATION_W - PADDING_W, source_width, STRIDE_W, BACKWARD)
                offsets = ((image * source_height + y) * source_width + x) * channels + first + inner
                values = fetch(source, offsets, spoiled & has_row & has_column & (inner < GROUP_WIDTH))
                filters = weight + first * OUTPUT_STEP + down_by * ROW_STEP + across_by * COLUMN_STEP
                total = tl.dot(values, fetch(filters, taps, (line < GROUP_WIDTH) & (inner < GROUP_WIDTH)), total)
            if bias is not None:
                total += load(bias, first + inner, inner < GROUP_WIDTH, False)
            store(target, pixel * channels + first + inner, total, spoiled & (inner < GROUP_WIDTH))
