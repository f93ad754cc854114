"""The soft margin loss kernels. With `m = target * x`, the loss is `max(-m, 0) + log1p(exp(-|m|))`."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from normfuse.ops.shared.kernels import INTERPRETED, await_predecessor, load, program, scalar, store, strided, zeros
from normfuse.runtime.compat.triton import require_tuples

require_tuples("soft_margin_loss")


@triton.jit
def _decay(margin: tl.tensor, PRECISE: tl.constexpr) -> tl.tensor:
    """exp(-|margin|). The error of `tl.exp` grows with its argument, which a float32 result would show."""
    if PRECISE and not INTERPRETED:
        return libdevice.exp(-tl.abs(margin))
    elif PRECISE:
        return tl.exp(-tl.abs(margin))
    else:
        return tl.exp2(tl.abs(margin) * -1.4426950408889634)


@triton.jit
def _log1p(u: tl.tensor, PRECISE: tl.constexpr) -> tl.tensor:
    """log(1 + u) for u in [0, 1], with full relative accuracy near 0."""
    if u.dtype == tl.float64:
        rounded = 1 + u
        return tl.log(rounded) + (u - (rounded - 1)) / rounded
    else:
        # Minimax fits of log1p(u) / u, with relative errors of 3.3e-8 and 6.7e-5. A logarithm would make the
        # half-precision kernel wait for arithmetic, not for memory.
        if PRECISE:
            fit = ((0.00536481073 * u - 0.03006574) * u + 0.0792044543) * u - 0.137537958
            fit = (((fit * u + 0.19153652) * u - 0.24857163) * u + 0.333213225) * u - 0.49999648
        else:
            fit = ((0.0431061421 * u - 0.161362823) * u + 0.309224627) * u - 0.497774472
        return u * (fit * u + 1)


@triton.jit
def _operands(
    x: tl.tensor, target: tl.tensor, index: tl.tensor, mask: tl.tensor, walks: tl.tuple, DOUBLE: tl.constexpr
) -> tl.tuple:
    x_walk, target_walk = walks
    return load(x, strided(index, x_walk), mask, DOUBLE), load(target, strided(index, target_walk), mask, DOUBLE)


@triton.jit
def _forward_tile(
    x: tl.tensor,
    target: tl.tensor,
    losses: tl.tensor,
    share: tl.tensor,
    index: tl.tensor,
    mask: tl.tensor,
    walks: tl.tuple,
    PRECISE: tl.constexpr,
    DOUBLE: tl.constexpr,
) -> tl.tuple:
    """The loss's two terms. The first is scaled now, lest a mean overflow; the second later, lest it underflow."""
    value, label = _operands(x, target, index, mask, walks, DOUBLE)
    margin = label * value
    hinge = tl.maximum(label * (value * -share), 0)  # A NaN survives in the other term.
    tail = _log1p(_decay(margin, PRECISE), PRECISE)
    if losses is not None:
        store(losses, index, hinge + tail, mask)
    if mask is not None:
        tail = tl.where(mask, tail, 0)
    return hinge, tail


@triton.jit(do_not_specialize=["numel"])
def forward_kernel(
    x: tl.tensor,
    target: tl.tensor,
    losses: tl.tensor,
    partials: tl.tensor,
    total: tl.tensor,
    share: tl.tensor,
    numel: tl.tensor,
    walks: tl.tuple,
    BLOCK: tl.constexpr,
    STAGES: tl.constexpr,
    PRECISE: tl.constexpr,
    INT64: tl.constexpr,
    DOUBLE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """Writes each element's loss, or each program's two partial sums, or with a single program the total."""
    await_predecessor(DEPENDENT)
    weight = scalar(share, DOUBLE)
    hinges, tails = zeros(1, BLOCK, DOUBLE), zeros(1, BLOCK, DOUBLE)
    lane, whole_tiles = tl.arange(0, BLOCK)[None, :], numel // BLOCK
    # Only the last tile has a mask, so the others use 16-byte accesses whatever the size.
    for tile in tl.range(program(INT64), whole_tiles, tl.num_programs(0), num_stages=STAGES):
        hinge, tail = _forward_tile(x, target, losses, weight, tile * BLOCK + lane, None, walks, PRECISE, DOUBLE)
        hinges += hinge
        tails += tail
    hinge_sum, tail_sum = tl.sum(hinges), tl.sum(tails)
    if tl.program_id(0) == tl.num_programs(0) - 1:
        index = whole_tiles * BLOCK + lane
        last_hinge, last_tail = _forward_tile(x, target, losses, weight, index, index < numel, walks, PRECISE, DOUBLE)
        hinge_sum += tl.sum(last_hinge)
        tail_sum += tl.sum(last_tail)
    if partials is not None:
        store(partials, tl.program_id(0), hinge_sum, None)
        store(partials, tl.num_programs(0) + tl.program_id(0), tail_sum, None)
    if total is not None:
        store(total, 0, hinge_sum + tail_sum * weight, None)


@triton.jit(do_not_specialize=["count"])
def total_kernel(
    partials: tl.tensor,
    total: tl.tensor,
    share: tl.tensor,
    count: tl.tensor,
    BLOCK: tl.constexpr,
    DOUBLE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    await_predecessor(DEPENDENT)
    slot = tl.arange(0, BLOCK)
    hinge_sum = tl.sum(load(partials, slot, slot < count, DOUBLE))
    tail_sum = tl.sum(load(partials + count, slot, slot < count, DOUBLE))
    store(total, 0, hinge_sum + tail_sum * scalar(share, DOUBLE), None)


@triton.jit
def _backward_tile(
    tensors: tl.tuple,
    dx: tl.tensor,
    dtarget: tl.tensor,
    share: tl.tensor,
    index: tl.tensor,
    mask: tl.tensor,
    walks: tl.tuple,
    REDUCED: tl.constexpr,
    PRECISE: tl.constexpr,
    DOUBLE: tl.constexpr,
) -> None:
    x, target, grad = tensors
    value, label = _operands(x, target, index, mask, walks, DOUBLE)
    if REDUCED:
        incoming = load(grad, 0, None, DOUBLE) * share
    else:
        incoming = load(grad, index, mask, DOUBLE)
    margin = label * value
    decay = _decay(margin, PRECISE)
    dmargin = -incoming * (tl.where(margin > 0, decay, 1) / (1 + decay))
    if dx is not None:
        store(dx, index, dmargin * label, mask)
    if dtarget is not None:
        store(dtarget, index, dmargin * value, mask)


@triton.jit(do_not_specialize=["numel"])
def backward_kernel(
    x: tl.tensor,
    target: tl.tensor,
    grad: tl.tensor,
    dx: tl.tensor,
    dtarget: tl.tensor,
    share: tl.tensor,
    numel: tl.tensor,
    walks: tl.tuple,
    REDUCED: tl.constexpr,
    BLOCK: tl.constexpr,
    PRECISE: tl.constexpr,
    INT64: tl.constexpr,
    DOUBLE: tl.constexpr,
) -> None:
    """Walks backwards, because the end of the data may still be in L2."""
    tensors, weight, tiles = (x, target, grad), scalar(share, DOUBLE), tl.cdiv(numel, BLOCK)
    for tile in range(program(INT64), tiles, tl.num_programs(0)):
        first = (tiles - 1 - tile) * BLOCK
        index = first + tl.arange(0, BLOCK)
        if first + BLOCK <= numel:
            _backward_tile(tensors, dx, dtarget, weight, index, None, walks, REDUCED, PRECISE, DOUBLE)
        else:
            _backward_tile(tensors, dx, dtarget, weight, index, index < numel, walks, REDUCED, PRECISE, DOUBLE)
