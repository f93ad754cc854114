"""The kernels of `gate_blend_normalize`, and with no `b` and `gate` those of `normalize`.

Each direction needs one sum a row. The route says where it comes from when a row is split into chunks:

- "whole": there is one chunk.
- "shared": the programs of a row keep their chunks in registers, and exchange partial sums through memory. A
  stream may have too few cores to hold them all, so the wait can time out. Every program still publishes its own sum.
- "repair" follows "shared". It ends at once unless a wait timed out, and otherwise writes all results again from the
  same sums. Recovering within the first launch would take up to half as many registers again.
- "reduce", then "apply": two launches, which read the inputs twice.
"""

import collections

import triton
import triton.language as tl

from normfuse.ops.shared.kernels import at_least, await_predecessor, inverse_sqrt, load, program, scalar, store, zeros
from normfuse.ops.small.normalize.kernels_layout import edges, fetch_ahead, later_range, middle, operand

Blend = collections.namedtuple("Blend", "v weight difference")


@triton.jit
def _blend(
    a: tl.tensor,
    b: tl.tensor,
    gate: tl.tensor,
    places: tl.tuple,
    part: tl.tuple,
    A: tl.constexpr,
    B: tl.constexpr,
    GATE: tl.constexpr,
    DOUBLE: tl.constexpr,
    AGAIN: tl.constexpr = False,
) -> tl.tuple:
    """`v`, which is 0 outside the part's mask, and for backward the gate and `a - b`."""
    a_place, b_place, gate_place = places
    v = operand(a, a_place, part, A, DOUBLE, AGAIN)
    if gate is None:
        weight, difference = 1, 0
    else:
        other = operand(b, b_place, part, B, DOUBLE, AGAIN)
        weight = operand(gate, gate_place, part, GATE, DOUBLE, AGAIN)
        v, difference = weight * v + (1 - weight) * other, v - other
    if A != "full" or (gate is not None and (B != "full" or GATE != "full")):
        v = tl.where(part.mask, v, 0)
    return Blend(v, weight, difference)


@triton.jit
def _row_sum(
    partial: tl.tensor,
    partials: tl.tensor,
    part: tl.tuple,
    chunk: tl.tensor,
    chunks: tl.tensor,
    WALK: tl.constexpr,
    DOUBLE: tl.constexpr,
) -> tl.tensor:
    """The sum over the whole row, from this chunk's."""
    row, exists = part.row, part.row_exists
    if WALK.route == "reduce":
        store(partials, row * chunks + chunk, partial, exists)
    elif WALK.route == "apply":
        partial = load(partials, row, exists, DOUBLE)
    elif WALK.route != "whole":
        # With at least a slot for each thread, all threads take the wait's decisions from one reduction.
        slot = tl.arange(0, WALK.slots)[None, :]
        slots, mask = partials + 1 + row * chunks + slot, exists & (slot < chunks)
        if WALK.route == "shared":
            # A slot holds -1, a NaN that we never store, until its sum arrives. The value is its own flag: no fence.
            word = tl.where(partial != partial, 0x7FC00000, partial.to(tl.int32, bitcast=True))
            tl.atomic_xchg(partials + 1 + row * chunks + chunk, word, exists, sem="relaxed")
            words = _await_slots(slots, mask, partials, WALK.polls)
        else:
            words = tl.load(slots, mask, other=0)
        partial = _sum(words.to(tl.float32, bitcast=True))
    return partial


@triton.jit
def _await_slots(slots: tl.tensor, mask: tl.tensor, timed_out: tl.tensor, POLLS: tl.constexpr) -> tl.tensor:
    """Polls until all slots are filled, or POLLS times. Then it changes `timed_out` from -1 to 0, and goes on."""
    words, polls = tl.load(slots, mask, other=0, volatile=True), 0
    while tl.max(((words == -1) & (polls < POLLS)).to(tl.int32)) != 0:
        words = tl.load(slots, mask, other=0, volatile=True)
        # Once one program has timed out, all rows will be repaired, so the others need not wait as long.
        polls = tl.where(tl.load(timed_out, polls >= 32, other=-1, volatile=True) == -1, polls + 1, POLLS)
    if polls == POLLS:  # A masked store would take more registers.
        tl.store(timed_out, 0)
    return words


@triton.jit
def _inverse_norm(squares: tl.tensor, eps: tl.tensor, CLAMP: tl.constexpr) -> tl.tensor:
    if CLAMP:
        return 1 / tl.where(eps != eps, eps, at_least(_sqrt(squares), eps))  # `at_least` ignores a NaN floor.
    else:
        return inverse_sqrt(squares + eps)


@triton.jit
def _sqrt(value: tl.tensor) -> tl.tensor:
    if value.dtype == tl.float64:
        return tl.sqrt(value)
    else:
        return tl.sqrt_rn(value)


@triton.jit
def _sum(tile: tl.tensor) -> tl.tensor:
    if tile.shape[0] == 1:  # A scalar has no layout, which the compiler would otherwise force on the narrow part.
        return tl.sum(tile)
    else:
        return tl.sum(tile, 1, keep_dims=True)


_SIZES = ["rows", "length", "inner", "chunks", "tiles", "ahead"]


@triton.jit(do_not_specialize=_SIZES)
def forward_kernel(
    a: tl.tensor,
    b: tl.tensor,
    gate: tl.tensor,
    partials: tl.tensor,
    saved: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    rows: tl.tensor,
    length: tl.tensor,
    inner: tl.tensor,
    chunks: tl.tensor,
    tiles: tl.tensor,
    ahead: tl.tensor,
    places: tl.tuple,
    A: tl.constexpr,
    B: tl.constexpr,
    GATE: tl.constexpr,
    CLAMP: tl.constexpr,
    WALK: tl.constexpr,
    TILING: tl.constexpr,
    DOUBLE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """`saved` gets each row's sum of squares."""
    await_predecessor(DEPENDENT)
    if WALK.route == "repair":
        if tl.load(partials) == -1:
            return
    if WALK.route == "whole":
        chunks = 1
    sizes, chunk, split = (rows, length, inner), program(TILING.int64) % chunks, program(TILING.int64) // chunks
    column = chunk * TILING.columns + tl.arange(0, TILING.columns)[None, :]
    splits = tl.num_programs(0) // chunks
    elements = length * TILING.vector if TILING.layout == "rows" else length
    if WALK.prefetches:
        later = later_range(split + ahead, chunk * TILING.columns, rows, elements, TILING.rows, TILING.columns)
        fetch_ahead(a, later, A)
        fetch_ahead(b, later, B)
        fetch_ahead(gate, later, GATE)
    # A loop that is known to run once vanishes, and with it a third of the registers.
    for turn in range(tl.cdiv(tiles - split, splits) if WALK.loops else 1):
        row = (split + turn * splits) * TILING.rows + tl.arange(0, TILING.rows)[:, None]
        part = middle(row, column, sizes, TILING)
        v = _blend(a, b, gate, places, part, A, B, GATE, DOUBLE).v
        if TILING.layout == "ragged":
            rim = edges(row, chunk, sizes, TILING.vector)
            rim_v = _blend(a, b, gate, places, rim, A, B, GATE, DOUBLE).v
            squares = _sum(v * v) + _sum(rim_v * rim_v)
        else:
            squares = _sum(v * v)
        squares = _row_sum(squares, partials, part, chunk, chunks, WALK, DOUBLE)
        if saved is not None:
            store(saved, row, squares, part.row_exists & (chunk == 0))
        if out is not None:
            inverse = _inverse_norm(squares, scalar(eps, DOUBLE), CLAMP)
            if WALK.rereads:
                v = _blend(a, b, gate, places, part, A, B, GATE, DOUBLE, True).v
            store(out, part.offsets, v * inverse, part.mask)
            if TILING.layout == "ragged":
                store(out, rim.offsets, rim_v * inverse, rim.mask)


@triton.jit
def _emit(pointer: tl.tensor, gradient: tl.tensor, carried: tl.tensor, part: tl.tuple, KIND: tl.constexpr) -> tl.tensor:
    """Stores a part of an operand's gradient, or adds it to the sum that is `carried` for a broadcast operand."""
    if pointer is not None:
        if KIND == "row":
            carried += _sum(tl.where(part.mask, gradient, 0))
        elif KIND == "column":
            carried += tl.where(part.mask, gradient, 0)
        else:
            store(pointer, part.offsets, gradient, part.mask)
    return carried


@triton.jit
def _end_of_rows(
    pointer: tl.tensor, carried: tl.tensor, part: tl.tuple, chunk: tl.tensor, chunks: tl.tensor, KIND: tl.constexpr
) -> tl.tensor:
    if pointer is not None and KIND == "row":
        store(pointer, part.row * chunks + chunk, carried, part.row_exists)
        carried = tl.zeros_like(carried)
    return carried


@triton.jit
def _end_of_program(
    pointer: tl.tensor, carried: tl.tensor, split: tl.tensor, column: tl.tensor, length: tl.tensor, KIND: tl.constexpr
) -> None:
    if pointer is not None and KIND == "column":
        store(pointer, split * length + column, tl.sum(carried, 0, keep_dims=True), column < length)


@triton.jit(do_not_specialize=_SIZES)
def backward_kernel(
    a: tl.tensor,
    b: tl.tensor,
    gate: tl.tensor,
    grad: tl.tensor,
    partials: tl.tensor,
    saved: tl.tensor,
    da: tl.tensor,
    db: tl.tensor,
    dgate: tl.tensor,
    eps: tl.tensor,
    rows: tl.tensor,
    length: tl.tensor,
    inner: tl.tensor,
    chunks: tl.tensor,
    tiles: tl.tensor,
    ahead: tl.tensor,
    places: tl.tuple,
    A: tl.constexpr,
    B: tl.constexpr,
    GATE: tl.constexpr,
    CLAMP: tl.constexpr,
    WALK: tl.constexpr,
    TILING: tl.constexpr,
    DOUBLE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """A "row" operand's gradient is (rows, chunks), and a "column" operand's is (splits of the rows, length)."""
    await_predecessor(DEPENDENT)
    if WALK.route == "repair":
        if tl.load(partials) == -1:
            return
    if WALK.route == "whole":
        chunks = 1
    sizes, chunk, split = (rows, length, inner), program(TILING.int64) % chunks, program(TILING.int64) // chunks
    column = chunk * TILING.columns + tl.arange(0, TILING.columns)[None, :]
    sum_a = zeros(TILING.rows, TILING.columns if A == "column" else 1, DOUBLE)
    sum_b = zeros(TILING.rows, TILING.columns if B == "column" else 1, DOUBLE)
    sum_gate = zeros(TILING.rows, TILING.columns if GATE == "column" else 1, DOUBLE)
    splits = tl.num_programs(0) // chunks
    elements = length * TILING.vector if TILING.layout == "rows" else length
    if WALK.prefetches:
        later = later_range(split + ahead, chunk * TILING.columns, rows, elements, TILING.rows, TILING.columns)
        fetch_ahead(a, later, A)
        fetch_ahead(b, later, B)
        fetch_ahead(gate, later, GATE)
        fetch_ahead(grad, later, "full")
    for turn in range(tl.cdiv(tiles - split, splits) if WALK.loops else 1):
        row = (split + turn * splits) * TILING.rows + tl.arange(0, TILING.rows)[:, None]
        part = middle(row, column, sizes, TILING)
        dy = load(grad, part.offsets, part.mask, DOUBLE)
        v, weight, difference = _blend(a, b, gate, places, part, A, B, GATE, DOUBLE)
        if TILING.layout == "ragged":
            rim = edges(row, chunk, sizes, TILING.vector)
            rim_dy = load(grad, rim.offsets, rim.mask, DOUBLE)
            rim_v, rim_weight, rim_difference = _blend(a, b, gate, places, rim, A, B, GATE, DOUBLE)
        if saved is not None:
            squares = load(saved, row, part.row_exists, DOUBLE)
        elif TILING.layout == "ragged":
            squares = _sum(v * v) + _sum(rim_v * rim_v)
        else:
            squares = _sum(v * v)
        dot = _sum(dy * v)
        if TILING.layout == "ragged":
            dot += _sum(rim_dy * rim_v)
        dot = _row_sum(dot, partials, part, chunk, chunks, WALK, DOUBLE)
        inverse = _inverse_norm(squares, scalar(eps, DOUBLE), CLAMP)
        projection = dot * inverse * inverse
        if CLAMP:  # A clamped norm is a constant.
            projection = tl.where(_sqrt(squares) < scalar(eps, DOUBLE), 0, projection)

        if WALK.rereads:
            dy = load(grad, part.offsets, part.mask, DOUBLE, True)
            v, weight, difference = _blend(a, b, gate, places, part, A, B, GATE, DOUBLE, True)
        dv = (dy - v * projection) * inverse
        sum_a = _emit(da, dv * weight, sum_a, part, A)
        sum_b = _emit(db, dv * (1 - weight), sum_b, part, B)
        sum_gate = _emit(dgate, dv * difference, sum_gate, part, GATE)
        if TILING.layout == "ragged":
            rim_dv = (rim_dy - rim_v * projection) * inverse
            sum_a = _emit(da, rim_dv * rim_weight, sum_a, rim, A)
            sum_b = _emit(db, rim_dv * (1 - rim_weight), sum_b, rim, B)
            sum_gate = _emit(dgate, rim_dv * rim_difference, sum_gate, rim, GATE)
        sum_a = _end_of_rows(da, sum_a, part, chunk, chunks, A)
        sum_b = _end_of_rows(db, sum_b, part, chunk, chunks, B)
        sum_gate = _end_of_rows(dgate, sum_gate, part, chunk, chunks, GATE)

    _end_of_program(da, sum_a, split, column, elements, A)
    _end_of_program(db, sum_b, split, column, elements, B)
    _end_of_program(dgate, sum_gate, split, column, elements, GATE)
