"""Runs a chain from its batch norm on. A route that has a convolution first brings that result's moments."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from normfuse.ops import activations
from normfuse.ops.chain import ranks
from normfuse.ops.chain.operands import Gradients, Operands, Result
from normfuse.ops.chain.plan import Plan, Saved
from normfuse.ops.routes.batch_norm.layout import unpack_ragged
from normfuse.ops.routes.batch_norm.statistics import Pitches, Statistics, Steps
from normfuse.ops.shared.autograd import unpack_bits
from normfuse.ops.shared.memory import VECTOR
from normfuse.runtime.launch import Launch


class NormSaved(NamedTuple):
    table: Any
    """The mean, invstd, scale and bias. Across ranks, their count takes the scale's place."""
    mask: Any


def saves_mask(plan: Plan) -> bool:
    recomputes = plan.saves_input and not plan.spec.residual
    return plan.differentiable and not recomputes and activations.is_masked(plan.activation)


class Normalizer:
    def __init__(self, plan: Plan, x_pitch: int = 0, world: int = 1, given_moments: int = 0) -> None:
        widest = max(dtype.itemsize for dtype in (plan.dtype, plan.out_dtype, plan.residual_dtype))
        self.statistics = Statistics(plan, plan.shape, plan.strides, widest, world, given_moments)
        self._plan, self._x_pitch, self._world, self._scratch = plan, x_pitch, world, self.statistics.scratch
        self._is_deferred = plan.spec.role == "deferred"
        self._mask_size = (plan.mask_size or self.statistics.layout.mask_bytes) if saves_mask(plan) else None
        self._forward_steps: dict[tuple[int, int], Steps] = {}
        self._backward_steps: dict[tuple[Gradients, bool, int, int], Steps] = {}
        steps = self._plan_forward(0, 0)
        if plan.differentiable:  # Beyond the profile? Say so now.
            self.statistics.steps(backward=True, activation=plan.activation, reduces=True)
        launches = 1 + (steps.reduce is not None) + (steps.merge is not None)
        self.description = f"{self.statistics.layout.kind}, {launches} launch{'es' if launches > 1 else ''}"

    def _like(self, x: Tensor | None, dtype: torch.dtype) -> Tensor:
        is_alike = x is not None and x.dtype == dtype and x.stride() == self._plan.strides
        return torch.empty_like(x) if is_alike else self._plan.new_output(dtype)  # type: ignore[arg-type]

    def forward(self, t: Operands, partials: Tensor | None = None) -> tuple[Result, NormSaved]:
        plan, known = self._plan, 0 if t.moments is None else self._known(t.moments)
        out = plan.destination(t)
        key = (plan.pitch(out), known)
        steps = self._forward_steps.get(key) or self._plan_forward(*key)
        moments = partials = self.statistics.moments(steps, t, partials, known)
        out = self._like(t.x, plan.out_dtype) if out is None and not self._is_deferred else out
        table = self._scratch(4) if plan.differentiable or self._is_deferred else None
        mask = self._mask_size and torch.empty(self._mask_size, dtype=torch.uint8, device=plan.device)
        if self._world > 1 and partials is not None:
            partials = ranks.gather(partials.view(-1)[: 2 * self.statistics.channels + 1], t.group)
        residual, shortcut = (t.residual, None) if t.deferred is None else (t.deferred.source, t.deferred.table)
        steps.apply(
            x=t.x, partials=partials, residual=residual, shortcut=shortcut, out=out, mask_bits=mask, weight=t.weight,
            bias=t.bias, running_mean=t.running_mean, running_var=t.running_var, counter=t.counter, saved=table,
            offset=t.input_bias, slopes=t.slopes, drop_scale=t.drop_scale, second=(second := plan.new_copy()),
            momentum=t.momentum, eps=t.eps, slope=t.slope,
        )  # fmt: skip
        if plan.spec.passes_input:
            moments = moments if steps.merge and self._world == 1 else self._scratch(4, 0)
            return Result(out, moments=moments), NormSaved(table, mask)
        return Result(out, second), NormSaved(table, mask)

    def _known(self, moments: Tensor) -> int:
        """The channels whose moments need not be taken again."""
        plan, statistics, known = self._plan, self.statistics, moments.shape[1]
        fits = known < statistics.channels and known % VECTOR == statistics.channels % VECTOR == 0
        suits = statistics.positions == 1 and plan.takes_slices and plan.training and self._world == 1
        return known if fits and suits and not plan.profile.needs_int64(statistics.layout.numel) else 0

    def _plan_forward(self, out_pitch: int, known: int) -> Steps:
        plan = self._plan
        steps = self._forward_steps[out_pitch, known] = self.statistics.steps(
            backward=False, activation=plan.activation, reduces=plan.training, applies=not self._is_deferred,
            merges=plan.spec.passes_input or known > 0, pitches=Pitches(self._x_pitch, out_pitch), known=known,
        )  # fmt: skip
        return steps

    def backward(
        self, grad: Tensor, fork_grad: Tensor | None, t: Operands, saved: Saved, needs: Gradients
    ) -> Gradients:
        plan, x = self._plan, t.x
        key = (needs, fork_grad is not None, plan.pitch(grad), plan.pitch(fork_grad))
        reduce, merge, apply, depth = self._backward_steps.get(key) or self._plan_backward(*key)
        dx = self._like(x, plan.dtype) if needs.x or needs.input_bias else None
        # The gradient before the activation is the residual's. Once stored, it is all that the second pass needs.
        dz = self._like(x, plan.residual_dtype) if needs.residual else None
        dweight = torch.empty_like(t.weight) if needs.weight else None
        dbias = torch.empty_like(t.bias) if needs.bias else None
        offset_sums = self._sums_of(apply if plan.training else reduce or apply) if needs.input_bias else None
        slope_sums = self._sums_of(reduce or apply) if needs.slopes else None
        common = dict(
            x=x, weight=t.weight, saved=saved.table, offset=t.input_bias, slopes=t.slopes, drop_scale=t.drop_scale,
            slope=t.slope, share=1 / self.statistics.count,
        )  # fmt: skip
        sources = {"grad": grad, "fork_grad": fork_grad, "residual": t.residual, "mask_bits": saved.mask}
        inputs, parameters = {"dx": dx, "offset_sums": offset_sums}, {"dweight": dweight, "dbias": dbias}
        if reduce is None:
            apply(**common, **sources, **inputs, **parameters, dresidual=dz, slope_sums=slope_sums)
        else:
            # In eval mode, the input's gradient need not wait for the sums.
            partials, (early, late) = self._scratch(2 * depth), ({}, inputs) if plan.training else (inputs, {})
            reduce(**common, **sources, **early, merged=partials, dresidual=dz, slope_sums=slope_sums)
            if merge:
                partials, parameters = self.statistics.add_up(merge, partials, saved.table, dweight, dbias), {}
            if (late and dx is not None) or not merge:
                partials = ranks.add_up(partials, t.group) if self._world > 1 else partials
                apply(**common, **(sources if dz is None else {"grad": dz}), **late, **parameters, partials=partials)
        doffset = None if offset_sums is None else offset_sums.sum(0).to(t.input_bias.dtype)
        dslopes = None if slope_sums is None else slope_sums.sum(0).to(t.slopes.dtype)
        dx = dx if needs.x else None
        return Gradients(dx, input_bias=doffset, weight=dweight, bias=dbias, residual=dz, slopes=dslopes)

    def _sums_of(self, launch: Launch) -> Tensor:
        """A row for each partial sum that a backward launch takes of a channel."""
        return self._scratch(launch.programs // launch.argument("blocks") * self.statistics.layout.copies)

    def _plan_backward(self, needs: Gradients, forked: bool, pitch: int, fork_pitch: int) -> Steps:
        applies = self._plan.training and (needs.x or needs.input_bias)
        steps = self._backward_steps[needs, forked, pitch, fork_pitch] = self.statistics.steps(
            backward=True, activation=self._plan.activation, reduces=needs.weight or needs.bias or applies,
            applies=applies, reactivates=not needs.residual, pitches=Pitches(self._x_pitch, pitch, fork_pitch),
            passes_input=forked and self._plan.spec.passes_input,
        )  # fmt: skip
        return steps

    def mask(self, saved: Saved) -> Tensor | None:
        plan, layout = self._plan, self.statistics.layout
        if saved.mask is not None and layout.kind == "ragged":
            return unpack_ragged(saved.mask, layout).as_strided(plan.shape, plan.strides)
        return None if saved.mask is None else unpack_bits(saved.mask, layout.vector, plan.shape, plan.strides)
