"""The whole-batch route's launches."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from normfuse.ops import activations
from normfuse.ops.chain.operands import Gradients, Operands, Result
from normfuse.ops.chain.plan import Saved, Takes
from normfuse.ops.routes.conv1x1 import tuning
from normfuse.ops.routes.conv1x1.plan import Conv1x1Plan
from normfuse.ops.shared.memory import cdiv
from normfuse.ops.shared.registered import like_needed
from normfuse.runtime.launch import Launch


class SmallBatchSaved(NamedTuple):
    table: Any
    """After its four rows come the normalized product and the activation's input."""


class SmallBatchPlan(Conv1x1Plan):
    takes = (Takes("conv batch", "training eval residual activation fork"),)
    name, saved_type, description = "small_batch", SmallBatchSaved, "whole batch, 1 launch"

    def build(self) -> None:
        from normfuse.ops.routes.conv1x1.small_batch import kernels

        self._backwards: dict[tuple[Gradients, bool], Launch] = {}
        first = tuning.thin_tiles(tuning.covering(self.rows), self.dtype.itemsize, backward=False)
        self._forward = self.launch(
            kernels.small_batch_forward_kernel, cdiv(self.n, first.columns), first.warps,
            BLOCK_ROWS=first.rows, BLOCK_N=first.columns, TILES=first,
        )  # fmt: skip
        last = tuning.thin_tiles(tuning.covering(self.rows), self.dtype.itemsize, backward=True)
        programs = cdiv(self.k, last.columns) * cdiv(self.rows, last.rows)
        self._input_gradient = self.launch(
            kernels.small_batch_input_gradient_kernel, programs, last.warps,
            BLOCK_ROWS=last.rows, BLOCK_K=last.columns, TILES=last,
        )  # fmt: skip

    def allocate(self) -> tuple[Any, Saved]:
        size = (4 + self.rows * (1 if self.activation is None else 2)) * self.n
        return self.new_output(), SmallBatchSaved(self.scratch(size) if self.differentiable else None)

    def forward(self, t: Operands) -> tuple[Result, Saved]:
        out, saved = self.allocate()
        self._forward(
            x=t.x, conv_weight=t.conv_weight, conv_bias=t.conv_bias, weight=t.weight, bias=t.bias, residual=t.residual,
            running_mean=t.running_mean, running_var=t.running_var, counter=t.counter, out=out, saved=saved.table,
            momentum=t.momentum, eps=t.eps, slope=t.slope,
        )  # fmt: skip
        return Result(out), saved

    def backward(
        self, grad: Tensor, fork_grad: Tensor | None, t: Operands, saved: Saved, needs: Gradients
    ) -> Gradients:
        key = (needs, fork_grad is not None)
        launch = self._backwards.get(key) or self._backwards.setdefault(key, self._plan_backward(needs))
        dx, dy = (self.new_input_gradient(t.x), torch.empty_like(grad)) if needs.x else (None, None)
        d = Gradients(*like_needed(t._replace(residual=grad).inputs, needs._replace(x=False)))
        launch(
            grad=grad, fork_grad=fork_grad, x=t.x, weight=t.weight, saved=saved.table, dy=dy, slope=t.slope,
            dconv_weight=d.conv_weight, dconv_bias=d.conv_bias, dweight=d.weight, dbias=d.bias, dresidual=d.residual,
        )  # fmt: skip
        if needs.x:
            self._input_gradient(dy=dy, conv_weight=t.conv_weight, dx=dx)
        return d._replace(x=dx)

    def _plan_backward(self, needs: Gradients) -> Launch:
        from normfuse.ops.routes.conv1x1.small_batch.kernels import small_batch_backward_kernel

        tiles = tuning.small_batch_backward_tiles(tuning.covering(self.rows))
        blocks, columns = cdiv(self.n, tiles.n), cdiv(self.k, tiles.k)
        span = cdiv(columns, max(tiles.per_core * self.profile.cores // blocks, 1)) if needs.conv_weight else columns
        return self.launch(
            small_batch_backward_kernel, blocks * cdiv(columns, span), tiles.warps,
            span=span, BLOCK_ROWS=tiles.rows, BLOCK_N=tiles.n, BLOCK_K=tiles.k,
        )  # fmt: skip

    def mask(self, saved: Saved) -> Tensor | None:
        mask = activations.ACTIVATIONS[self.activation].mask if self.activation else None
        return mask(saved.table[(4 + self.rows) * self.n :].as_strided(self.shape, self.strides)) if mask else None
