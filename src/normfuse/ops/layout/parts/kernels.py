"""Copies the parts' gradients to their columns, and sums those."""

import triton
import triton.language as tl

from normfuse.ops.shared.kernels import add_up, await_predecessor, program, widen, zeros


@triton.jit
def _pick(place: tl.tensor, first: tl.tensor, second: tl.tensor, third: tl.tensor) -> tl.tensor:
    return tl.where(place == 0, first, tl.where(place == 1, second, third))


_STEPS = [f"{name}_step{place}" for place in range(3) for name in ("sample", "row", "head")]


@triton.jit(do_not_specialize=["rows", "sample_rows", "first_part", "splits", *_STEPS])
def join_kernel(
    grad0: tl.tensor, grad1: tl.tensor, grad2: tl.tensor, joined: tl.tensor, sums: tl.tensor, rows: tl.tensor,
    sample_rows: tl.tensor, first_part: tl.tensor, splits: tl.tensor, sample_step0: tl.tensor, row_step0: tl.tensor,
    head_step0: tl.tensor, sample_step1: tl.tensor, row_step1: tl.tensor, head_step1: tl.tensor,
    sample_step2: tl.tensor, row_step2: tl.tensor, head_step2: tl.tensor, PARTS: tl.constexpr, COLUMNS: tl.constexpr,
    HEAD: tl.constexpr, VECTOR: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
    INT64: tl.constexpr, DOUBLE: tl.constexpr, DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    """Takes up to three parts of COLUMNS each. A gradient is (samples, rows, heads, HEAD). Its steps count vectors."""
    BLOCKS: tl.constexpr = (COLUMNS + BLOCK - 1) // BLOCK
    split, columns = program(INT64) // BLOCKS % splits, program(INT64) % BLOCKS * BLOCK + tl.arange(0, BLOCK)[None, :]
    place = program(INT64) // BLOCKS // splits
    grad, sample_step = _pick(place, grad0, grad1, grad2), _pick(place, sample_step0, sample_step1, sample_step2)
    row_step, head_step = (
        _pick(place, row_step0, row_step1, row_step2),
        _pick(place, head_step0, head_step1, head_step2),
    )
    sources, targets = columns // HEAD * head_step * VECTOR + columns % HEAD, (first_part + place) * COLUMNS + columns
    total = zeros(ROWS, BLOCK, DOUBLE)
    await_predecessor(DEPENDENT)
    for first in tl.range(split * ROWS, rows, splits * ROWS, num_stages=STAGES):
        own = first + tl.arange(0, ROWS)[:, None]
        mask = (own < rows) & (columns < COLUMNS)
        starts = (own // sample_rows * sample_step + own % sample_rows * row_step) * VECTOR
        value = tl.load(grad + starts + sources, mask, other=0)
        if joined is not None:
            tl.store(joined + own * (PARTS * COLUMNS) + targets, value, mask)
        total += widen(value, DOUBLE)
    if sums is not None:
        tl.store(sums + split * (PARTS * COLUMNS) + targets, tl.sum(total, 0)[None, :], columns < COLUMNS)


@triton.jit(do_not_specialize=["splits"])
def bias_kernel(
    sums: tl.tensor, dbias: tl.tensor, splits: tl.tensor, COLUMNS: tl.constexpr, ROWS: tl.constexpr,
    BLOCK: tl.constexpr, DOUBLE: tl.constexpr, DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    await_predecessor(DEPENDENT)
    for first in range(program(False) * BLOCK, COLUMNS, tl.num_programs(0) * BLOCK):
        add_up(sums, splits, dbias, first + tl.arange(0, BLOCK)[None, :], COLUMNS, COLUMNS, ROWS, DOUBLE)
