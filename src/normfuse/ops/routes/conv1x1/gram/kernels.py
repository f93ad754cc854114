"""The Gram route's statistics: those of `y = x Wᵀ` from the mean `μ` and the covariance `S` of `x`.

`scratch` holds the summed moments, and then each split's: K rows of products and one of sums. They are taken about
zero, because `x` less a pivot would have to be rounded for the tensor cores, and that rounding is biased. Backward
subtracts `s μᵀ` from a sum that may nearly equal it, so splits add up in float64, and `μ` has a second row for the
digits that float32 drops.
"""

import triton
import triton.language as tl

from normfuse.ops.routes.batch_norm.kernels_statistics import load_bias, move_average, scaled
from normfuse.ops.routes.conv1x1.kernels_tiles import add_product, input_tile, load_conv_bias
from normfuse.ops.shared.kernels import at_least, await_predecessor, load, store, zeros
from normfuse.ops.shared.kernels_products import across, down, operand


@triton.jit(do_not_specialize=["rows", "splits"])
def gram_kernel(
    x: tl.tensor,
    scratch: tl.tensor,
    rows: tl.tensor,
    splits: tl.tensor,
    index_map: tl.tuple,
    K: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = (K + BLOCK_K - 1) // BLOCK_K
    block, split = tl.program_id(0) % (BLOCKS * BLOCKS), tl.program_id(0) // (BLOCKS * BLOCKS)
    left, right = across(block // BLOCKS * BLOCK_K, BLOCK_K), across(block % BLOCKS * BLOCK_K, BLOCK_K)
    await_predecessor(DEPENDENT)
    products, sums = zeros(BLOCK_K, BLOCK_K, False), zeros(BLOCK_K, 16, False)
    ones = operand(tl.full((BLOCK_ROWS, 16), 1, tl.float32), x.dtype.element_ty)
    for first in tl.range(split * BLOCK_ROWS, rows, splits * BLOCK_ROWS, num_stages=STAGES):
        row = down(first, BLOCK_ROWS)
        a = input_tile(x, row, rows, index_map, left, K)
        if BLOCKS > 1:
            products = add_product(products, tl.trans(a), input_tile(x, row, rows, index_map, right, K))
        else:
            products = add_product(products, tl.trans(a), a)
        sums = add_product(sums, tl.trans(a), ones)
    slot, line = scratch + K + (split + 1) * (K + 1) * K, down(block // BLOCKS * BLOCK_K, BLOCK_K)
    store(slot, line * K + right, products, (line < K) & (right < K))
    if block % BLOCKS == 0:
        store(slot + K * K, line, tl.sum(sums, 1, keep_dims=True) / 16, line < K)


@triton.jit(do_not_specialize=["splits"])
def sum_kernel(
    scratch: tl.tensor, splits: tl.tensor, K: tl.constexpr, BLOCK: tl.constexpr, DEPENDENT: tl.constexpr
) -> None:
    SIZE: tl.constexpr = (K + 1) * K
    DEPTH: tl.constexpr = 8192 // BLOCK
    index, total = across(tl.program_id(0) * BLOCK, BLOCK), zeros(DEPTH, BLOCK, True)
    await_predecessor(DEPENDENT)
    for first in range(0, splits, DEPTH):
        split = down(first, DEPTH)
        total += load(scratch + K + SIZE, split * SIZE + index, (split < splits) & (index < SIZE), True)
    summed = tl.sum(total, 0, keep_dims=True)
    store(scratch, index, summed, index < SIZE)
    store(scratch + K, index, summed - summed.to(tl.float32), (index >= K * K) & (index < SIZE))


@triton.jit
def recentre_flags(table: tl.tensor, K: tl.constexpr, N: tl.constexpr) -> tl.tensor:
    """The end of a training table: a flag for each channel, then `eps`."""
    return table + 4 * N + (N + 2) * K


@triton.jit
def _weights(
    conv_weight: tl.tensor, channel: tl.tensor, column: tl.tensor, shape: tl.tuple, DTYPE: tl.constexpr
) -> tl.tensor:
    n, k, step_n, step_k = shape
    return operand(
        tl.load(conv_weight + channel * step_n + column * step_k, (channel < n) & (column < k), other=0), DTYPE
    )


@triton.jit
def _direct_variance(
    x: tl.tensor, w: tl.tensor, mean: tl.tensor, rows: tl.tensor, index_map: tl.tuple, K: tl.constexpr
) -> tl.tensor:
    """The variance from the product itself, which this one program computes and drops."""
    BLOCK_ROWS: tl.constexpr = 16384 // w.shape[1] if w.shape[1] > 64 else 256
    squares = zeros(w.shape[0], BLOCK_ROWS, False)
    for first in tl.range(0, rows, BLOCK_ROWS, num_stages=3):
        y = tl.dot(w, tl.trans(input_tile(x, down(first, BLOCK_ROWS), rows, index_map, across(0, w.shape[1]), K)))
        deviation = tl.where(across(first, BLOCK_ROWS) < rows, y - mean, 0)
        squares += deviation * deviation
    return tl.sum(squares, 1, keep_dims=True) / rows


@triton.jit
def _spoils_gradient(
    w: tl.tensor,
    covariance: tl.tensor,
    centre: tl.tensor,
    squares: tl.tensor,
    mean: tl.tensor,
    variance: tl.tensor,
    eps: tl.tensor,
    rows: tl.tensor,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """Whether sums about zero could cost `dW` more than the accuracy contract allows, for each row of `w`.

    Where the gradient follows the output, `dW` is √rows times smaller than its terms. Their error is float32's
    rounding, and a bias along `E[y] μ`, which is larger in float16 because tensor cores truncate its longer products.
    The error allowed grows too, as rounding `y` costs PyTorch more when its mean is large.

    Where `y` explains most of `x`, as when the channels share a large part, `dW` is only what it leaves unexplained.
    The rounding of `W S` then counts twice: in that product, and in the variance that backward takes from it.
    """
    BIAS: tl.constexpr = 4e-7 if DTYPE.is_fp16() else 1e-7
    UNIT: tl.constexpr = 2**-10 if DTYPE.is_fp16() else 2**-7
    means, spreads = centre * centre, at_least(squares - centre * centre, 0)
    plain = tl.sum(means, 1, keep_dims=True) / (tl.sum(spreads, 1, keep_dims=True) + 1e-37)
    of_means, of_spreads = tl.sum(w * w * means, 1, keep_dims=True), tl.sum(w * w * spreads, 1, keep_dims=True)
    # The means of x and y, in deviations.
    x_mean, y_mean = tl.sqrt(tl.maximum(of_means / (of_spreads + eps), plain)), tl.abs(mean) * tl.rsqrt(variance + eps)
    rounding = 1e-7 * tl.sqrt((of_means + of_spreads) / (variance + eps) * (1 + x_mean * x_mean))
    root, along = tl.sqrt(rows.to(tl.float32)), covariance * tl.rsqrt(variance + eps)
    explained = tl.minimum(tl.sum(along * along, 1, keep_dims=True) / (tl.sum(spreads, 1, keep_dims=True) + 1e-37), 1)
    twice = 1e-7 * tl.sqrt(explained) * of_spreads / (variance + eps)
    is_unexplained = root * twice > UNIT * (0.1 + 1.2 * tl.sqrt(1 - explained))
    return is_unexplained | (root * (BIAS * y_mean * x_mean + rounding) > UNIT * (1.2 + 0.4 * y_mean))


@triton.jit(do_not_specialize=["rows"])
def table_kernel(
    x: tl.tensor,
    scratch: tl.tensor,
    conv_weight: tl.tensor,
    conv_bias: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    running_mean: tl.tensor,
    running_var: tl.tensor,
    counter: tl.tensor,
    table: tl.tensor,
    narrowed: tl.tensor,
    momentum: tl.tensor,
    eps: tl.tensor,
    rows: tl.tensor,
    index_map: tl.tuple,
    K: tl.constexpr,
    N: tl.constexpr,
    STEP_N: tl.constexpr,
    STEP_K: tl.constexpr,
    KAPPA: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """Writes the rows mean, invstd, scale and bias, and in training also `μ`, `W S`, what `μ` lacks, flags and `eps`.

    A flag marks a channel whose sums backward must take from centred data. In eval mode `scratch` is None. `narrowed`
    gets the weight as the other kernels read it: contiguous, and in the dtype of `x`.
    """
    DTYPE: tl.constexpr = x.dtype.element_ty
    channel, column, shape = down(tl.program_id(0) * BLOCK_N, BLOCK_N), across(0, BLOCK_K), (N, K, STEP_N, STEP_K)
    live = channel < N
    await_predecessor(DEPENDENT)
    if narrowed is not None:
        store(narrowed, channel * K + column, _weights(conv_weight, channel, column, shape, DTYPE), live & (column < K))
    if scratch is None:
        mean = load(running_mean, channel, live, False) - load_conv_bias(conv_bias, channel, live, DTYPE)
        variance = load(running_var, channel, live, False)
    else:
        CHUNK: tl.constexpr = 32 if BLOCK_K > 16 else 16
        products, sums, share = scratch, scratch + K * K, tl.div_rn(1.0, rows.to(tl.float32))
        centre = load(sums, column, column < K, False) * share
        covariance = zeros(BLOCK_N, BLOCK_K, False)
        for first in range(0, K, CHUNK):
            line = down(first, CHUNK)
            s = load(products, line * K + column, (line < K) & (column < K), False) * share
            s -= load(sums, line, line < K, False) * share * centre
            chunk = _weights(conv_weight, channel, across(first, CHUNK), shape, DTYPE).to(tl.float32)
            covariance = tl.dot(chunk, s, covariance, input_precision="tf32x3")
        w = _weights(conv_weight, channel, column, shape, DTYPE)
        wide = w.to(tl.float32)
        mean = tl.sum(wide * centre, 1, keep_dims=True)
        variance = at_least(tl.sum(wide * covariance, 1, keep_dims=True), 0)
        # The variance is a sum that cancels where the mean is large, or a row of W lies near the null space of x.
        squares = load(products, column * (K + 1), column < K, False) * share
        terms = tl.sum(wide * wide * squares, 1, keep_dims=True)
        cancels = terms + mean * mean > KAPPA * (variance + eps)
        flags = cancels | _spoils_gradient(wide, covariance, centre, squares, mean, variance, eps, rows, DTYPE)
        store(recentre_flags(table, K, N), channel, flags.to(tl.float32), live)
        if tl.max(cancels.to(tl.int32)) != 0:
            variance = _direct_variance(x, w, mean, rows, index_map, K)
        if tl.program_id(0) == 0:
            exact = (load(sums, column, column < K, True) + load(sums + K, column, column < K, True)) / rows
            store(table + 4 * N, column, centre, column < K)
            store(table + 4 * N + K + N * K, column, exact - centre, column < K)
            tl.store(recentre_flags(table, K, N) + N, eps)
        store(table + 4 * N + K, channel * K + column, covariance, live & (column < K))
        move_average(
            running_mean, mean + load_conv_bias(conv_bias, channel, live, DTYPE), momentum, channel, live, False
        )
        move_average(running_var, variance / (1 - share), momentum, channel, live, False)
    invstd = tl.rsqrt(variance + eps)
    store(table, channel, mean, live)
    store(table + N, channel, invstd, live)
    store(table + 2 * N, channel, scaled(invstd, weight, channel, live, False), live)
    store(table + 3 * N, channel, load_bias(bias, channel, live, False), live)
    if counter is not None:
        if tl.program_id(0) == 0:
            tl.atomic_add(counter, 1, sem="relaxed")
