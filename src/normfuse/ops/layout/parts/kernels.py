"""Copies one part's gradient to its columns, and sums those."""

import triton
import triton.language as tl

from normfuse.ops.shared.kernels import add_up, await_predecessor, program, widen, zeros


@triton.jit(do_not_specialize=["rows", "sample_rows", "sample_step", "row_step", "head_step", "part", "splits"])
def join_kernel(
    grad: tl.tensor, joined: tl.tensor, sums: tl.tensor, rows: tl.tensor, sample_rows: tl.tensor,
    sample_step: tl.tensor, row_step: tl.tensor, head_step: tl.tensor, part: tl.tensor, splits: tl.tensor,
    PARTS: tl.constexpr, COLUMNS: tl.constexpr, HEAD: tl.constexpr, VECTOR: tl.constexpr, ROWS: tl.constexpr,
    BLOCK: tl.constexpr, STAGES: tl.constexpr, INT64: tl.constexpr, DOUBLE: tl.constexpr, DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    """`grad` is (samples, rows, heads, HEAD), and its steps count vectors. A part has COLUMNS."""
    BLOCKS: tl.constexpr = (COLUMNS + BLOCK - 1) // BLOCK
    split, columns = program(INT64) // BLOCKS, program(INT64) % BLOCKS * BLOCK + tl.arange(0, BLOCK)[None, :]
    sources, targets = columns // HEAD * head_step * VECTOR + columns % HEAD, part * COLUMNS + columns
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
