"""The route for small batches: one launch forward, and two backward."""

import torch
from torch import Tensor

from normfuse.ops import activations
from normfuse.ops.product import tuning
from normfuse.ops.product.problem import Maybe, Problem, Shortcut
from normfuse.ops.shared.memory import cdiv
from normfuse.ops.shared.registered import like_wanted
from normfuse.runtime.launch import Launch


def saved_size(problem: Problem) -> int:
    return (2 + problem.rows * (1 if problem.activation is None else 2)) * problem.n


class WholePlan:
    name, route = "whole", "whole batch, 1 launch"

    def __init__(self, problem: Problem) -> None:
        from normfuse.ops.product import kernels_whole as kernels

        self.problem = problem
        rows, k, n, itemsize = problem.rows, problem.k, problem.n, problem.dtype.itemsize
        self._saved_size = saved_size(problem)
        self._backwards: dict[tuple[tuple[bool, ...], bool], Launch] = {}
        first = tuning.thin_tiles(tuning.covering(rows), itemsize, backward=False)
        self._forward = problem.launch(
            kernels.whole_forward_kernel, cdiv(n, first.columns), first.warps,
            BLOCK_ROWS=first.rows, BLOCK_N=first.columns, TILES=first[3:],
        )  # fmt: skip
        last = tuning.thin_tiles(tuning.covering(rows), itemsize, backward=True)
        self._input_gradient = problem.launch(
            kernels.whole_input_gradient_kernel, cdiv(k, last.columns) * cdiv(rows, last.rows), last.warps,
            BLOCK_ROWS=last.rows, BLOCK_K=last.columns, TILES=last[3:],
        )  # fmt: skip

    def forward(self, inputs: tuple, buffers: tuple, scalars: tuple, shortcut: Shortcut | None) -> tuple[Tensor, tuple]:
        problem = self.problem
        out, saved = problem.new_output(), problem.scratch(self._saved_size) if problem.differentiable else None
        self._forward((*inputs, *buffers, out, saved), scalars)
        return out, (saved,)

    def backward(
        self, grad: Tensor, fork_grad: Maybe, inputs: tuple, kept: tuple, wanted: tuple[bool, ...], slope: float
    ) -> tuple[Maybe, ...]:
        problem, key = self.problem, (wanted, fork_grad is not None)
        x, matrix, _, weight, _, _ = inputs
        launch = self._backwards.get(key) or self._backwards.setdefault(key, self._plan_backward(wanted[1]))
        dx, dy = (problem.new_input_gradient(x), torch.empty_like(grad)) if wanted[0] else (None, None)
        others = like_wanted((*inputs[1:5], grad), wanted[1:])
        launch((grad, fork_grad, x, weight, kept[0], dy, *others), (slope,))
        if dx is not None:
            self._input_gradient((dy, matrix, dx))
        return dx, *others

    def _plan_backward(self, wants_matrix: bool) -> Launch:
        from normfuse.ops.product.kernels_whole import whole_backward_kernel

        problem = self.problem
        tiles = tuning.whole_backward_tiles(tuning.covering(problem.rows))
        blocks, columns = cdiv(problem.n, tiles.n), cdiv(problem.k, tiles.k)
        span = cdiv(columns, max(tiles.per_core * problem.profile.cores // blocks, 1)) if wants_matrix else columns
        return problem.launch(
            whole_backward_kernel, blocks * cdiv(columns, span), tiles.warps,
            span=span, BLOCK_ROWS=tiles.rows, BLOCK_N=tiles.n, BLOCK_K=tiles.k,
        )  # fmt: skip

    def opened(self, kept: tuple) -> Maybe:
        problem = self.problem
        if not problem.gated:
            return None
        z = kept[0][(2 + problem.rows) * problem.n :].as_strided(problem.shape, problem.strides)
        return activations.is_open(z, problem.activation)
