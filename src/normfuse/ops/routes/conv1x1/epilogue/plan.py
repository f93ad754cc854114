"""The epilogue route's launches."""

from typing import Any

import torch
from torch import Tensor

from normfuse.ops.chain.plan import Request, Saved
from normfuse.ops.chain.spec import Gradients, Operands
from normfuse.ops.routes.batch_norm.plan import BatchNormPlan
from normfuse.ops.routes.conv1x1 import tuning
from normfuse.ops.routes.conv1x1.plan import PointwisePlan
from normfuse.ops.shared.memory import cdiv


class EpiloguePlan(PointwisePlan):
    name, description = "epilogue", "statistics in the epilogue"
    takes_slices = True

    def serves(self, request: Request) -> bool:
        fits = self.k <= tuning.GRAM_K and self.index_map == (1,)
        return super().serves(request) and self.training and not request.traced and fits

    def build(self) -> None:
        from normfuse.ops.routes.conv1x1.epilogue.kernels import moments_kernel

        tiles = tuning.moments_tiles(self.k, self.n)
        blocks = cdiv(self.n, tiles.n)
        self._splits = splits = tiles.splits(self.rows, blocks, self.profile.cores)
        self._moments = self.launch(
            moments_kernel, blocks * splits, tiles.warps,
            splits=splits, BLOCK_ROWS=tiles.rows, BLOCK_N=tiles.n, BLOCK_K=tiles.k, STAGES=tiles.stages,
        )  # fmt: skip
        after = Request(self.spec._replace(conv=None), Operands(self.placeholder()), self.profile, self.differentiable)
        self._norm = BatchNormPlan(after, self.strides)
        self._norm.build(given_moments=splits)

    def forward(self, t: Operands) -> tuple[Any, Saved]:
        narrowed = t.conv_weight.flatten(1).to(self.dtype).contiguous()
        y, partials = self.new_output(), self._norm.scratch(3 * self._splits + 1)
        self._moments((t.x, narrowed, t.conv_bias, y, partials))
        out, saved = self._norm.forward(t._replace(x=y), partials)
        return out, (*saved, narrowed, y)

    def backward(
        self, grad: Tensor, fork_grad: Tensor | None, t: Operands, saved: Saved, needs: Gradients
    ) -> Gradients:
        (*_, narrowed, y), dx, dconv_weight = saved, None, None
        after = self._norm.backward(
            grad, fork_grad, t._replace(x=y), saved, needs._replace(x=needs.x or needs.conv_weight)
        )
        if needs.x:
            dx = torch.empty_like(t.x)
            torch.mm(self._as_rows(after.x), narrowed, out=self._as_rows(dx))
        if needs.conv_weight:
            dconv_weight = narrowed.new_empty(t.conv_weight.shape)
            torch.mm(self._as_rows(after.x).t(), self._as_rows(t.x), out=dconv_weight.view(narrowed.shape))
        dconv_bias = torch.zeros_like(t.conv_bias) if needs.conv_bias else None
        return after._replace(x=dx, conv_weight=dconv_weight, conv_bias=dconv_bias)

    def _as_rows(self, tensor: Tensor) -> Tensor:
        return tensor.as_strided((self.rows, tensor.shape[1]), (tensor.shape[1], 1))

    def mask(self, saved: Saved) -> Tensor | None:
        return self._norm.mask(saved)
