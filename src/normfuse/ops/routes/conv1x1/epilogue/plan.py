"""The epilogue route's launches."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from normfuse.ops.chain.operands import Gradients, Operands, Result
from normfuse.ops.chain.plan import Request, Saved, Takes
from normfuse.ops.routes.batch_norm.normalizer import Normalizer
from normfuse.ops.routes.conv1x1 import tuning
from normfuse.ops.routes.conv1x1.plan import Conv1x1Plan
from normfuse.ops.shared.memory import cdiv


class EpilogueSaved(NamedTuple):
    table: Tensor
    mask: Any
    narrowed: Tensor
    y: Tensor


class EpiloguePlan(Conv1x1Plan):
    takes = (Takes("conv batch training", "residual activation fork destination"),)
    name, description = "epilogue", "statistics in the epilogue"
    saved_type, takes_slices = EpilogueSaved, True

    def serves(self, request: Request) -> bool:
        return self.k <= tuning.GRAM_K and self.index_map == (1,) and not request.traced

    def build(self) -> None:
        from normfuse.ops.routes.conv1x1.epilogue.kernels import moments_kernel

        tiles = tuning.moments_tiles(self.k, self.n, self.profile.shared_memory)
        blocks = cdiv(self.n, tiles.n)
        self._splits = splits = tiles.splits(self.rows, blocks, self.profile.cores)
        self._moments = self.launch(
            moments_kernel, blocks * splits, tiles.warps,
            splits=splits, BLOCK_ROWS=tiles.rows, BLOCK_N=tiles.n, BLOCK_K=tiles.k, STAGES=tiles.stages,
        )  # fmt: skip
        self._norm = Normalizer(self, given_moments=splits)

    def forward(self, t: Operands) -> tuple[Result, Saved]:
        narrowed = t.conv_weight.flatten(1).to(self.dtype).contiguous()
        y, partials = self.new_output(), self._norm.statistics.scratch(3 * self._splits + 1)
        self._moments(x=t.x, conv_weight=narrowed, conv_bias=t.conv_bias, y=y, partials=partials)
        result, saved = self._norm.forward(t._replace(x=y), partials)
        return result, EpilogueSaved(saved.table, saved.mask, narrowed, y)

    def backward(
        self, grad: Tensor, fork_grad: Tensor | None, t: Operands, saved: Saved, needs: Gradients
    ) -> Gradients:
        narrowed, y, dx, dconv_weight = saved.narrowed, saved.y, None, None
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
