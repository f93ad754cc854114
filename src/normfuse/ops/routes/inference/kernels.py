"""A 1x1 convolution with its epilogue, and the folding of a norm into a filter for cuDNN."""

import triton
import triton.language as tl

from normfuse.ops.routes.batch_norm.kernels_statistics import folded
from normfuse.ops.routes.conv1x1.kernels_tiles import tile
from normfuse.ops.shared.kernels import await_predecessor, load, narrow, store, strided, zeros
from normfuse.ops.shared.kernels_activations import activate
from normfuse.ops.shared.kernels_products import across, down, fetch, operand

_ALLOWED = tl.constexpr(2.0**-10)
"""The relative error of a folded filter: twice the most that rounding to float16 gives."""
_GEOMETRY = ["rows", "k", "n", "height", "width", "out_height", "out_width"]
_GEOMETRY += [f"{name}_{axis}" for name in ("taps", "stride", "pad", "gap") for axis in "yx"]


@triton.jit
def _finish(
    z: tl.tensor, ending: tl.tuple, row: tl.tensor, channel: tl.tensor, N: tl.constexpr, PITCH: tl.constexpr,
    ACTIVATION: tl.constexpr, residual: tl.tensor,
) -> None:  # fmt: skip
    out, rows, scale, shift, slope = ending
    z = tl.fma(z, scale, shift)
    if residual is not None:
        z += tile(residual, row, rows, channel, N).to(tl.float32)
    store(out, row * PITCH + channel, activate(z, slope, ACTIVATION), (row < rows) & (channel < N))


@triton.jit
def _gated(
    inputs: tl.tensor, gate: tl.tensor, first: tl.tensor, sizes: tl.tuple, column: tl.tensor, K: tl.constexpr,
    ONE_SAMPLE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A tile from row `first` on, times its samples' factors, and rounded as a stored product would be."""
    if gate is not None:
        rows, pixels = sizes
        row = first if ONE_SAMPLE else tl.minimum(down(first, inputs.shape[0]), rows - 1)
        factors = load(gate, row // pixels * K + column, column < K, False)
        inputs = operand(inputs.to(tl.float32) * factors, gate.dtype.element_ty)
    return inputs


@triton.jit(do_not_specialize=["rows", "pixels", "splits"])
def product_kernel(
    x: tl.tensor, gate: tl.tensor, weight: tl.tensor, bias: tl.tensor, gamma: tl.tensor, beta: tl.tensor,
    mean: tl.tensor, variance: tl.tensor, residual: tl.tensor, out: tl.tensor, eps: tl.tensor, slope: tl.tensor,
    rows: tl.tensor, pixels: tl.tensor, splits: tl.tensor, index_map: tl.tuple, K: tl.constexpr, N: tl.constexpr,
    X_PITCH: tl.constexpr, PITCH: tl.constexpr, ONE_SAMPLE: tl.constexpr, ACTIVATION: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, STAGES: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    """If a program's weights fit on chip, `splits` programs take turns at the rows. Otherwise each has one tile.

    They begin at the last rows, which are still in L2. With ONE_SAMPLE, no tile spans two samples.
    """
    BLOCKS: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    head, split = tl.program_id(0) % BLOCKS * BLOCK_N, tl.program_id(0) // BLOCKS
    channel, tiles = across(head, BLOCK_N), tl.cdiv(rows, BLOCK_ROWS)
    await_predecessor(DEPENDENT)
    if K <= BLOCK_K:
        scale, shift = folded(bias, gamma, beta, mean, variance, eps, channel, channel < N)
        column = across(0, BLOCK_K)
        w = tile(weight, down(head, BLOCK_N), N, column, K)
        for turn in tl.range(split, tiles, splits, num_stages=STAGES):
            top = (tiles - 1 - turn) * BLOCK_ROWS
            row = down(top, BLOCK_ROWS)
            inputs = fetch(x, strided(row, index_map) * X_PITCH + column, (row < rows) & (column < K))
            z = tl.dot(_gated(inputs, gate, top, (rows, pixels), column, K, ONE_SAMPLE), tl.trans(w))
            _finish(z, (out, rows, scale, shift, slope), row, channel, N, PITCH, ACTIVATION, residual)
    else:
        top = (tiles - 1 - split) * BLOCK_ROWS
        row, z = down(top, BLOCK_ROWS), zeros(BLOCK_ROWS, BLOCK_N, False)
        starts = strided(row, index_map) * X_PITCH
        for first in tl.range(0, K, BLOCK_K, num_stages=STAGES):
            column = across(first, BLOCK_K)
            inputs = fetch(x, starts + column, (row < rows) & (column < K))
            inputs = _gated(inputs, gate, top, (rows, pixels), column, K, ONE_SAMPLE)
            z = tl.dot(inputs, tl.trans(tile(weight, down(head, BLOCK_N), N, column, K)), z)
        scale, shift = folded(bias, gamma, beta, mean, variance, eps, channel, channel < N)
        _finish(z, (out, rows, scale, shift, slope), row, channel, N, PITCH, ACTIVATION, residual)


@triton.jit
def fold_kernel(
    weight: tl.tensor, bias: tl.tensor, gamma: tl.tensor, beta: tl.tensor, mean: tl.tensor, variance: tl.tensor,
    new_weight: tl.tensor, new_bias: tl.tensor, losses: tl.tensor, eps: tl.tensor, length: tl.tensor,
    BLOCK: tl.constexpr, DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    """A program scales the `length` weights of one output channel.

    `losses` gets their squared rounding errors, less what they are allowed. Only underflow and overflow exceed that.
    """
    DTYPE: tl.constexpr = new_weight.dtype.element_ty
    channel = tl.program_id(0) + tl.arange(0, 1)
    await_predecessor(DEPENDENT)
    scale, shift = folded(bias, gamma, beta, mean, variance, eps, channel, None)
    store(new_bias, channel, shift, None)
    loss = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, length, BLOCK):
        index = first + tl.arange(0, BLOCK)
        offsets = tl.program_id(0) * length + index
        exact = load(weight, offsets, index < length, False) * scale
        store(new_weight, offsets, exact, index < length)
        error = narrow(exact, DTYPE).to(tl.float32) - exact
        loss += error * error - (exact * _ALLOWED) * (exact * _ALLOWED)
    if losses is not None:
        overflows = tl.abs(narrow(shift, DTYPE).to(tl.float32)) == float("inf")
        store(losses, channel, tl.where(overflows, float("inf"), tl.sum(loss, 0)), None)


@triton.jit(do_not_specialize=_GEOMETRY)
def repair_kernel(
    losses: tl.tensor, x: tl.tensor, weight: tl.tensor, bias: tl.tensor, gamma: tl.tensor, beta: tl.tensor,
    mean: tl.tensor, variance: tl.tensor, residual: tl.tensor, out: tl.tensor, eps: tl.tensor, rows: tl.tensor,
    k: tl.tensor, n: tl.tensor, height: tl.tensor, width: tl.tensor, out_height: tl.tensor, out_width: tl.tensor,
    taps_y: tl.tensor, taps_x: tl.tensor, stride_y: tl.tensor, stride_x: tl.tensor, pad_y: tl.tensor, pad_x: tl.tensor,
    gap_y: tl.tensor, gap_x: tl.tensor, BLOCK: tl.constexpr, DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    """Ends at once, unless folding has lost digits of the filter as a whole. It then runs the chain again, slowly."""
    await_predecessor(DEPENDENT)
    total = tl.zeros((1024,), tl.float32)
    for first in range(0, n, 1024):
        total += load(losses, first + tl.arange(0, 1024), first + tl.arange(0, 1024) < n, False)
    blocks = tl.cdiv(n, BLOCK)
    tiles = tl.where(tl.sum(total, 0) > 0, tl.cdiv(rows, BLOCK) * blocks, 0)
    for number in range(tl.program_id(0), tiles, tl.num_programs(0)):
        row, channel = down(number // blocks * BLOCK, BLOCK), across(number % blocks * BLOCK, BLOCK)
        z = zeros(BLOCK, BLOCK, False)
        for tap in range(taps_y * taps_x):
            y = row // out_width % out_height * stride_y + tap // taps_x * gap_y - pad_y
            at = row % out_width * stride_x + tap % taps_x * gap_x - pad_x
            inside = (row < rows) & (y >= 0) & (y < height) & (at >= 0) & (at < width)
            pixel = (row // out_width // out_height * height + y) * width + at
            for first in range(0, k, BLOCK):
                left = fetch(x, pixel * k + across(first, BLOCK), inside & (across(first, BLOCK) < k))
                offsets = (channel * taps_y * taps_x + tap) * k + down(first, BLOCK)
                right = tl.load(weight + offsets, (channel < n) & (down(first, BLOCK) < k), other=0)
                z = tl.dot(left, operand(right, x.dtype.element_ty), z)
        scale, shift = folded(bias, gamma, beta, mean, variance, eps, channel, channel < n)
        z, exists = tl.fma(z, scale, shift), (row < rows) & (channel < n)
        if residual is not None:
            z += load(residual, row * n + channel, exists, False)
        store(out, row * n + channel, activate(z, 0.0, "relu"), exists)
