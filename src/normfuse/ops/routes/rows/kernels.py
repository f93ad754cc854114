"""The kernels of chains along rows. A tile is a few rows, and a program keeps to one block of columns.

    sum = stream + x * branch_scale * drop_scale
    out = activation(norm(sum) * weight + bias)

A norm's row usually fits one block. If not, a first launch with PHASE "reduce" leaves each block's sums in `partials`,
and a second with PHASE "apply" merges them.
"""

import triton
import triton.language as tl

from normfuse.ops.shared.kernels import (
    add_up,
    await_predecessor,
    inverse_sqrt,
    load,
    narrow,
    program,
    scalar,
    store,
    widen,
    zeros,
)
from normfuse.ops.shared.kernels_activations import activate, gradient

SUMS = tl.constexpr(4)
"""A program's column sums: for the weight, the bias, the branch's scale and the held bias."""


@triton.jit
def _place(splits: tl.tensor, COLUMNS: tl.constexpr, BLOCK: tl.constexpr, INT64: tl.constexpr) -> "tl.tuple":
    """`splits` programs take turns on the tiles of a group of rows. A group is one sample, or else all rows."""
    BLOCKS: tl.constexpr = (COLUMNS + BLOCK - 1) // BLOCK
    walker, block = program(INT64) // BLOCKS, program(INT64) % BLOCKS
    columns = tl.arange(0, BLOCK)[None, :]
    if BLOCKS > 1:
        columns = columns + block * BLOCK
    return walker // splits, walker % splits, block, columns


@triton.jit
def _offsets(rows: tl.tensor, columns: tl.tensor, COLUMNS: tl.constexpr, VECTOR: tl.constexpr) -> tl.tensor:
    """All tensors take vectors of one length, or Triton would pass values between threads to store the widest."""
    return tl.max_contiguous(rows * COLUMNS + columns, (1, VECTOR))


@triton.jit
def _vector(
    pointer: tl.tensor, group: tl.tensor, columns: tl.tensor, COLUMNS: tl.constexpr, BY_SAMPLE: tl.constexpr,
    ROWS: tl.constexpr, VECTOR: tl.constexpr, DOUBLE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """It is loaded as a whole tile. Triton would give a single row another layout, and might impose that on all."""
    if BY_SAMPLE:
        pointer += group * COLUMNS
    return load(pointer, _offsets(tl.zeros((ROWS, 1), tl.int32), columns, COLUMNS, VECTOR), columns < COLUMNS, DOUBLE)


@triton.jit
def _rounded(value: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if DTYPE == "float16":
        value = narrow(value, tl.float16).to(value.dtype)
    elif DTYPE == "bfloat16":
        value = narrow(value, tl.bfloat16).to(value.dtype)
    return value


@triton.jit
def _row_sum(value: tl.tensor) -> tl.tensor:
    return tl.sum(value, 1)[:, None]


@triton.jit
def _moments(
    value: tl.tensor, inside: tl.tensor, count: tl.tensor, NORM: tl.constexpr, SUM_DTYPE: tl.constexpr
) -> "tl.tuple":
    """Each row's mean, the values less that, and their mean square. Values outside are zero."""
    share = 1 / count
    if NORM != "layer":
        square = _row_sum(value * value) * share
        return tl.zeros_like(square), value, square
    elif SUM_DTYPE == "float16" or SUM_DTYPE == "bfloat16":
        mean = tl.div_rn(_row_sum(value), count)  # For a constant row, this is exact.
        value = tl.where(inside, value - mean, 0)
        return mean, value, _row_sum(value * value) * share
    else:
        mean = _row_sum(value) * share
        value = tl.where(inside, value - mean, 0)
        # What the first mean's rounding left. Without it, a constant row would not become zero.
        rest, square = _row_sum(value) * share, _row_sum(value * value) * share
        return mean + rest, value - rest, tl.where(square < rest * rest, 0, square - rest * rest)


@triton.jit
def _load_partials(
    partials: tl.tensor, rows: tl.tensor, live: tl.tensor, BLOCKS: tl.constexpr, PADDED: tl.constexpr
) -> "tl.tuple":
    blocks = tl.arange(0, PADDED)[None, :]
    first, mask = partials + (rows * BLOCKS + blocks) * 2, live & (blocks < BLOCKS)
    return tl.load(first, mask, other=0), tl.load(first + 1, mask, other=0), blocks


@triton.jit
def _store_partials(
    partials: tl.tensor, rows: tl.tensor, block: tl.tensor, live: tl.tensor, one: tl.tensor, other: tl.tensor,
    BLOCKS: tl.constexpr,
) -> None:  # fmt: skip
    tl.store(partials + (rows * BLOCKS + block) * 2, one, live)
    tl.store(partials + (rows * BLOCKS + block) * 2 + 1, other, live)


@triton.jit(do_not_specialize=["group_rows", "sample_rows", "splits"])
def rows_forward_kernel(
    x: tl.tensor, stream: tl.tensor, branch_scale: tl.tensor, drop_scale: tl.tensor, weight: tl.tensor,
    bias: tl.tensor, partials: tl.tensor, table: tl.tensor, total: tl.tensor, out: tl.tensor, second: tl.tensor,
    eps: tl.tensor, slope: tl.tensor, group_rows: tl.tensor, sample_rows: tl.tensor, splits: tl.tensor,
    COLUMNS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, PADDED_BLOCKS: tl.constexpr, VECTOR: tl.constexpr,
    NORM: tl.constexpr, PHASE: tl.constexpr, ACTIVATION: tl.constexpr, SUM_DTYPE: tl.constexpr, ROUNDED: tl.constexpr,
    SCALE_BY_SAMPLE: tl.constexpr, WEIGHT_BY_SAMPLE: tl.constexpr, BIAS_BY_SAMPLE: tl.constexpr, STAGES: tl.constexpr,
    INT64: tl.constexpr, DOUBLE: tl.constexpr, DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    """`table` gets each row's mean and inverse deviation, and `total` the sum."""
    BLOCKS: tl.constexpr = (COLUMNS + BLOCK - 1) // BLOCK
    group, split, block, columns = _place(splits, COLUMNS, BLOCK, INT64)
    inside, one = columns < COLUMNS, widen(tl.full((), 1, tl.int32), DOUBLE)
    await_predecessor(DEPENDENT)
    if branch_scale is not None:
        factor = _vector(branch_scale, group, columns, COLUMNS, SCALE_BY_SAMPLE, ROWS, VECTOR, DOUBLE)
    if weight is not None:
        gain = _vector(weight, group, columns, COLUMNS, WEIGHT_BY_SAMPLE, ROWS, VECTOR, DOUBLE)
    if bias is not None:
        shift = _vector(bias, group, columns, COLUMNS, BIAS_BY_SAMPLE, ROWS, VECTOR, DOUBLE)
    for first in tl.range(split * ROWS, group_rows, splits * ROWS, num_stages=STAGES):
        rows = first + tl.arange(0, ROWS)[:, None]
        live = rows < group_rows
        rows += group * group_rows
        offsets, mask = _offsets(rows, columns, COLUMNS, VECTOR), live & inside
        value = load(x, offsets, mask, DOUBLE)
        if branch_scale is not None:
            value *= factor
        if drop_scale is not None:
            value *= load(drop_scale, rows // sample_rows, live, DOUBLE)
        if stream is not None:
            value = _rounded(value + load(stream, offsets, mask, DOUBLE), SUM_DTYPE)
        if PHASE == "reduce":
            mean, _, variance = _moments(
                value, inside, one * tl.minimum(COLUMNS - block * BLOCK, BLOCK), NORM, SUM_DTYPE
            )
            _store_partials(partials, rows, block, live, mean, variance, BLOCKS)
        else:
            if total is not None:
                store(total, offsets, value, mask)
            if NORM != "no":
                if PHASE == "apply":  # A tile is one row. Sums that are not scalars would get a layout that repeats it.
                    means, variances, blocks = _load_partials(partials, rows, live, BLOCKS, PADDED_BLOCKS)
                    shares = one * tl.minimum(tl.maximum(COLUMNS - blocks * BLOCK, 0), BLOCK) / COLUMNS
                    pivot = tl.sum(tl.where(blocks == 0, means, 0))
                    mean = pivot + tl.sum((means - pivot) * shares)
                    variance = tl.sum((variances + (means - mean) * (means - mean)) * shares)
                    value -= mean
                else:
                    mean, value, variance = _moments(value, inside, one * COLUMNS, NORM, SUM_DTYPE)
                invstd = inverse_sqrt(variance + scalar(eps, DOUBLE))
                if table is not None:
                    _store_partials(table, rows, 0, live & (block == 0), mean, invstd, 1)
                value = _rounded(value * invstd, ROUNDED)
            if weight is not None:
                value *= gain
            if bias is not None:
                value += shift
            value = activate(value, scalar(slope, DOUBLE), ACTIVATION)
            store(out, offsets, value, mask)
            if second is not None:
                store(second, offsets, value, mask)


@triton.jit(do_not_specialize=["group_rows", "sample_rows", "splits"])
def rows_backward_kernel(
    grad: tl.tensor, fork_grad: tl.tensor, sum_grad: tl.tensor, total: tl.tensor, x: tl.tensor, stream: tl.tensor,
    branch_scale: tl.tensor, drop_scale: tl.tensor, weight: tl.tensor, bias: tl.tensor, table: tl.tensor,
    partials: tl.tensor, dx: tl.tensor, dstream: tl.tensor, sums: tl.tensor, slope: tl.tensor, group_rows: tl.tensor,
    sample_rows: tl.tensor, splits: tl.tensor, COLUMNS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
    PADDED_BLOCKS: tl.constexpr, VECTOR: tl.constexpr, NORM: tl.constexpr, PHASE: tl.constexpr,
    ACTIVATION: tl.constexpr, SUM_DTYPE: tl.constexpr, ROUNDED: tl.constexpr, SCALE_BY_SAMPLE: tl.constexpr,
    WEIGHT_BY_SAMPLE: tl.constexpr, BIAS_BY_SAMPLE: tl.constexpr, DWEIGHT: tl.constexpr, DBIAS: tl.constexpr,
    DSCALE: tl.constexpr, DHELD: tl.constexpr, STAGES: tl.constexpr, INT64: tl.constexpr, DOUBLE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    """Without `total`, it computes the sum again if it needs that."""
    BLOCKS: tl.constexpr = (COLUMNS + BLOCK - 1) // BLOCK
    group, split, block, columns = _place(splits, COLUMNS, BLOCK, INT64)
    inside, share = columns < COLUMNS, widen(tl.full((), 1, tl.int32), DOUBLE) / COLUMNS
    dweight, dbias = zeros(ROWS, BLOCK, DOUBLE), zeros(ROWS, BLOCK, DOUBLE)
    dscale, dheld = zeros(ROWS, BLOCK, DOUBLE), zeros(ROWS, BLOCK, DOUBLE)
    await_predecessor(DEPENDENT)
    if branch_scale is not None:
        factor = _vector(branch_scale, group, columns, COLUMNS, SCALE_BY_SAMPLE, ROWS, VECTOR, DOUBLE)
    if weight is not None:
        gain = _vector(weight, group, columns, COLUMNS, WEIGHT_BY_SAMPLE, ROWS, VECTOR, DOUBLE)
    if bias is not None:
        shift = _vector(bias, group, columns, COLUMNS, BIAS_BY_SAMPLE, ROWS, VECTOR, DOUBLE)
    for first in tl.range(split * ROWS, group_rows, splits * ROWS, num_stages=STAGES):
        rows = first + tl.arange(0, ROWS)[:, None]
        live = rows < group_rows
        rows += group * group_rows
        offsets, mask = _offsets(rows, columns, COLUMNS, VECTOR), live & inside
        d = load(grad, offsets, mask, DOUBLE)
        if fork_grad is not None:
            d += load(fork_grad, offsets, mask, DOUBLE)
        if sum_grad is not None:
            direct = load(sum_grad, offsets, mask, DOUBLE)
        if drop_scale is not None:
            kept = load(drop_scale, rows // sample_rows, live, DOUBLE)
        if x is not None:
            branch = load(x, offsets, mask, DOUBLE)
        if NORM != "no" or ACTIVATION is not None:
            if total is not None:
                value = load(total, offsets, mask, DOUBLE)
            else:
                value = branch
                if branch_scale is not None:
                    value *= factor
                if drop_scale is not None:
                    value *= kept
                if stream is not None:
                    value = _rounded(value + load(stream, offsets, mask, DOUBLE), SUM_DTYPE)
            if NORM != "no":
                invstd = tl.load(table + rows * 2 + 1, live, other=0)
                if NORM == "layer":
                    value = tl.where(inside, value - tl.load(table + rows * 2, live, other=0), 0)
                value *= invstd
            if ACTIVATION is not None:
                z = _rounded(value, ROUNDED)
                if weight is not None:
                    z *= gain
                if bias is not None:
                    z += shift
                d = gradient(d, z, scalar(slope, DOUBLE), ACTIVATION)
        if DWEIGHT:
            dweight += d * value
        if DBIAS:
            dbias += d
        if weight is not None:
            d *= gain
        if PHASE == "reduce":
            _store_partials(partials, rows, block, live, _row_sum(d), _row_sum(d * value), BLOCKS)
        else:
            if NORM != "no":
                if PHASE == "apply":
                    plain, along, _ = _load_partials(partials, rows, live, BLOCKS, PADDED_BLOCKS)
                else:
                    plain, along = d, d * value
                if NORM == "layer":
                    d -= _row_sum(plain) * share
                d = (d - value * (_row_sum(along) * share)) * invstd
            if sum_grad is not None:
                d += direct
            if dstream is not None:
                store(dstream, offsets, d, mask)
            if drop_scale is not None:
                d *= kept
            if DSCALE:
                dscale += d * branch
            if branch_scale is not None:
                d *= factor
            if dx is not None:
                store(dx, offsets, d, mask)
            if DHELD:
                dheld += d
    if sums is not None:
        sums += (group * splits + split) * SUMS * COLUMNS + columns
        if DWEIGHT:
            tl.store(sums, tl.sum(dweight, 0)[None, :], inside)
        if DBIAS:
            tl.store(sums + COLUMNS, tl.sum(dbias, 0)[None, :], inside)
        if DSCALE:
            tl.store(sums + 2 * COLUMNS, tl.sum(dscale, 0)[None, :], inside)
        if DHELD:
            tl.store(sums + 3 * COLUMNS, tl.sum(dheld, 0)[None, :], inside)


@triton.jit
def _finish(
    sums: tl.tensor, target: tl.tensor, group: tl.tensor, groups: tl.tensor, splits: tl.tensor, columns: tl.tensor,
    BY_SAMPLE: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr, DOUBLE: tl.constexpr,
) -> None:  # fmt: skip
    PITCH: tl.constexpr = SUMS * COLUMNS
    if BY_SAMPLE:
        add_up(sums + group * splits * PITCH, splits, target + group * COLUMNS, columns, PITCH, COLUMNS, ROWS, DOUBLE)
    elif group == 0:
        add_up(sums, groups * splits, target, columns, PITCH, COLUMNS, ROWS, DOUBLE)


@triton.jit(do_not_specialize=["groups", "splits"])
def rows_parameters_kernel(
    sums: tl.tensor, dweight: tl.tensor, dbias: tl.tensor, dscale: tl.tensor, dheld: tl.tensor, groups: tl.tensor,
    splits: tl.tensor, COLUMNS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, SCALE_BY_SAMPLE: tl.constexpr,
    WEIGHT_BY_SAMPLE: tl.constexpr, BIAS_BY_SAMPLE: tl.constexpr, INT64: tl.constexpr, DOUBLE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    BLOCKS: tl.constexpr = (COLUMNS + BLOCK - 1) // BLOCK
    await_predecessor(DEPENDENT)
    for index in range(program(INT64), groups * SUMS * BLOCKS, tl.num_programs(0)):
        item = index + tl.zeros_like(program(INT64))  # In the interpreter, the index is a Python int.
        group, which = item // (SUMS * BLOCKS), item // BLOCKS % SUMS
        columns, own = item % BLOCKS * BLOCK + tl.arange(0, BLOCK)[None, :], sums + which * COLUMNS
        if dweight is not None:
            if which == 0:
                _finish(own, dweight, group, groups, splits, columns, WEIGHT_BY_SAMPLE, COLUMNS, ROWS, DOUBLE)
        if dbias is not None:
            if which == 1:
                _finish(own, dbias, group, groups, splits, columns, BIAS_BY_SAMPLE, COLUMNS, ROWS, DOUBLE)
        if dscale is not None:
            if which == 2:
                _finish(own, dscale, group, groups, splits, columns, SCALE_BY_SAMPLE, COLUMNS, ROWS, DOUBLE)
        if dheld is not None:
            if which == 3:
                _finish(own, dheld, group, groups, splits, columns, False, COLUMNS, ROWS, DOUBLE)
