"""The route for small batches: a program holds every row of its channels.

`saved` has the rows mean and invstd, then the normalized product, then the activation's input.
"""

import triton
import triton.language as tl

from normfuse.ops.routes.batch_norm.kernels_statistics import load_bias, move_average, scaled
from normfuse.ops.routes.conv1x1.kernels_tiles import input_tile, load_conv_bias
from normfuse.ops.shared.kernels import INTERPRETED, await_predecessor, load, store, strided, zeros
from normfuse.ops.shared.kernels_activations import activate, gradient
from normfuse.ops.shared.kernels_products import across, down, fetch, operand


@triton.jit
def _thin_product(
    a: tl.tensor,
    starts: tl.tensor,
    exists: tl.tensor,
    b: tl.tensor,
    columns: tl.tensor,
    live: tl.tensor,
    DEPTH: tl.constexpr,
    STEP: tl.constexpr,
    tiles: tl.constexpr,
) -> tl.tensor:
    """Rows of `a` at `starts` times columns of `b` at `columns`, whose DEPTH elements lie STEP apart.

    The tile is too small to share among warps, so each of SPLIT groups of warps takes its own part of the depth.
    """
    DTYPE: tl.constexpr = a.dtype.element_ty
    BLOCK: tl.constexpr = tiles.depth
    SPLIT: tl.constexpr = tiles.split
    STAGES: tl.constexpr = tiles.stages
    # Three bfloat16 parts hold all 24 bits of a float32, so this keeps its precision, and is faster than "ieee".
    PRECISION: tl.constexpr = "bf16x6" if DTYPE.is_fp32() and not INTERPRETED else "ieee"
    if SPLIT == 1:
        total = zeros(starts.shape[0], columns.shape[1], False)
        left, right = across(0, BLOCK), down(0, BLOCK)
    else:
        total = tl.zeros((SPLIT, starts.shape[0], columns.shape[1]), tl.float32)
        part = tl.arange(0, SPLIT)[:, None, None] * BLOCK
        left, right = part + across(0, BLOCK)[None, :, :], part + down(0, BLOCK)[None, :, :]
    for first in tl.range(0, DEPTH, SPLIT * BLOCK, num_stages=STAGES):
        rows = fetch(a, starts + first + left, exists & (first + left < DEPTH))
        other = tl.load(b + columns + (first + right) * STEP, live & (first + right < DEPTH), other=0)
        total = tl.dot(rows, operand(other, DTYPE), total, input_precision=PRECISION)
    if SPLIT > 1:
        total = tl.sum(total, 0)
    return total


@triton.jit(do_not_specialize=["rows"])
def small_batch_forward_kernel(
    x: tl.tensor,
    conv_weight: tl.tensor,
    conv_bias: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    running_mean: tl.tensor,
    running_var: tl.tensor,
    counter: tl.tensor,
    out: tl.tensor,
    saved: tl.tensor,
    momentum: tl.tensor,
    eps: tl.tensor,
    slope: tl.tensor,
    rows: tl.tensor,
    index_map: tl.tuple,
    K: tl.constexpr,
    N: tl.constexpr,
    STEP_N: tl.constexpr,
    STEP_K: tl.constexpr,
    TRAINING: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    TILES: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    row, channel = down(0, BLOCK_ROWS), across(tl.program_id(0) * BLOCK_N, BLOCK_N)
    live, offsets, mask = channel < N, row * N + channel, (row < rows) & (channel < N)
    await_predecessor(DEPENDENT)
    added = load_conv_bias(conv_bias, channel, live, x.dtype.element_ty)
    gamma = scaled(zeros(1, BLOCK_N, False) + 1, weight, channel, live, False)
    beta = load_bias(bias, channel, live, False)
    y = _thin_product(x, strided(row, index_map) * K, row < rows, conv_weight, channel * STEP_N, live, K, STEP_K, TILES)
    if TRAINING:
        mean = tl.sum(tl.where(mask, y, 0), 0, keep_dims=True) / rows
        # A second sum recovers the bits that the first loses when the mean is large.
        rest = tl.sum(tl.where(mask, y - mean, 0), 0, keep_dims=True) / rows
        centred = tl.where(mask, y - mean - rest, 0)
        m2 = tl.sum(centred * centred, 0, keep_dims=True)
        invstd = tl.rsqrt(m2 / rows + eps)
        move_average(running_mean, mean + rest + added, momentum, channel, live, False)
        move_average(running_var, m2 / (rows - 1), momentum, channel, live, False)
    else:
        mean = load(running_mean, channel, live, False) - added
        centred, invstd = y - mean, tl.rsqrt(load(running_var, channel, live, False) + eps)
    normalized = centred * invstd
    z = normalized * gamma + beta
    if residual is not None:
        z += load(residual, offsets, mask, False)
    store(out, offsets, activate(z, slope, ACTIVATION), mask)
    if saved is not None:
        store(saved, channel, mean, live)
        store(saved + N, channel, invstd, live)
        store(saved + 3 * N, channel, beta, live)
        store(saved + 4 * N, offsets, normalized, mask)
        if ACTIVATION is not None:
            store(saved + (4 + rows) * N, offsets, z, mask)
    if counter is not None:
        if tl.program_id(0) == 0:
            tl.atomic_add(counter, 1, sem="relaxed")


@triton.jit(do_not_specialize=["rows"])
def small_batch_backward_kernel(
    grad: tl.tensor,
    fork_grad: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    saved: tl.tensor,
    dy: tl.tensor,
    dconv_weight: tl.tensor,
    dconv_bias: tl.tensor,
    dweight: tl.tensor,
    dbias: tl.tensor,
    dresidual: tl.tensor,
    slope: tl.tensor,
    rows: tl.tensor,
    index_map: tl.tuple,
    span: tl.tensor,
    K: tl.constexpr,
    N: tl.constexpr,
    STEP_N: tl.constexpr,
    STEP_K: tl.constexpr,
    TRAINING: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """Every gradient but the input's. A program writes `span` blocks of its channels' rows of `dconv_weight`."""
    BLOCKS: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    head, part = tl.program_id(0) % BLOCKS * BLOCK_N, tl.program_id(0) // BLOCKS
    row, channel = down(0, BLOCK_ROWS), across(head, BLOCK_N)
    live, offsets, mask = channel < N, row * N + channel, (row < rows) & (channel < N)
    await_predecessor(DEPENDENT)
    dz, normalized = load(grad, offsets, mask, False), load(saved + 4 * N, offsets, mask, False)
    if fork_grad is not None:
        dz += load(fork_grad, offsets, mask, False)
    if ACTIVATION is not None:
        dz = gradient(dz, load(saved + (4 + rows) * N, offsets, mask, False), slope, ACTIVATION)
    scale = scaled(load(saved + N, channel, live, False), weight, channel, live, False)
    s, dgamma = tl.sum(dz, 0, keep_dims=True), tl.sum(dz * normalized, 0, keep_dims=True)
    if TRAINING:
        before = tl.where(mask, (dz - s / rows - normalized * (dgamma / rows)) * scale, 0)
    else:
        before = dz * scale
    if part == 0:
        if dy is not None:
            store(dy, offsets, before, mask)
        if dresidual is not None:
            store(dresidual, offsets, dz, mask)
        if dconv_bias is not None:
            store(dconv_bias, channel, scale * s * (0 if TRAINING else 1), live)
        if dweight is not None:
            store(dweight, channel, dgamma, live)
        if dbias is not None:
            store(dbias, channel, s, live)
    if dconv_weight is not None:
        left, line = tl.trans(operand(before, x.dtype.element_ty)), down(head, BLOCK_N)
        for block in range(part * span, tl.minimum((part + 1) * span, tl.cdiv(K, BLOCK_K))):
            column = across(block * BLOCK_K, BLOCK_K)
            dw = tl.dot(left, input_tile(x, row, rows, index_map, column, K), input_precision="ieee")
            store(dconv_weight, line * STEP_N + column * STEP_K, dw, (line < N) & (column < K))


@triton.jit(do_not_specialize=["rows"])
def small_batch_input_gradient_kernel(
    dy: tl.tensor,
    conv_weight: tl.tensor,
    dx: tl.tensor,
    rows: tl.tensor,
    index_map: tl.tuple,
    K: tl.constexpr,
    N: tl.constexpr,
    STEP_N: tl.constexpr,
    STEP_K: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    TILES: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = (K + BLOCK_K - 1) // BLOCK_K
    row = down(tl.program_id(0) // BLOCKS * BLOCK_ROWS, BLOCK_ROWS)
    column = across(tl.program_id(0) % BLOCKS * BLOCK_K, BLOCK_K)
    await_predecessor(DEPENDENT)
    total = _thin_product(dy, row * N, row < rows, conv_weight, column * STEP_K, column < K, N, STEP_N, TILES)
    store(dx, strided(row, index_map) * K + column, total, (row < rows) & (column < K))
