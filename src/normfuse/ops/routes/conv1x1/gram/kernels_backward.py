"""The Gram route's backward pass. With `dz` the gradient before the activation, `a` the scale and M rows:

    s = colsum(dz)    H = dzᵀ x − s μᵀ    dγ = invstd · rowsum(W ∘ H)    b = −a · invstd · dγ / M
    dW = diag(a) H + M diag(b) W S        A = diag(a) W    B = Wᵀ diag(b) W    dx = dz A + x B − (s / M) A − μ B

The two terms of `dW` nearly cancel where the gradient follows the output. So `b` takes its variance from the same
`W S` as `dW`, and for the channels that forward flagged, H and `W S` are summed again from centred data.

`scratch` holds the rows `s / M`, `M b` and each channel's largest weight; then two rows of units, the constant row of
`dx` in parts, the partial sums of H, and those of `W S`.
"""

import triton
import triton.language as tl

from normfuse.ops.routes.conv1x1.gram.kernels import recentre_flags
from normfuse.ops.routes.conv1x1.kernels_tiles import (
    add_product,
    input_tile,
    kept,
    load_mask_bits,
    scale_and_shift,
    slice_tile,
    tile,
)
from normfuse.ops.shared.kernels import INTERPRETED, at_least, await_predecessor, load, store, strided, zeros
from normfuse.ops.shared.kernels_activations import gradient, masked_gradient
from normfuse.ops.shared.kernels_products import across, down, operand

PARTS = tl.constexpr(8)
"""The most blocks that B has along a side."""
PAD = tl.constexpr(8)
"""A partial sum is a row of `dzᵀ x`, then `s`, padded to keep rows aligned."""


def scratch_size(k: int, n: int, splits: int) -> int:
    return 3 * n + (2 + PARTS.value) * k + 2 * n * splits * (k + PAD.value)


@triton.jit
def _partials(scratch: tl.tensor, K: tl.constexpr, N: tl.constexpr) -> tl.tensor:
    return scratch + 3 * N + (2 + PARTS) * K


@triton.jit
def _split(value: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    """`value` rounded, and what that leaves. Together they hold the difference of any two float16 numbers."""
    high = operand(tl.clamp(value, -65504.0, 65504.0) if DTYPE.is_fp16() else value, DTYPE)
    return high, operand(value - high.to(tl.float32), DTYPE)


@triton.jit
def _pivot(table: tl.tensor, column: tl.tensor, K: tl.constexpr, N: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """`μ` rounded to the dtype of `x`, so that subtracting it loses nothing."""
    return operand(load(table + 4 * N, column, column < K, False), DTYPE).to(tl.float32)


@triton.jit
def _dz(
    grad: tl.tensor,
    fork_grad: tl.tensor,
    residual: tl.tensor,
    mask_bits: tl.tensor,
    product: tl.tuple,
    slope: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    head: tl.tensor,
    N: tl.constexpr,
    PITCH: tl.constexpr,
    FORK_PITCH: tl.constexpr,
    BLOCK_N: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> tl.tensor:
    """A tile of `dz`. Only a smooth activation needs `product`, from which it computes its input again."""
    DTYPE: tl.constexpr = grad.dtype.element_ty
    channel = across(head, BLOCK_N)
    dz = slice_tile(grad, row, rows, channel, N, PITCH)
    if fork_grad is not None:
        dz = operand(dz + slice_tile(fork_grad, row, rows, channel, N, FORK_PITCH), DTYPE)
    if mask_bits is not None:
        dz = operand(
            masked_gradient(dz, load_mask_bits(mask_bits, row, rows, head, N, BLOCK_N), slope, ACTIVATION), DTYPE
        )
    elif ACTIVATION is not None:
        source, w, scale, shift = product
        z = tl.fma(tl.dot(source, tl.trans(w)), scale, shift)
        if residual is not None:
            z += tile(residual, row, rows, channel, N).to(tl.float32)
        dz = operand(gradient(dz.to(tl.float32), z, slope, ACTIVATION), DTYPE)
    return dz


@triton.jit(do_not_specialize=["rows", "pixels", "splits"])
def sums_kernel(
    grad: tl.tensor,
    fork_grad: tl.tensor,
    x: tl.tensor,
    conv_weight: tl.tensor,
    table: tl.tensor,
    residual: tl.tensor,
    mask_bits: tl.tensor,
    stored_dz: tl.tensor,
    scratch: tl.tensor,
    drop_scale: tl.tensor,
    slope: tl.tensor,
    rows: tl.tensor,
    pixels: tl.tensor,
    splits: tl.tensor,
    index_map: tl.tuple,
    K: tl.constexpr,
    N: tl.constexpr,
    PITCH: tl.constexpr,
    FORK_PITCH: tl.constexpr,
    TRAINING: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    CENTRED: tl.constexpr,
    STAGES: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """CENTRED has the rows, columns and stages of the tiles in which flagged channels are summed again."""
    DTYPE: tl.constexpr = x.dtype.element_ty
    BLOCKS: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    ROWS: tl.constexpr = 128 if INTERPRETED else CENTRED.rows  # The interpreter's time goes by the number of tiles.
    CHUNK: tl.constexpr = CENTRED.k
    head, split = tl.program_id(0) % BLOCKS * BLOCK_N, tl.program_id(0) // BLOCKS
    channel, line, column = across(head, BLOCK_N), down(head, BLOCK_N), across(0, BLOCK_K)
    await_predecessor(DEPENDENT)
    w = tile(conv_weight, line, N, column, K)
    scale, shift = scale_and_shift(table, channel, N)
    products, sums = zeros(BLOCK_N, BLOCK_K, False), zeros(BLOCK_N, 16, False)
    ones = operand(tl.full((BLOCK_ROWS, 16), 1, tl.float32), DTYPE)
    for first in tl.range(split * BLOCK_ROWS, rows, splits * BLOCK_ROWS, num_stages=STAGES):
        row = down(first, BLOCK_ROWS)
        source = input_tile(x, row, rows, index_map, column, K)
        dz = _dz(
            grad, fork_grad, residual, mask_bits, (source, w, scale, shift), slope, row, rows,
            head, N, PITCH, FORK_PITCH, BLOCK_N, ACTIVATION,
        )  # fmt: skip
        if stored_dz is not None:
            store(stored_dz, row * N + channel, dz, (row < rows) & (channel < N))
        dz = kept(dz, drop_scale, row, rows, pixels)
        products, sums = add_product(products, tl.trans(dz), source), add_product(sums, tl.trans(dz), ones)
    flagged = load(recentre_flags(table, K, N), line, line < N, False) != 0 if TRAINING else line < 0
    partials, start = _partials(scratch, K, N), (line * splits + split) * (K + PAD)
    store(partials, start + column, products, (line < N) & ~flagged & (column < K))
    store(partials + K, start, tl.sum(sums, 1, keep_dims=True) / 16, line < N)
    if TRAINING:
        if tl.max(flagged.to(tl.int32)) != 0:
            # `dzᵀ (x − pivot)`, then `ŷᵀ (x − pivot)`.
            # These are loaded again, so that the loop above need not hold them.
            w = tile(conv_weight, line, N, column, K)
            scale, shift = scale_and_shift(table, channel, N)
            for turn in tl.static_range(2):
                for edge in range(0, K, CHUNK):
                    some = across(edge, CHUNK)
                    total, pivot = zeros(BLOCK_N, CHUNK, False), _pivot(table, some, K, N, DTYPE)
                    for first in tl.range(split * ROWS, rows, splits * ROWS, num_stages=CENTRED.stages):
                        row = down(first, ROWS)
                        centred = tl.where(row < rows, input_tile(x, row, rows, index_map, some, K) - pivot, 0)
                        high, low = _split(centred, DTYPE)
                        source = input_tile(x, row, rows, index_map, column, K)
                        if turn == 0:
                            left = tl.trans(kept(_dz(
                                grad, fork_grad, residual, mask_bits, (source, w, scale, shift), slope, row, rows,
                                head, N, PITCH, FORK_PITCH, BLOCK_N, ACTIVATION,
                            ), drop_scale, row, rows, pixels))  # fmt: skip
                            small = tl.dot(left, low)
                        else:
                            y = tl.dot(w, tl.trans(source)) - load(table, line, line < N, False)
                            left, rest = _split(y * load(table + N, line, line < N, False), DTYPE)
                            small = tl.dot(left, low, tl.dot(rest, high))
                        total += tl.dot(left, high, small)
                    store(partials + turn * N * splits * (K + PAD), start + some, total, flagged & (some < K))


@triton.jit(do_not_specialize=["rows", "splits"])
def parameters_kernel(
    scratch: tl.tensor,
    conv_weight: tl.tensor,
    table: tl.tensor,
    dconv_weight: tl.tensor,
    dconv_bias: tl.tensor,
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
    h, s, w = tl.sum(products, 0), tl.sum(sums), load(conv_weight, channel * K + column, live, False)
    invstd, scale = tl.load(table + N + channel), tl.load(table + 2 * N + channel)
    if TRAINING:
        centre = load(table + 4 * N, column, live, True) + load(table + 4 * N + K + N * K, column, live, True)
        covariance = load(table + 4 * N + K, channel * K + column, live, False)
        eps = tl.load(recentre_flags(table, K, N) + N)
        if tl.load(recentre_flags(table, K, N) + channel) != 0:
            centre -= _pivot(table, column, K, N, conv_weight.dtype.element_ty)
            again = zeros(DEPTH // 4, BLOCK_K, True)
            for first in range(0, splits, DEPTH // 4):
                few = down(first, DEPTH // 4)
                offsets = (N * splits + few) * (K + PAD) + column[None, :]
                again += load(partials, offsets, (few < splits) & live[None, :], True)
            covariance = (tl.sum(again, 0) / rows / invstd).to(tl.float32)
        h -= s * centre
    h, s = h.to(tl.float32), s.to(tl.float32)
    if TRAINING:
        along = tl.sum(w * h)
        dgamma, pull = invstd * along, -scale * (along / (at_least(tl.sum(w * covariance), 0) + eps))
        dw = scale * h + pull * covariance
        store(scratch, channel, tl.div_rn(s, rows.to(tl.float32)), None)
        store(scratch + N, channel, pull, None)
    else:
        dgamma, dw = invstd * (tl.sum(w * h) - s * tl.load(table + channel)), scale * h
    store(scratch + 2 * N, channel, tl.max(tl.abs(w)), None)
    if dconv_weight is not None:
        store(dconv_weight, channel * STEP_N + column * STEP_K, dw, live)
    if dconv_bias is not None:  # In training the mean takes the product's bias away again.
        store(dconv_bias, channel, scale * s * (0 if TRAINING else 1), None)
    if dweight is not None:
        store(dweight, channel, dgamma, None)
    if dbias is not None:
        store(dbias, channel, s, None)


@triton.jit
def _unit(sizes: tl.tensor) -> tl.tensor:
    """What to divide each column by, so that values up to its largest size make the most of float16's range."""
    return at_least(tl.max(sizes, 0, keep_dims=True), 1e-30) / 32768


@triton.jit
def _units(
    scratch: tl.tensor,
    conv_weight: tl.tensor,
    table: tl.tensor,
    column: tl.tensor,
    rows: tl.tensor,
    K: tl.constexpr,
    N: tl.constexpr,
    TRAINING: tl.constexpr,
) -> tl.tuple:
    """For each column of A, of `diag(b) W` and of B. Input channels may differ in scale by most of float16's range."""
    a = zeros(128, column.shape[1], False)
    terms, bound = a, a
    for first in tl.range(0, N, 128, num_stages=2):
        channel = down(first, 128)
        w, live = tile(conv_weight, channel, N, column, K).to(tl.float32), channel < N
        a = tl.maximum(a, tl.abs(w * load(table + 2 * N, channel, live, False)))
        if TRAINING:
            term = tl.abs(w * (load(scratch + N, channel, live, False) / rows))
            terms, bound = tl.maximum(terms, term), bound + term * load(scratch + 2 * N, channel, live, False)
    return _unit(a), _unit(terms), _unit(tl.sum(bound, 0, keep_dims=True))


@triton.jit(do_not_specialize=["rows"])
def factors_kernel(
    scratch: tl.tensor,
    conv_weight: tl.tensor,
    table: tl.tensor,
    factors: tl.tensor,
    rows: tl.tensor,
    K: tl.constexpr,
    N: tl.constexpr,
    TRAINING: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """Stores A, and in training B as two matrices that add up to it, because `x B` may cancel."""
    DTYPE: tl.constexpr = factors.dtype.element_ty
    BLOCKS: tl.constexpr = (K + BLOCK - 1) // BLOCK
    part = tl.program_id(0) // BLOCKS
    column, line = across(tl.program_id(0) % BLOCKS * BLOCK, BLOCK), down(part * BLOCK, BLOCK)
    await_predecessor(DEPENDENT)
    if DTYPE.is_fp16():
        a_unit, term_unit, b_unit = _units(scratch, conv_weight, table, column, rows, K, N, TRAINING)
        store(scratch + 3 * N, column, a_unit, (column < K) & (part == 0))
        store(scratch + 3 * N + K, column, b_unit / a_unit, (column < K) & (part == 0))
    else:  # bfloat16 has the range of float32.
        a_unit, term_unit, b_unit = 1.0, 1.0, 1.0
    total, constant = zeros(BLOCK, BLOCK, False), zeros(128, BLOCK, False)
    for first in tl.range(0, N, 128, num_stages=4):
        channel = down(first, 128)
        w, live = tile(conv_weight, channel, N, column, K).to(tl.float32), channel < N
        a = operand(w * load(table + 2 * N, channel, live, False) * (1 / a_unit), DTYPE)
        store(factors, channel * K + column, a, live & (column < K) & (part == 0))
        if TRAINING:
            constant += a.to(tl.float32) * load(scratch, channel, live, False)
            high, low = _split(w * (load(scratch + N, channel, live, False) / rows) * (1 / term_unit), DTYPE)
            left = tl.trans(tile(conv_weight, channel, N, across(part * BLOCK, BLOCK), K))
            total += tl.dot(left, high, tl.dot(left, low))
    if TRAINING:
        b_high, b_low = _split(total * (term_unit / b_unit), DTYPE)
        store(factors + N * K, line * K + column, b_high, (line < K) & (column < K))
        store(factors + (N + K) * K, line * K + column, b_low, (line < K) & (column < K))
        # Taken from A and B as they were rounded, so that dx sums to zero.
        pulled = load(table + 4 * N, line, line < K, False) * (b_high.to(tl.float32) + b_low.to(tl.float32))
        row = tl.sum(pulled, 0, keep_dims=True) * (b_unit / a_unit)
        row += tl.where(part == 0, tl.sum(constant, 0, keep_dims=True), 0)
        store(scratch + 3 * N + 2 * K, part * K + column, row, column < K)


@triton.jit(do_not_specialize=["rows", "pixels"])
def input_gradient_kernel(
    grad: tl.tensor,
    mask_bits: tl.tensor,
    x: tl.tensor,
    scratch: tl.tensor,
    factors: tl.tensor,
    dx: tl.tensor,
    drop_scale: tl.tensor,
    slope: tl.tensor,
    rows: tl.tensor,
    pixels: tl.tensor,
    index_map: tl.tuple,
    K: tl.constexpr,
    N: tl.constexpr,
    PITCH: tl.constexpr,
    TRAINING: tl.constexpr,
    ACTIVATION: tl.constexpr,
    USED_PARTS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """`grad` is `dz` itself unless there are `mask_bits`."""
    DTYPE: tl.constexpr = x.dtype.element_ty
    CHUNK: tl.constexpr = BLOCK_K if BLOCK_K <= 64 else 32
    row, column = down((tl.num_programs(0) - 1 - tl.program_id(0)) * BLOCK_ROWS, BLOCK_ROWS), across(0, BLOCK_K)
    total = zeros(BLOCK_ROWS, BLOCK_K, False)
    await_predecessor(DEPENDENT)
    if TRAINING:
        for first in tl.range(0, K, CHUNK, num_stages=STAGES):
            source = input_tile(x, row, rows, index_map, across(first, CHUNK), K)
            total = tl.dot(source, tile(factors + (N + K) * K, down(first, CHUNK), K, column, K), total)
            total = tl.dot(source, tile(factors + N * K, down(first, CHUNK), K, column, K), total)
        constant = zeros(1, BLOCK_K, False)
        for part in tl.static_range(USED_PARTS):
            constant += load(scratch + 3 * N + (2 + part) * K, column, column < K, False)
        if DTYPE.is_fp16():
            total *= load(scratch + 3 * N + K, column, column < K, False)
        total -= constant
    for first in tl.range(0, N, BLOCK_N, num_stages=STAGES):
        channel = across(first, BLOCK_N)
        dz = slice_tile(grad, row, rows, channel, N, PITCH)
        if mask_bits is not None:
            dz = operand(
                masked_gradient(dz, load_mask_bits(mask_bits, row, rows, first, N, BLOCK_N), slope, ACTIVATION), DTYPE
            )
        total = tl.dot(
            kept(dz, drop_scale, row, rows, pixels), tile(factors, down(first, BLOCK_N), N, column, K), total
        )
    if DTYPE.is_fp16():
        total *= load(scratch + 3 * N, column, column < K, False)
    store(dx, strided(row, index_map) * K + column, total, (row < rows) & (column < K))
