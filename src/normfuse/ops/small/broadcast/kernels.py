"""Channels-last images against numbers that are the same for all of an image's pixels."""

import triton
import triton.language as tl

from normfuse.ops.routes.batch_norm.kernels_layout import locate, spread
from normfuse.ops.routes.batch_norm.kernels_statistics import total
from normfuse.ops.shared.kernels import await_predecessor, load, scalar, store, zeros


@triton.jit(do_not_specialize=["pixels", "width", "blocks", "splits"])
def broadcast_kernel(
    x: tl.tensor,
    factor: tl.tensor,
    addend: tl.tensor,
    other: tl.tensor,
    out: tl.tensor,
    sums: tl.tensor,
    share: tl.tensor,
    pixels: tl.tensor,
    width: tl.tensor,
    channels: tl.tensor,
    blocks: tl.tensor,
    splits: tl.tensor,
    PER_CHANNEL: tl.constexpr,
    VECTOR: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
    DOUBLE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """`out = x * factor + addend * share`, and `sums` of `x * other` over each split's pixels. Any may be None.

    With no `other`, the sums are those of `x * share`.
    """
    split, first, room, channel, _, live = locate(blocks, width, channels, 1, "rows", VECTOR, BLOCK_COLUMNS, False)
    image, products = split // splits, zeros(BLOCK_ROWS, BLOCK_COLUMNS, DOUBLE)
    own = image * channels + channel
    await_predecessor(DEPENDENT)
    if factor is not None:
        scale = load(factor, own if PER_CHANNEL else image + tl.zeros_like(channel), live, DOUBLE)
    if addend is not None:
        shift = load(addend, own, live, DOUBLE) * scalar(share, DOUBLE)
    for start in tl.range(split % splits * BLOCK_ROWS, pixels, splits * BLOCK_ROWS, num_stages=STAGES):
        pixel = start + tl.arange(0, BLOCK_ROWS)[:, None]
        offsets, mask = spread((image * pixels + pixel) * width + first, pixel < pixels, room, VECTOR, BLOCK_COLUMNS)
        value = zeros(BLOCK_ROWS, BLOCK_COLUMNS, DOUBLE) if x is None else load(x, offsets, mask, DOUBLE)
        if sums is not None:
            products += value if other is None else value * load(other, offsets, mask, DOUBLE)
        if factor is not None:
            value *= scale
        if addend is not None:
            value += shift
        if out is not None:
            store(out, offsets, value, mask)
    if sums is not None:
        result = total(products, False)
        store(sums, split * channels + channel, result * scalar(share, DOUBLE) if other is None else result, live)
