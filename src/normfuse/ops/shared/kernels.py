"""Device code that kernels of every family use. `DOUBLE` selects float64 arithmetic over float32.

This module must load in Triton 3.2, which has no `tl.tuple`, so that annotation is quoted.
"""

import triton
import triton.language as tl

try:
    from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
except ImportError:  # Other vendors' builds lack these, and their profiles have no dependent launch.
    gdc_launch_dependents = gdc_wait = None

INTERPRETED = tl.constexpr(not isinstance(tl.sum, triton.JITFunction))


@triton.jit
def widen(value: tl.tensor, DOUBLE: tl.constexpr) -> tl.tensor:
    return value.to(tl.float64 if DOUBLE else tl.float32)


@triton.jit
def zeros(ROWS: tl.constexpr, COLUMNS: tl.constexpr, DOUBLE: tl.constexpr) -> tl.tensor:
    return tl.zeros((ROWS, COLUMNS), tl.float64 if DOUBLE else tl.float32)


@triton.jit
def scalar(argument: tl.tensor, DOUBLE: tl.constexpr) -> tl.tensor:
    """A floating-point argument. The launcher passes those of a float64 kernel in memory."""
    if DOUBLE:
        return tl.load(argument)
    else:
        return tl.full((), argument, tl.float32)


@triton.jit
def load(
    pointer: tl.tensor, offsets: tl.tensor, mask: tl.tensor, DOUBLE: tl.constexpr, EVICT: tl.constexpr = False
) -> tl.tensor:
    """EVICT marks a last use, so that the caches keep other data instead."""
    policy: tl.constexpr = "evict_first" if EVICT else ""
    if mask is None:
        return widen(tl.load(pointer + offsets, eviction_policy=policy), DOUBLE)
    else:
        return widen(tl.load(pointer + offsets, mask, other=0, eviction_policy=policy), DOUBLE)


@triton.jit
def narrow(value: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if INTERPRETED:  # Not `and`: Triton 3.2 would compile both its sides.
        if DTYPE.is_bf16():
            # The interpreter's own conversion does not round to nearest even.
            word = value.to(tl.float32).to(tl.uint32, bitcast=True)
            half = tl.where(value != value, 0x7FC0, (word + 0x7FFF + ((word >> 16) & 1)) >> 16)
            return half.to(tl.uint16).to(DTYPE, bitcast=True)
    return value.to(DTYPE)


@triton.jit
def store(pointer: tl.tensor, offsets: tl.tensor, value: tl.tensor, mask: tl.tensor) -> None:
    tl.store(pointer + offsets, narrow(value, pointer.dtype.element_ty), mask)


@triton.jit
def inverse_sqrt(value: tl.tensor) -> tl.tensor:
    if value.dtype == tl.float64:  # tl.rsqrt is approximate in float64 too.
        return 1 / tl.sqrt(value)
    else:
        return tl.rsqrt(value)


@triton.jit
def at_least(value: tl.tensor, floor: tl.tensor) -> tl.tensor:
    """The larger of the two; unlike `tl.maximum`, it keeps a NaN value."""
    return tl.where(value < floor, floor, value)


@triton.jit
def pack_bits(flags: tl.tensor, GROUP: tl.constexpr) -> tl.tensor:
    """One byte for each GROUP neighbours in a row of a boolean tile, the first in the lowest bit."""
    groups = tl.reshape(flags.to(tl.int32), (flags.shape[0], flags.shape[1] // GROUP, GROUP))
    return tl.sum(groups << tl.arange(0, GROUP)[None, None, :], 2).to(tl.uint8)


@triton.jit
def unpack_bits(packed: tl.tensor, GROUP: tl.constexpr) -> tl.tensor:
    flags = (packed.to(tl.int32)[:, :, None] & (1 << tl.arange(0, GROUP))[None, None, :]) != 0
    return tl.reshape(flags, (packed.shape[0], packed.shape[1] * GROUP))


@triton.jit
def await_predecessor(DEPENDENT: tl.constexpr) -> None:
    """Must precede every memory access of a dependent launch, which starts while the kernel before it still runs."""
    if DEPENDENT:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def prefetch(pointer: tl.tensor, first: tl.tensor, count: tl.tensor) -> None:
    """Starts to bring `count` elements into L2, in whole 16-byte units. Needs a profile with `bulk_prefetch`."""
    address = (pointer + first).to(tl.int64) & -16
    nbytes = (count * (pointer.dtype.element_ty.primitive_bitwidth // 8)).to(tl.int32) & -16
    tl.inline_asm_elementwise(
        "{ .reg .pred p; mov.u32 $0, %tid.x; setp.eq.u32 p, $0, 0; setp.gt.and.s32 p, $2, 0, p;"
        " @p cp.async.bulk.prefetch.L2.global [$1], $2; }",
        "=&r,l,r", [address, nbytes], tl.int32, is_pure=False, pack=1,
    )  # fmt: skip


@triton.jit
def strided(index: tl.tensor, index_map: "tl.tuple") -> tl.tensor:
    """The offsets of the elements with these flat indices. `index_map` comes from `memory.index_map`."""
    offsets = tl.zeros_like(index)
    for position in tl.static_range(0, len(index_map) - 1, 2):
        offsets += index % index_map[position + 1] * index_map[position]
        index = index // index_map[position + 1]
    return offsets + index * index_map[len(index_map) - 1]


@triton.jit
def program(INT64: tl.constexpr) -> tl.tensor:
    return tl.program_id(0).to(tl.int64 if INT64 else tl.int32)


@triton.jit
def add_up(
    sums: tl.tensor, count: tl.tensor, target: tl.tensor, columns: tl.tensor, PITCH: tl.constexpr,
    COLUMNS: tl.constexpr, ROWS: tl.constexpr, DOUBLE: tl.constexpr,
) -> None:  # fmt: skip
    """Adds `count` programs' column sums, in a fixed order."""
    result = zeros(ROWS, columns.shape[1], DOUBLE)
    for first in tl.range(0, count, ROWS, num_stages=3):
        rows = first + tl.arange(0, ROWS)[:, None]
        result += load(sums, rows.to(tl.int64) * PITCH + columns, (rows < count) & (columns < COLUMNS), DOUBLE)
    store(target, columns, tl.sum(result, 0)[None, :], columns < COLUMNS)
