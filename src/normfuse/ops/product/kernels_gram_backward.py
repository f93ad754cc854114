"""The Gram route's backward pass. With `dz` the gradient before the activation, `a` the scale and M rows:

    s = colsum(dz)    H = dzᵀ x − s μᵀ    dγ = invstd · rowsum(W ∘ H)    b = −a · invstd · dγ / M
    dW = diag(a) H + M diag(b) W S        A = diag(a) W    B = Wᵀ diag(b) W    dx = dz A + x B − (s / M) A − μ B

`scratch` holds the rows `s / M`, `b` and each channel's largest weight; then two units, the constant row of `dx` in
parts, and the partial sums.
"""

import triton
import triton.language as tl

from normfuse.ops.activations.kernels import gated_gradient, gradient
from normfuse.ops.product.kernels_tiles import (
    across,
    add_product,
    down,
    input_tile,
    load_gates,
    operand,
    scale_and_shift,
    tile,
)
from normfuse.ops.shared.kernels import at_least, await_predecessor, load, store, strided, zeros

PARTS = tl.constexpr(8)
"""The most blocks that B has along a side."""
PAD = tl.constexpr(8)
"""A partial sum is a row of `dzᵀ x`, then `s`, padded to keep rows aligned."""


@triton.jit
def _partials(scratch: tl.tensor, K: tl.constexpr, N: tl.constexpr) -> tl.tensor:
    return scratch + 3 * N + PAD + PARTS * K


@triton.jit(do_not_specialize=["rows", "splits"])
def sums_kernel(
    grad: tl.tensor,
    fork_grad: tl.tensor,
    x: tl.tensor,
    matrix: tl.tensor,
    table: tl.tensor,
    residual: tl.tensor,
    gates: tl.tensor,
    stored_dz: tl.tensor,
    scratch: tl.tensor,
    slope: tl.tensor,
    rows: tl.tensor,
    splits: tl.tensor,
    walk: tl.tuple,
    K: tl.constexpr,
    N: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = x.dtype.element_ty
    BLOCKS: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    SMOOTH: tl.constexpr = ACTIVATION is not None and gates is None
    head, split = tl.program_id(0) % BLOCKS * BLOCK_N, tl.program_id(0) // BLOCKS
    channel, line, column = across(head, BLOCK_N), down(head, BLOCK_N), across(0, BLOCK_K)
    await_predecessor(DEPENDENT)
    if SMOOTH:
        w = tile(matrix, line, N, column, K)
        scale, shift = scale_and_shift(table, channel, N)
    products, sums = zeros(BLOCK_N, BLOCK_K, False), zeros(BLOCK_N, 16, False)
    ones = operand(tl.full((BLOCK_ROWS, 16), 1, tl.float32), DTYPE)
    for first in tl.range(split * BLOCK_ROWS, rows, splits * BLOCK_ROWS, num_stages=STAGES):
        row = down(first, BLOCK_ROWS)
        source, dz = input_tile(x, row, rows, walk, column, K), tile(grad, row, rows, channel, N)
        if fork_grad is not None:
            dz = operand(dz + tile(fork_grad, row, rows, channel, N), DTYPE)
        if SMOOTH:
            z = tl.fma(tl.dot(source, tl.trans(w)), scale, shift)
            if residual is not None:
                z += tile(residual, row, rows, channel, N).to(tl.float32)
            dz = operand(gradient(dz.to(tl.float32), z, slope, ACTIVATION), DTYPE)
        elif gates is not None:
            dz = operand(gated_gradient(dz, load_gates(gates, row, rows, head, N, BLOCK_N), slope, ACTIVATION), DTYPE)
        if stored_dz is not None:
            store(stored_dz, row * N + channel, dz, (row < rows) & (channel < N))
        products, sums = add_product(products, tl.trans(dz), source), add_product(sums, tl.trans(dz), ones)
    partials, start = _partials(scratch, K, N), (line * splits + split) * (K + PAD)
    store(partials, start + column, products, (line < N) & (column < K))
    store(partials + K, start, tl.sum(sums, 1, keep_dims=True) / 16, line < N)


@triton.jit(do_not_specialize=["rows", "splits"])
def parameters_kernel(
    scratch: tl.tensor,
    matrix: tl.tensor,
    table: tl.tensor,
    dmatrix: tl.tensor,
    doffset: tl.tensor,
    dweight: tl.tensor,
    dbias: tl.tensor,
    rows: tl.tensor,
    splits: tl.tensor,
    K: tl.constexpr,
    N: tl.constexpr,
    STEP_N: tl.constexpr,
    STEP_K: tl.constexpr,
    TRAINING: tl.constexpr,
    BLOCK_K: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """A program finishes one channel."""
    DEPTH: tl.constexpr = 4096 // BLOCK_K
    channel, column = tl.program_id(0), tl.arange(0, BLOCK_K)
    live, partials = column < K, _partials(scratch, K, N) + channel * splits * (K + PAD)
    products, sums = zeros(DEPTH, BLOCK_K, True), zeros(DEPTH, 1, True)
    await_predecessor(DEPENDENT)
    for first in range(0, splits, DEPTH):
        split = down(first, DEPTH)
        products += load(partials, split * (K + PAD) + column[None, :], (split < splits) & live[None, :], True)
        sums += load(partials + K, split * (K + PAD), split < splits, True)
    h, s, w = tl.sum(products, 0), tl.sum(sums), load(matrix, channel * K + column, live, False)
    invstd, scale = tl.load(table + N + channel), tl.load(table + 2 * N + channel)
    if TRAINING:
        h -= s * (load(table + 4 * N, column, live, True) + load(table + 4 * N + K + N * K, column, live, True))
    h, s = h.to(tl.float32), s.to(tl.float32)
    if TRAINING:
        dgamma = invstd * tl.sum(w * h)
        pull = -scale * invstd * dgamma
        dw = scale * h + pull * load(table + 4 * N + K, channel * K + column, live, False)
        store(scratch, channel, tl.div_rn(s, rows.to(tl.float32)), None)
        store(scratch + N, channel, pull / rows, None)
    else:
        dgamma, dw = invstd * (tl.sum(w * h) - s * tl.load(table + channel)), scale * h
    store(scratch + 2 * N, channel, tl.max(tl.abs(w)), None)
    if dmatrix is not None:
        store(dmatrix, channel * STEP_N + column * STEP_K, dw, live)
    if doffset is not None:  # In training the mean takes the product's bias away again.
        store(doffset, channel, scale * s * (0 if TRAINING else 1), None)
    if dweight is not None:
        store(dweight, channel, dgamma, None)
    if dbias is not None:
        store(dbias, channel, s, None)


@triton.jit
def _unit(largest: tl.tensor) -> tl.tensor:
    """What to divide by, so that values up to `largest` make the most of float16's range."""
    return at_least(largest, 1e-30) / 32768


@triton.jit
def _split(value: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    """`value` rounded, and what that leaves."""
    high = operand(value, DTYPE)
    return high, operand(value - high.to(tl.float32), DTYPE)


@triton.jit
def factors_kernel(
    scratch: tl.tensor,
    matrix: tl.tensor,
    table: tl.tensor,
    factors: tl.tensor,
    K: tl.constexpr,
    N: tl.constexpr,
    TRAINING: tl.constexpr,
    BLOCK: tl.constexpr,
    ALL_N: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """Stores A, and in training B as two matrices that add up to it, because `x B` may cancel."""
    DTYPE: tl.constexpr = factors.dtype.element_ty
    BLOCKS: tl.constexpr = (K + BLOCK - 1) // BLOCK
    part, everyone = tl.program_id(0) // BLOCKS, tl.arange(0, ALL_N)
    column, line = across(tl.program_id(0) % BLOCKS * BLOCK, BLOCK), down(part * BLOCK, BLOCK)
    await_predecessor(DEPENDENT)
    largest = load(scratch + 2 * N, everyone, everyone < N, False)
    a_unit = _unit(tl.max(tl.abs(load(table + 2 * N, everyone, everyone < N, False)) * largest))
    if TRAINING:
        terms = tl.abs(load(scratch + N, everyone, everyone < N, False)) * largest
        term_unit, b_unit = _unit(tl.max(terms)), _unit(tl.sum(terms * largest))
    total, constant = zeros(BLOCK, BLOCK, False), zeros(128, BLOCK, False)
    for first in tl.range(0, N, 128, num_stages=4):
        channel = down(first, 128)
        w, live = tile(matrix, channel, N, column, K).to(tl.float32), channel < N
        a = operand(w * (load(table + 2 * N, channel, live, False) / a_unit), DTYPE)
        store(factors, channel * K + column, a, live & (column < K) & (part == 0))
        if TRAINING:
            constant += a.to(tl.float32) * load(scratch, channel, live, False)
            high, low = _split(w * (load(scratch + N, channel, live, False) / term_unit), DTYPE)
            left = tl.trans(tile(matrix, channel, N, across(part * BLOCK, BLOCK), K))
            total += tl.dot(left, high, tl.dot(left, low))
    if tl.program_id(0) == 0:
        tl.store(scratch + 3 * N, a_unit)
        if TRAINING:
            tl.store(scratch + 3 * N + 1, b_unit / a_unit)
    if TRAINING:
        b_high, b_low = _split(total * (term_unit / b_unit), DTYPE)
        store(factors + N * K, line * K + column, b_high, (line < K) & (column < K))
        store(factors + (N + K) * K, line * K + column, b_low, (line < K) & (column < K))
        # Taken from A and B as they were rounded, so that dx sums to zero.
        pulled = load(table + 4 * N, line, line < K, False) * (b_high.to(tl.float32) + b_low.to(tl.float32))
        row = tl.sum(pulled, 0, keep_dims=True) * (b_unit / a_unit)
        row += tl.where(part == 0, tl.sum(constant, 0, keep_dims=True), 0)
        store(scratch + 3 * N + PAD, part * K + column, row, column < K)


@triton.jit(do_not_specialize=["rows"])
def input_gradient_kernel(
    grad: tl.tensor,
    gates: tl.tensor,
    x: tl.tensor,
    scratch: tl.tensor,
    factors: tl.tensor,
    dx: tl.tensor,
    slope: tl.tensor,
    rows: tl.tensor,
    walk: tl.tuple,
    K: tl.constexpr,
    N: tl.constexpr,
    TRAINING: tl.constexpr,
    ACTIVATION: tl.constexpr,
    USED_PARTS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """`grad` is `dz` itself unless there are `gates`."""
    DTYPE: tl.constexpr = x.dtype.element_ty
    CHUNK: tl.constexpr = BLOCK_K if BLOCK_K <= 64 else 32
    row, column = down((tl.num_programs(0) - 1 - tl.program_id(0)) * BLOCK_ROWS, BLOCK_ROWS), across(0, BLOCK_K)
    total = zeros(BLOCK_ROWS, BLOCK_K, False)
    await_predecessor(DEPENDENT)
    if TRAINING:
        for first in tl.range(0, K, CHUNK, num_stages=STAGES):
            source = input_tile(x, row, rows, walk, across(first, CHUNK), K)
            total = tl.dot(source, tile(factors + (N + K) * K, down(first, CHUNK), K, column, K), total)
            total = tl.dot(source, tile(factors + N * K, down(first, CHUNK), K, column, K), total)
        constant = zeros(1, BLOCK_K, False)
        for part in tl.static_range(USED_PARTS):
            constant += load(scratch + 3 * N + PAD + part * K, column, column < K, False)
        total = total * tl.load(scratch + 3 * N + 1) - constant
    for first in tl.range(0, N, BLOCK_N, num_stages=STAGES):
        channel = across(first, BLOCK_N)
        dz = tile(grad, row, rows, channel, N)
        if gates is not None:
            dz = operand(gated_gradient(dz, load_gates(gates, row, rows, first, N, BLOCK_N), slope, ACTIVATION), DTYPE)
        total = tl.dot(dz, tile(factors, down(first, BLOCK_N), N, column, K), total)
    store(dx, strided(row, walk) * K + column, total * tl.load(scratch + 3 * N), (row < rows) & (column < K))
