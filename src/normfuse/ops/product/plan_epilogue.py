"""The route that takes the statistics in the product's epilogue, and leaves the rest to batch norm and cuBLAS."""

import torch
from torch import Tensor

from normfuse.ops.batch_norm import plan as batch_norm
from normfuse.ops.product import tuning
from normfuse.ops.product.problem import Maybe, Problem, Shortcut
from normfuse.ops.shared.autograd import unpack_bits
from normfuse.ops.shared.memory import cdiv, conform


class EpiloguePlan:
    name, route = "epilogue", "statistics in the epilogue"

    def __init__(self, problem: Problem) -> None:
        from normfuse.ops.product.kernels_apply import moments_kernel

        self.problem = problem
        tiles = tuning.moments_tiles(problem.n)
        blocks = cdiv(problem.n, tiles.n)
        self._splits = splits = tiles.splits(problem.rows, blocks, problem.profile.cores)
        self._moments = problem.launch(
            moments_kernel, blocks * splits, tiles.warps,
            splits=splits, BLOCK_ROWS=tiles.rows, BLOCK_N=tiles.n, BLOCK_K=tiles.k, STAGES=tiles.stages,
        )  # fmt: skip
        self._norm = batch_norm.Plan(
            problem.profile, problem.stand_in(), problem.strides,
            training=True, activation=problem.activation, residual=problem.residual,
            differentiable=problem.differentiable, given_moments=splits,
        )  # fmt: skip

    def forward(self, inputs: tuple, buffers: tuple, scalars: tuple, shortcut: Shortcut | None) -> tuple[Tensor, tuple]:
        problem, (x, matrix, offset, weight, bias, residual) = self.problem, inputs
        matrix = matrix.flatten(1).to(problem.dtype).contiguous()
        y, partials = problem.new_output(), self._norm.scratch(3 * self._splits + 1)
        self._moments((x, matrix, offset, y, partials))
        out, saved, gates = self._norm.forward(y, weight, bias, residual, buffers, scalars, None, None, partials)
        return out, (saved, matrix, gates, y)

    def backward(
        self, grad: Tensor, fork_grad: Maybe, inputs: tuple, kept: tuple, wanted: tuple[bool, ...], slope: float
    ) -> tuple[Maybe, ...]:
        problem, (x, matrix, offset, weight, bias, residual), (saved, narrowed, gates, y) = self.problem, inputs, kept
        y, saved = conform(y, problem.strides), saved.contiguous()  # Saved-tensor hooks may hand back other strides.
        dy, *others = self._norm.backward(
            grad, fork_grad, (y, residual, gates, weight, bias, saved), (any(wanted[:2]), *wanted[3:]), slope, None
        )
        dx = dmatrix = None
        if dy is not None:
            dy = dy.as_strided((problem.rows, problem.n), (problem.n, 1))
            if wanted[0]:
                dx = torch.empty_like(x)
                torch.mm(dy, narrowed, out=dx.as_strided((problem.rows, problem.k), (problem.k, 1)))
            if wanted[1]:
                dmatrix = narrowed.new_empty(narrowed.shape)
                torch.mm(dy.t(), x.as_strided((problem.rows, problem.k), (problem.k, 1)), out=dmatrix)
                dmatrix = dmatrix.view(matrix.shape)
        return dx, dmatrix, torch.zeros_like(offset) if wanted[2] else None, *others

    def opened(self, kept: tuple) -> Maybe:
        problem, gates = self.problem, kept[2]
        return None if gates is None else unpack_bits(gates, self._norm.layout.vector, problem.shape, problem.strides)
