"""The Gram route, which never stores the product. In eval mode it folds the running statistics into the epilogue."""

from typing import NamedTuple

import torch
from torch import Tensor

from normfuse.ops.product import tuning
from normfuse.ops.product.problem import Maybe, Problem, Shortcut
from normfuse.ops.shared.memory import cdiv
from normfuse.ops.shared.registered import like_wanted
from normfuse.runtime.launch import Launch

_VARIANCE_ERROR = 1e-6
"""The relative error of a variance from the Gram matrix, for each unit of `κ = (Σ w² E[x²] + E[y]²) / var(y)`."""


class _Backward(NamedTuple):
    sums: Launch
    parameters: Launch
    factors: Launch
    input_gradient: Launch
    scratch: int


def kept_sizes(problem: Problem) -> tuple[int, int, int]:
    """Of the table, of the matrix's copy and of the gate words. Zero where there is none."""
    k, n = problem.k, problem.n
    narrows = problem.matrix_dtype != problem.dtype or problem.matrix_strides[:2] != (k, 1)
    words = cdiv(n, 32) * problem.rows if problem.differentiable and problem.gated else 0
    return 4 * n + ((n + 2) * k + n + 1 if problem.training else 0), n * k if narrows else 0, words


class GramPlan:
    name = "gram"

    def __init__(self, problem: Problem) -> None:
        from normfuse.ops.product import kernels_gram as kernels

        self.problem, self.route = problem, "Gram" if problem.training else "folded into the product"
        k, n, cores = problem.k, problem.n, problem.profile.cores
        self._table_size, self._narrowed_size, self._gate_words = kept_sizes(problem)
        self._table = problem.launch(
            kernels.table_kernel, cdiv(n, 16), 4 if k <= 64 else 8,
            KAPPA=torch.finfo(problem.dtype).eps / 4 / _VARIANCE_ERROR,
            BLOCK_N=16, BLOCK_K=tuning.covering(k),
        )  # fmt: skip
        self._applies: dict[object, Launch] = {}
        self._backwards: dict[tuple[tuple[bool, ...], bool], _Backward] = {}
        if problem.training:
            tiles = tuning.gram_tiles(k)
            blocks, size = cdiv(k, tiles.k) ** 2, (k + 1) * k
            splits = tiles.splits(problem.rows, blocks, cores)
            self._gram = problem.launch(
                kernels.gram_kernel, blocks * splits, tiles.warps,
                splits=splits, BLOCK_ROWS=tiles.rows, BLOCK_K=tiles.k, STAGES=tiles.stages,
            )  # fmt: skip
            block = 32 if k <= 64 else 128
            self._sum = problem.launch(kernels.sum_kernel, cdiv(size, block), 8, splits=splits, BLOCK=block)
            self._scratch_size = k + (splits + 1) * size

    def statistics(self, inputs: tuple, buffers: tuple, scalars: tuple) -> tuple[Tensor, Tensor]:
        """Moves the running statistics. Returns the table, and the matrix as the kernels read it."""
        problem, (x, matrix, offset, weight, bias, _) = self.problem, inputs
        table, scratch = problem.scratch(self._table_size), None
        narrowed = problem.scratch(self._narrowed_size, problem.dtype) if self._narrowed_size else None
        if problem.training:
            scratch = problem.scratch(self._scratch_size)
            self._gram((x, scratch))
            self._sum((scratch,))
        self._table((x, scratch, matrix, offset, weight, bias, *buffers, table, narrowed), scalars[:2])
        return table, matrix if narrowed is None else narrowed

    def forward(self, inputs: tuple, buffers: tuple, scalars: tuple, shortcut: Shortcut | None) -> tuple[Tensor, tuple]:
        problem, gates = self.problem, None
        out = problem.new_output()  # Before the buffers move, lest memory run out after.
        if self._gate_words:
            gates = problem.scratch(self._gate_words, torch.int32)
        table, matrix = self.statistics(inputs, buffers, scalars)
        added: tuple[Maybe, ...] = (inputs[5], None, None)
        kind = None
        if shortcut is not None:
            kind = (0 if shortcut.matrix is None else shortcut.source.shape[1], shortcut.walk)
            added = (shortcut.source, shortcut.matrix, shortcut.table)
        apply = self._applies.get(kind) or self._applies.setdefault(kind, self._plan_apply(*kind or ()))
        apply((inputs[0], matrix, table, *added, out, gates), scalars[2:])
        return out, (table, matrix, gates)

    def _plan_apply(self, shortcut_k: int = 0, shortcut_walk: tuple[int, ...] = (1,)) -> Launch:
        from normfuse.ops.product.kernels_apply import apply_kernel

        problem = self.problem
        tiles = tuning.apply_tiles(problem.k, problem.n, problem.residual, shortcut_k)
        blocks = cdiv(problem.n, tiles.n)
        splits = tiles.splits(problem.rows, blocks, problem.profile.cores)
        return problem.launch(
            apply_kernel, blocks * splits, tiles.warps,
            splits=splits, shortcut_walk=shortcut_walk, SHORTCUT_K=shortcut_k, BLOCK_ROWS=tiles.rows, BLOCK_N=tiles.n,
            BLOCK_K=tiles.k, SHORTCUT_BLOCK_K=tuning.covering(shortcut_k), STAGES=tiles.stages,
        )  # fmt: skip

    def backward(
        self, grad: Tensor, fork_grad: Maybe, inputs: tuple, kept: tuple, wanted: tuple[bool, ...], slope: float
    ) -> tuple[Maybe, ...]:
        problem, x, (table, matrix, gates), forked = self.problem, inputs[0], kept, fork_grad is not None
        matrix = matrix.contiguous()  # Saved-tensor hooks may hand back other strides.
        # Gate bits turn `grad` into `dz` a second time at no cost in traffic. Any other way, `dz` is stored.
        changes = forked or problem.activation is not None
        stores_dz = (wanted[5] and changes) or (wanted[0] and (forked or problem.smooth))
        steps = self._backwards.get((wanted, forked)) or self._plan_backward(wanted, forked, stores_dz)
        scratch, dz = problem.scratch(steps.scratch), problem.new_output() if stores_dz else None
        steps.sums((grad, fork_grad, x, matrix, table, inputs[5], gates, dz, scratch), (slope,))
        parameters = like_wanted(inputs[1:5], wanted[1:5])
        steps.parameters((scratch, matrix, table, *parameters))
        dx = None
        if dz is not None:
            grad, gates = dz, None
        if wanted[0]:
            factors = problem.scratch((problem.n + 2 * problem.k) * problem.k, problem.dtype)
            steps.factors((scratch, matrix, table, factors))
            dx = problem.new_input_gradient(x)
            steps.input_gradient((grad, gates, x, scratch, factors, dx), (slope,))
        return dx, *parameters, grad if wanted[5] else None

    def _plan_backward(self, wanted: tuple[bool, ...], forked: bool, stores_dz: bool) -> _Backward:
        from normfuse.ops.product import kernels_gram_backward as kernels

        problem, k, n = self.problem, self.problem.k, self.problem.n
        first = tuning.sums_tiles(k, n, 1 + forked + (problem.smooth and problem.residual), problem.smooth)
        last = tuning.input_gradient_tiles(k, n, problem.gated and not stores_dz)
        splits, block = first.splits(problem.rows, cdiv(n, first.n), problem.profile.cores), min(first.k, 32)
        steps = self._backwards[wanted, forked] = _Backward(
            problem.launch(
                kernels.sums_kernel, cdiv(n, first.n) * splits, first.warps,
                splits=splits, BLOCK_ROWS=first.rows, BLOCK_N=first.n, BLOCK_K=first.k, STAGES=first.stages,
            ),
            problem.launch(kernels.parameters_kernel, n, 4, splits=splits, BLOCK_K=first.k),
            problem.launch(
                kernels.factors_kernel, cdiv(k, block) ** (1 + problem.training),
                8 if problem.dtype == torch.float16 else 4, BLOCK=block,
            ),
            problem.launch(
                kernels.input_gradient_kernel, cdiv(problem.rows, last.rows), last.warps,
                ACTIVATION=None if stores_dz else problem.activation, USED_PARTS=cdiv(k, block),
                BLOCK_ROWS=last.rows, BLOCK_N=last.n, BLOCK_K=last.k, STAGES=last.stages,
            ),
            kernels.scratch_size(k, n, splits),
        )  # fmt: skip
        return steps

    def opened(self, kept: tuple) -> Maybe:
        problem, gates = self.problem, kept[2]
        if gates is None:
            return None
        bits = gates.view(-1, problem.rows).t()[:, :, None] >> torch.arange(32, dtype=torch.int32, device=gates.device)
        return (bits & 1).bool().flatten(1)[:, : problem.n].contiguous().as_strided(problem.shape, problem.strides)
