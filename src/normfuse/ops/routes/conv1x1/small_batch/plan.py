"""The whole-batch route's launches."""

from typing import Any

import torch
from torch import Tensor

from normfuse.ops import activations
from normfuse.ops.chain.plan import Saved
from normfuse.ops.chain.spec import Gradients, Operands
from normfuse.ops.routes.conv1x1 import tuning
from normfuse.ops.routes.conv1x1.plan import PointwisePlan
from normfuse.ops.shared.memory import cdiv
from normfuse.ops.shared.registered import like_needed
from normfuse.runtime.launch import Launch


class SmallBatchPlan(PointwisePlan):
    name, description = "whole", "whole batch, 1 launch"

    def build(self) -> None:
        from normfuse.ops.routes.conv1x1.small_batch import kernels

        self._backwards: dict[tuple[Gradients, bool], Launch] = {}
        first = tuning.thin_tiles(tuning.covering(self.rows), self.dtype.itemsize, backward=False)
        self._forward = self.launch(
            kernels.whole_forward_kernel, cdiv(self.n, first.columns), first.warps,
            BLOCK_ROWS=first.rows, BLOCK_N=first.columns, TILES=first[3:],
        )  # fmt: skip
        last = tuning.thin_tiles(tuning.covering(self.rows), self.dtype.itemsize, backward=True)
        self._input_gradient = self.launch(
            kernels.whole_input_gradient_kernel, cdiv(self.k, last.columns) * cdiv(self.rows, last.rows), last.warps,
            BLOCK_ROWS=last.rows, BLOCK_K=last.columns, TILES=last[3:],
        )  # fmt: skip

    def allocate(self) -> tuple[Any, Saved]:
        """After the table's four rows come the normalized product and the activation's input."""
        size = (4 + self.rows * (1 if self.activation is None else 2)) * self.n
        return self.new_output(), (self.scratch(size) if self.differentiable else None,)

    def forward(self, t: Operands) -> tuple[Any, Saved]:
        out, saved = self.allocate()
        self._forward((*t.inputs[:6], *t.buffers, out, *saved), t.scalars)
        return out, saved

    def backward(
        self, grad: Tensor, fork_grad: Tensor | None, t: Operands, saved: Saved, needs: Gradients
    ) -> Gradients:
        key = (needs, fork_grad is not None)
        launch = self._backwards.get(key) or self._backwards.setdefault(key, self._plan_backward(needs))
        dx, dy = (self.new_input_gradient(t.x), torch.empty_like(grad)) if needs.x else (None, None)
        others = like_needed((t.conv_weight, t.conv_bias, t.weight, t.bias, grad), needs[1:6])
        launch((grad, fork_grad, t.x, t.weight, saved[0], dy, *others), (t.slope,))
        if needs.x:
            self._input_gradient((dy, t.conv_weight, dx))
        return Gradients(dx, *others)

    def _plan_backward(self, needs: Gradients) -> Launch:
        from normfuse.ops.routes.conv1x1.small_batch.kernels import whole_backward_kernel

        tiles = tuning.whole_backward_tiles(tuning.covering(self.rows))
        blocks, columns = cdiv(self.n, tiles.n), cdiv(self.k, tiles.k)
        span = cdiv(columns, max(tiles.per_core * self.profile.cores // blocks, 1)) if needs.conv_weight else columns
        return self.launch(
            whole_backward_kernel, blocks * cdiv(columns, span), tiles.warps,
            span=span, BLOCK_ROWS=tiles.rows, BLOCK_N=tiles.n, BLOCK_K=tiles.k,
        )  # fmt: skip

    def mask(self, saved: Saved) -> Tensor | None:
        mask = activations.ACTIVATIONS[self.activation].mask if self.activation else None
        return mask(saved[0][(4 + self.rows) * self.n :].as_strided(self.shape, self.strides)) if mask else None
