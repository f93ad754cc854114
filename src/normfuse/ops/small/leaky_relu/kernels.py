"""The leaky ReLU kernel, for both directions: a flat walk over a dense tensor."""

import triton
import triton.language as tl

from normfuse.ops.shared.kernels import load, pack_bits, program, scalar, store, unpack_bits


@triton.jit
def _tile(
    source: tl.tensor,
    target: tl.tensor,
    mask_bits: tl.tensor,
    slope: tl.tensor,
    byte: tl.tensor,
    numel: tl.tensor,
    RAGGED: tl.constexpr,
    BACKWARD: tl.constexpr,
    DOUBLE: tl.constexpr,
) -> None:
    """A row of the tile is the eight elements whose mask bits share a byte."""
    offsets = byte * 8 + tl.arange(0, 8)[None, :]
    mask = offsets < numel if RAGGED else None
    byte_mask = byte * 8 < numel if RAGGED else None
    byte = tl.max_contiguous(byte + 0 * numel, (1, 1))  # Keeps each byte with the thread that has its elements.
    value = load(source, offsets, mask, DOUBLE)
    if BACKWARD:
        passing = unpack_bits(tl.load(mask_bits + byte, byte_mask), 8)
    else:
        passing = value > 0
    store(target, offsets, tl.where(passing, value, value * slope), mask)
    if mask_bits is not None and not BACKWARD:
        tl.store(mask_bits + byte, pack_bits(passing, 8), byte_mask)


@triton.jit(do_not_specialize=["numel"])
def leaky_relu_kernel(
    source: tl.tensor,
    target: tl.tensor,
    mask_bits: tl.tensor,
    slope: tl.tensor,
    numel: tl.tensor,
    BACKWARD: tl.constexpr,
    BLOCK: tl.constexpr,
    INT64: tl.constexpr,
    DOUBLE: tl.constexpr,
) -> None:
    leak = scalar(slope, DOUBLE)
    for tile in range(program(INT64), tl.cdiv(numel, BLOCK), tl.num_programs(0)):
        byte = tile * (BLOCK // 8) + tl.arange(0, BLOCK // 8)[:, None]
        # Only the last tile has a mask, so the others use 16-byte accesses whatever the size.
        if (tile + 1) * BLOCK <= numel:
            _tile(source, target, mask_bits, leak, byte, numel, False, BACKWARD, DOUBLE)
        else:
            _tile(source, target, mask_bits, leak, byte, numel, True, BACKWARD, DOUBLE)
