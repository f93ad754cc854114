"""What the max-pool routes share. Batch norm's kernels take the statistics, and sum the gradient over the winners."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from normfuse.ops.chain.plan import Plan, Request, Saved
from normfuse.ops.chain.spec import ChainSpec, Gradients, Operands
from normfuse.ops.routes.batch_norm.plan import BatchNormPlan, Steps
from normfuse.ops.shared.registered import like_needed
from normfuse.runtime.launch import Launch

_NOTHING = (None,) * 7


class PoolPlan(Plan):
    stages = ("pool",)
    norms = ("batch", "frozen_batch")
    extras = frozenset({"dtype"})
    choice_dtype: ClassVar[torch.dtype] = torch.uint8

    def plan_norms(self, request: Request) -> None:
        """Once the shape and strides are known."""

        def part(spec: ChainSpec, x: Tensor, strides: tuple[int, ...]) -> BatchNormPlan:
            return BatchNormPlan(Request(spec, Operands(x), self.profile, False), strides)

        self._statistics = part(ChainSpec(self.spec.norm, role="deferred"), request.operands.x, self.input_strides)
        self._winners = part(ChainSpec(self.spec.norm, activation=self.activation), self.placeholder(), self.strides)

    def launch(self, backward: bool) -> Launch:
        raise NotImplementedError

    def build(self) -> None:
        self._statistics.build()
        self._winners.build()
        self._pool, self._unpool = self.launch(backward=False), self.launch(backward=True)
        self._sums: dict[tuple[Gradients, bool], Steps] = {}

    def _new_outputs(self) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The output, and for backward each window's winning input and its place."""
        out = self.new_output()
        if not self.differentiable:
            return out, None, None
        return out, self.new_output(self.dtype), self.new_output(self.choice_dtype)

    def allocate(self) -> tuple[Any, Saved]:
        out, *others = self._new_outputs()
        return out, (self._statistics.scratch(4), *others)

    def forward(self, t: Operands) -> tuple[Any, Saved]:
        out, *others = self._new_outputs()
        table = self._statistics.forward(t)[1][0]
        self._pool((t.x, table, out, *others), (t.slope,))
        return out, (table, *others)

    def backward(
        self, grad: Tensor, fork_grad: Tensor | None, t: Operands, saved: Saved, needs: Gradients
    ) -> Gradients:
        (table, winners, choices), key, norm = saved, (needs, fork_grad is not None), self._winners
        if key not in self._sums:
            self._sums[key] = norm.steps(
                backward=True, activation=self.activation, reduces=True, applies=False, merges=True
            )
        reduce, merge, _, depth = self._sums[key]
        assert reduce and merge
        dz = torch.empty_like(grad) if needs.x and (fork_grad is not None or self.activation) else None
        partials, sums, scalars = norm.scratch(2 * depth), norm.scratch(2), (t.slope, 1.0)
        d = Gradients(*like_needed(t.inputs, needs))
        sources = (grad, fork_grad, winners, None, None, t.weight, table)
        reduce((*sources, None, partials, dz, *_NOTHING, None), scalars)
        merge((*_NOTHING[:6], table, partials, sums, None, None, d.weight, d.bias, *_NOTHING[:5]), scalars)
        if needs.x:
            self._unpool((grad if dz is None else dz, choices, t.x, table, sums, d.x), (1 / self._statistics.count,))
        return d
