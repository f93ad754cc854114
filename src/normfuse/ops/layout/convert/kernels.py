"""Copies tiles of channels by pixels from one layout to another."""

import triton
import triton.language as tl

from normfuse.ops.shared.kernels import await_predecessor, load, store

_SIZES = [f"{side}_{size}" for side in ("source", "target") for size in ("image", "pitch", "width", "rows")]


@triton.jit
def _locate(
    channel: tl.tensor,
    pixel: tl.tensor,
    pitch: tl.tensor,
    width: tl.tensor,
    rows: tl.tensor,
    CHANNELS_LAST: tl.constexpr,
    VECTOR: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Offsets within an image, and their mask. Sizes come in vectors, so that the compiler knows them to be whole."""
    if CHANNELS_LAST:
        row, column = pixel, channel
    else:
        row, column = channel, pixel
    return row * (pitch * VECTOR) + column, (row < rows) & (column < width * VECTOR)


@triton.jit(do_not_specialize=["channel_blocks", "pixel_blocks", *_SIZES])
def convert_kernel(
    source: tl.tensor,
    target: tl.tensor,
    channel_blocks: tl.tensor,
    pixel_blocks: tl.tensor,
    source_image: tl.tensor,
    source_pitch: tl.tensor,
    source_width: tl.tensor,
    source_rows: tl.tensor,
    target_image: tl.tensor,
    target_pitch: tl.tensor,
    target_width: tl.tensor,
    target_rows: tl.tensor,
    SOURCE_CHANNELS_LAST: tl.constexpr,
    SOURCE_VECTOR: tl.constexpr,
    TARGET_CHANNELS_LAST: tl.constexpr,
    TARGET_VECTOR: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr,
    DOUBLE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """Channels that the source lacks become zeros."""
    tile = tl.program_id(0) // channel_blocks
    channel = tl.program_id(0) % channel_blocks * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)[:, None]
    pixel = tile % pixel_blocks * BLOCK_PIXELS + tl.arange(0, BLOCK_PIXELS)[None, :]
    image = (tile // pixel_blocks).to(tl.int64)
    await_predecessor(DEPENDENT)
    offsets, mask = _locate(
        channel, pixel, source_pitch, source_width, source_rows, SOURCE_CHANNELS_LAST, SOURCE_VECTOR
    )
    value = load(source + image * source_image * SOURCE_VECTOR, offsets, mask, DOUBLE)
    offsets, mask = _locate(
        channel, pixel, target_pitch, target_width, target_rows, TARGET_CHANNELS_LAST, TARGET_VECTOR
    )
    store(target + image * target_image * TARGET_VECTOR, offsets, value, mask)
