"""Linear upsampling, and its gradient as a gather, so that the bits repeat. A tile is part of a line.

An image is a volume of depth one. `small` and `large` are the sizes along one axis.
"""

import triton
import triton.language as tl

from normfuse.ops.shared.kernels import await_predecessor, load, program, store, widen, zeros

_SIZES = ["depth", "height", "width", "large_depth", "large_height", "large_width", "pitch"]


@triton.jit
def _source(
    place: tl.tensor, small: tl.tensor, large: tl.tensor, ALIGNED: tl.constexpr, DOUBLE: tl.constexpr
) -> tl.tensor:
    """Where a place of the result lies in the input, rounded as in PyTorch."""
    above, below = (small - 1, tl.maximum(large - 1, 1)) if ALIGNED else (small, large)
    scale = (
        widen(above, DOUBLE) / widen(below, DOUBLE) if DOUBLE else tl.div_rn(widen(above, False), widen(below, False))
    )
    return scale * widen(place, DOUBLE) if ALIGNED else tl.maximum(scale * (widen(place, DOUBLE) + 0.5) - 0.5, 0)


@triton.jit
def _neighbours(
    place: tl.tensor, small: tl.tensor, large: tl.tensor, ALIGNED: tl.constexpr, DOUBLE: tl.constexpr
) -> "tl.tuple":
    """The two places that it reads, and the second one's weight."""
    source = _source(place, small, large, ALIGNED, DOUBLE)
    first = tl.minimum(source.to(tl.int32), small - 1)
    return first, tl.minimum(first + 1, small - 1), source - widen(first, DOUBLE)


@triton.jit
def _first_reader(place: tl.tensor, small: tl.tensor, large: tl.tensor, ALIGNED: tl.constexpr) -> tl.tensor:
    """In integers, since a rounding error would move the last reader out of the window."""
    if ALIGNED:
        above, below = (place - 1) * (large - 1), tl.maximum(small - 1, 1)
    else:
        above, below = (2 * place - 1) * large - small, 2 * small
    return (tl.maximum(above, 0) + below - 1) // below


@triton.jit
def _weight(
    reader: tl.tensor, place: tl.tensor, small: tl.tensor, large: tl.tensor, ALIGNED: tl.constexpr, DOUBLE: tl.constexpr
) -> tl.tensor:
    source = tl.minimum(_source(reader, small, large, ALIGNED, DOUBLE), widen(small - 1, DOUBLE))
    return tl.where(reader < large, tl.maximum(1 - tl.abs(source - widen(place, DOUBLE)), 0), 0)


@triton.jit
def _tile(
    tile: tl.tensor, depth: tl.tensor, height: tl.tensor, width: tl.tensor, CHANNELS: tl.constexpr,
    PIXELS: tl.constexpr, BLOCK: tl.constexpr, VECTOR: tl.constexpr,
) -> "tl.tuple":  # fmt: skip
    """Its offsets, channels and mask, and its place."""
    BLOCKS: tl.constexpr = (CHANNELS + BLOCK - 1) // BLOCK
    runs = tl.cdiv(width, PIXELS)
    line, x = tile // BLOCKS // runs, (tile // BLOCKS % runs).to(tl.int32) * PIXELS + tl.arange(0, PIXELS)[:, None]
    channel = tl.max_contiguous((tile % BLOCKS).to(tl.int32) * BLOCK + tl.arange(0, BLOCK), VECTOR)[None, :]
    y, z, sample = (line % height).to(tl.int32), (line // height % depth).to(tl.int32), line // height // depth
    return (line * width + x) * CHANNELS + channel, channel, (x < width) & (channel < CHANNELS), sample, z, y, x


@triton.jit(do_not_specialize=_SIZES)
def upsample_kernel(
    small: tl.tensor, large: tl.tensor, depth: tl.tensor, height: tl.tensor, width: tl.tensor,
    large_depth: tl.tensor, large_height: tl.tensor, large_width: tl.tensor, CHANNELS: tl.constexpr,
    PIXELS: tl.constexpr, BLOCK: tl.constexpr, VECTOR: tl.constexpr, VOLUME: tl.constexpr, ALIGNED: tl.constexpr,
    INT64: tl.constexpr, DOUBLE: tl.constexpr, DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    offsets, channel, mask, sample, z, y, x = _tile(
        program(INT64), large_depth, large_height, large_width, CHANNELS, PIXELS, BLOCK, VECTOR
    )
    front, back, dz = _neighbours(z, depth, large_depth, ALIGNED, DOUBLE)
    top, bottom, dy = _neighbours(y, height, large_height, ALIGNED, DOUBLE)
    left, right, dx = _neighbours(x, width, large_width, ALIGNED, DOUBLE)
    left, right, value = left * CHANNELS + channel, right * CHANNELS + channel, zeros(PIXELS, BLOCK, DOUBLE)
    await_predecessor(DEPENDENT)
    for corner in tl.static_range(4 if VOLUME else 2):
        plane, in_plane = (back, dz) if corner // 2 else (front, 1 - dz)
        row, in_row = (bottom, dy) if corner % 2 else (top, 1 - dy)
        line = small + ((sample * depth + plane) * height + row) * width * CHANNELS
        value += (in_plane * in_row * (1 - dx)) * load(line, left, mask, DOUBLE)
        value += (in_plane * in_row * dx) * load(line, right, mask, DOUBLE)
    store(large, offsets, value, mask)


@triton.jit(do_not_specialize=_SIZES)
def upsample_backward_kernel(
    small: tl.tensor, large: tl.tensor, depth: tl.tensor, height: tl.tensor, width: tl.tensor,
    large_depth: tl.tensor, large_height: tl.tensor, large_width: tl.tensor, pitch: tl.tensor, CHANNELS: tl.constexpr,
    DEEP: tl.constexpr, HIGH: tl.constexpr, WIDE: tl.constexpr, PIXELS: tl.constexpr, BLOCK: tl.constexpr,
    VECTOR: tl.constexpr, ALIGNED: tl.constexpr, INT64: tl.constexpr, DOUBLE: tl.constexpr, DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    """A window of DEEP x HIGH x WIDE holds all readers of a pixel. Those lie `pitch` vectors apart in `large`."""
    offsets, channel, mask, sample, z, y, x = _tile(
        program(INT64), depth, height, width, CHANNELS, PIXELS, BLOCK, VECTOR
    )
    front, top = _first_reader(z, depth, large_depth, ALIGNED), _first_reader(y, height, large_height, ALIGNED)
    left, total = _first_reader(x, width, large_width, ALIGNED), zeros(PIXELS, BLOCK, DOUBLE)
    await_predecessor(DEPENDENT)
    for deep in range(DEEP):
        in_plane = _weight(front + deep, z, depth, large_depth, ALIGNED, DOUBLE)
        for high in range(HIGH):
            in_line = in_plane * _weight(top + high, y, height, large_height, ALIGNED, DOUBLE)
            line = ((sample * large_depth + front + deep) * large_height + top + high) * large_width + left
            for wide in tl.static_range(WIDE):
                weight = in_line * _weight(left + wide, x, width, large_width, ALIGNED, DOUBLE)
                total += weight * load(large, (line + wide) * pitch * VECTOR + channel, mask & (weight > 0), DOUBLE)
    store(small, offsets, total, mask)
