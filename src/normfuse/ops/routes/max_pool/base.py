"""What the max-pool routes share. Batch norm's kernels take the statistics, and sum the gradient over the winners."""

from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from normfuse.ops.chain.operands import Gradients, Operands, Result
from normfuse.ops.chain.plan import Plan, Saved
from normfuse.ops.routes.batch_norm.statistics import Statistics, Steps
from normfuse.ops.shared.registered import like_needed
from normfuse.runtime.launch import Launch
from normfuse.runtime.plans import accumulator

BEFORE_A_POOL = "batch frozen_batch training eval float32_out activation dtype fork"


class PoolSaved(NamedTuple):
    table: Tensor
    winners: Any = None
    """Each window's winning input."""
    choices: Any = None
    """Its place."""


class PoolPlan(Plan):
    saved_type = PoolSaved
    choice_dtype: ClassVar[torch.dtype] = torch.uint8
    input_shape: tuple[int, ...]

    def launch(self, backward: bool) -> Launch:
        raise NotImplementedError

    def build(self) -> None:
        self._inputs = Statistics(self, self.input_shape, self.input_strides, self.norm_dtype.itemsize)
        self._winners = Statistics(self, self.shape, self.strides, self.norm_dtype.itemsize)
        self._moments = self._inputs.steps(backward=False, activation=None, reduces=self.training, applies=False)
        self._pool, self._unpool = self.launch(backward=False), self.launch(backward=True)
        self._sums: dict[tuple[Gradients, bool], Steps] = {}

    def allocate(self) -> tuple[Any, Saved]:
        table = torch.empty(4, self.shape[1], dtype=accumulator(self.dtype), device=self.device)
        if not self.differentiable:
            return self.new_output(), PoolSaved(table)
        return self.new_output(), PoolSaved(table, self.new_output(self.dtype), self.new_output(self.choice_dtype))

    def forward(self, t: Operands) -> tuple[Result, Saved]:
        out, saved = self.allocate()
        self._moments.apply(
            x=t.x, partials=self._inputs.moments(self._moments, t), weight=t.weight, bias=t.bias, saved=saved.table,
            running_mean=t.running_mean, running_var=t.running_var, counter=t.counter,
            momentum=t.momentum, eps=t.eps, slope=t.slope,
        )  # fmt: skip
        self._pool(x=t.x, table=saved.table, out=out, winners=saved.winners, choices=saved.choices, slope=t.slope)
        return Result(out), saved

    def backward(
        self, grad: Tensor, fork_grad: Tensor | None, t: Operands, saved: Saved, needs: Gradients
    ) -> Gradients:
        if (key := (needs, fork_grad is not None)) not in self._sums:
            self._sums[key] = self._winners.steps(
                backward=True, activation=self.activation, reduces=True, applies=False, merges=True
            )
        reduce, merge, _, depth = self._sums[key]
        assert reduce and merge
        dz = torch.empty_like(grad) if needs.x and (fork_grad is not None or self.activation) else None
        partials, d = self._winners.scratch(2 * depth), Gradients(*like_needed(t.inputs, needs))
        reduce(
            grad=grad, fork_grad=fork_grad, x=saved.winners, weight=t.weight, saved=saved.table, merged=partials,
            dresidual=dz, slope=t.slope, share=1.0,
        )  # fmt: skip
        sums = self._winners.add_up(merge, partials, saved.table, d.weight, d.bias)
        if needs.x:
            dz, share = grad if dz is None else dz, 1 / self._inputs.count
            self._unpool(dz=dz, choices=saved.choices, x=t.x, table=saved.table, sums=sums, dx=d.x, share=share)
        return d
