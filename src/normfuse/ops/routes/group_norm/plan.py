"""Group and instance norm's launches."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from normfuse.ops import activations
from normfuse.ops.chain.operands import Gradients, Operands, Result
from normfuse.ops.chain.plan import Declined, Plan, Request, Saved, Takes
from normfuse.ops.chain.spec import ChainSpec
from normfuse.ops.layout.form import has_channels_last, strides_of
from normfuse.ops.routes.group_norm import tuning
from normfuse.ops.shared.memory import cdiv, ceil_power_of_2, same_places
from normfuse.ops.shared.registered import like_needed
from normfuse.ops.shared.samples import Samples, Walk
from normfuse.runtime import backend
from normfuse.runtime.compat.tensors import suggests_channels_last
from normfuse.runtime.launch import ONE_WAVE_BYTES, Launch
from normfuse.runtime.plans import accumulator

_ANY = "group instance float32_out input_bias embedding modulated residual activation prelu dtype"


class GroupSaved(NamedTuple):
    table: Tensor
    """For each sample and channel: the centre, invstd, a deviation that backward needs, variance and bias."""
    mask: Any


class PerSample(NamedTuple):
    """Whether these have a row for each sample."""

    offset: bool
    parameters: bool


class Steps(NamedTuple):
    """The launches of one direction. Without `reduce` and `merge`, `apply` does their work too."""

    reduce: Launch | None
    merge: Launch | None
    apply: Launch
    splits: int = 0
    parameters: Launch | None = None


def output_strides(spec: ChainSpec, x: Tensor) -> tuple[int, ...]:
    channels_last = has_channels_last(x)
    if channels_last and not spec.keeps_order:
        channels_last = suggests_channels_last(x) and spec.norm.row.keeps_format(x.device)
    kept = spec.keeps_order and same_places(x.shape, x.stride(), strides_of(x.shape, channels_last))
    return x.stride() if kept else strides_of(x.shape, channels_last)


class GroupNormPlan(Plan):
    takes = (
        Takes("by_sample training", f"{_ANY} fork fork_dtype destination"),
        Takes("by_sample training", f"{_ANY} passes_input"),
    )
    saved_type, description = GroupSaved, "by sample"

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        t, norm = request.operands, self.spec.norm
        self.shape = t.x.shape
        self.strides = self.input_strides = output_strides(self.spec, t.x)
        self.takes_slices = not request.traced and t.x.dim() > 2
        self.group_width = self.shape[1] // norm.groups if norm.groups else 1
        self.accumulator = accumulator(self.dtype)
        self._per_sample = PerSample(t.input_bias is not None and t.input_bias.dim() == 2, self.spec.modulated)
        self._masked = self.differentiable and self.spec.residual and activations.is_masked(self.activation)

    @classmethod
    def choose(cls, request: Request) -> Plan | Declined:
        plan = cls(request)
        reason = plan.why_not_added(request.operands.residual)
        if backend.backend() == "auto" and not request.traced and not tuning.beats_library(plan.shape):
            reason = "with so few positions, its table for each sample and channel would outweigh the input"
        return Declined(reason) if reason else plan

    def build(self) -> None:
        self.samples = Samples.of(self.shape, self.strides, self.dtype.itemsize)
        self._forward_steps = {0: self._plan(False, out_pitch=0)}
        self._backward_steps: dict[tuple[Gradients, bool, int, int], Steps] = {}
        if self.differentiable:  # Beyond the profile? Say so now.
            self._plan_backward(Gradients(x=True, weight=True), False, 0, 0)
        launches = "1 launch" if self._forward_steps[0].reduce is None else "3 launches"
        self.description = f"by sample, {'rows' if self.samples.channels_last else 'planes'}, {launches}"

    def scratch(self, rows: int) -> Tensor:
        """Rows of one number for each sample and channel."""
        shape = (rows, *self.shape[:2])
        return torch.empty_strided(shape, strides_of(shape, False), dtype=self.accumulator, device=self.device)

    def allocate(self, out: Tensor | None = None) -> tuple[Any, Saved]:
        mask = self.new_output(torch.uint8) if self._masked else None
        return self.new_output() if out is None else out, GroupSaved(self.scratch(5), mask)

    def forward(self, t: Operands) -> tuple[Result, Saved]:
        out, saved = self.allocate(self.destination(t))
        pitch, second = self.pitch(out), self.new_copy()
        if pitch not in self._forward_steps:
            self._forward_steps[pitch] = self._plan(False, out_pitch=pitch)
        reduce, merge, apply, splits, _ = self._forward_steps[pitch]
        if reduce and merge:
            partials = self.scratch(2 * splits)
            reduce(x=t.x, partials=partials, eps=t.eps, slope=t.slope)
            merge(partials=partials, offset=t.input_bias, table=saved.table, eps=t.eps)
        apply(
            x=t.x, table=saved.table, offset=t.input_bias, weight=t.weight, bias=t.bias, slopes=t.slopes,
            residual=t.residual, out=out, second=second, mask_bytes=saved.mask, eps=t.eps, slope=t.slope,
        )  # fmt: skip
        if t.running_mean is not None:
            self._move_averages(t, saved.table)
        return Result(out, second, moments=self.scratch(0) if self.spec.passes_input else None), saved

    def _move_averages(self, t: Operands, table: Tensor) -> None:
        (centre, _, _, variance, _), count = table, self.samples.positions
        mean = centre if t.input_bias is None else centre + t.input_bias.detach()
        for average, values in ((t.running_mean, mean), (t.running_var, variance * (count / (count - 1)))):
            average.data.copy_((1 - t.momentum) * average.to(values.dtype) + t.momentum * values.mean(0))

    def backward(
        self, grad: Tensor, fork_grad: Tensor | None, t: Operands, saved: Saved, needs: Gradients
    ) -> Gradients:
        key = (needs, fork_grad is not None, self.pitch(grad), self.pitch(fork_grad))
        steps = self._backward_steps.get(key) or self._backward_steps.setdefault(key, self._plan_backward(*key))
        dx = self.new_output(self.dtype) if needs.x else None
        # The gradient before the activation is the residual's. Once stored, it is all that the second pass needs.
        dz, merged = self.new_output(self.residual_dtype) if needs.residual else None, self.scratch(6)
        common = {"x": t.x, "table": saved.table, "weight": t.weight, "slopes": t.slopes, "slope": t.slope}
        sources = {"grad": grad, "fork_grad": fork_grad, "residual": t.residual, "mask_bytes": saved.mask}
        if steps.reduce and steps.merge:
            partials = self.scratch(3 * steps.splits)
            steps.reduce(**common, **sources, partials=partials, dresidual=dz)
            steps.merge(partials=partials, weight=t.weight, table=saved.table, merged=merged)
            if dz is not None:
                sources = {"grad": dz, "fork_grad": fork_grad if self.spec.passes_input else None}
            if needs.x:
                steps.apply(**common, **sources, merged=merged, dx=dx)
        else:
            steps.apply(**common, **sources, merged=merged, dresidual=dz, dx=dx)
        d = Gradients(*like_needed(t.inputs, needs._replace(x=False, residual=False)))
        if steps.parameters:
            steps.parameters(merged=merged, doffset=d.input_bias, dweight=d.weight, dbias=d.bias, dslopes=d.slopes)
        return d._replace(x=dx, residual=dz)

    def _plan_backward(self, needs: Gradients, forked: bool, pitch: int, fork_pitch: int) -> Steps:
        from normfuse.ops.routes.group_norm.kernels_groups import parameters_kernel

        steps = self._plan(
            True, needs.residual, forked and self.spec.passes_input, grad_pitch=pitch, fork_pitch=fork_pitch
        )
        if not (needs.input_bias or needs.weight or needs.bias or needs.slopes):
            return steps
        rows = 16 if self.samples.count <= 64 else 128
        parameters = self._launch(
            parameters_kernel, programs=cdiv(self.samples.channels, 16), warps=rows // 16, tile=rows * 16,
            samples=self.samples.count, channels=self.samples.channels, BLOCK_SAMPLES=rows, BLOCK=16,
        )  # fmt: skip
        return steps._replace(parameters=parameters)

    def _plan(self, backward: bool, stores_dz: bool = False, relays: bool = False, **pitches: int) -> Steps:
        from normfuse.ops.routes.group_norm import kernels, kernels_groups

        samples, profile = self.samples, self.profile
        schedule = tuning.choose_schedule(samples, self.group_width, backward, profile.cores)
        int64 = profile.needs_int64(max(samples.numel, 6 * samples.count * samples.channels))
        groups = {"plane": samples.count * samples.channels, "group_width": self.group_width}

        def over_data(walk: Walk, activation: str | None, **pitches: int) -> Launch:
            fixed = samples.arguments(walk._replace(tile=min(walk.tile, profile.max_tile)), int64) | groups
            fixed |= {name: pitch // samples.vector or None for name, pitch in pitches.items()}
            fixed |= {"RELAYS": relays} if backward else {}
            kernel = kernels.group_backward_kernel if backward else kernels.group_forward_kernel
            fixed["starts_early"] = walk is not schedule.reduce or samples.numel * samples.itemsize < ONE_WAVE_BYTES
            return self._launch(kernel, **fixed, WHOLE=schedule.reduce is None, ACTIVATION=activation)

        if schedule.reduce is None:
            return Steps(None, None, over_data(schedule.apply, self.activation, **pitches))
        if backward:
            reduce = over_data(schedule.reduce, self.activation, **pitches)
        else:
            reduce = over_data(schedule.reduce, None, out_pitch=0)
        splits = reduce.argument("splits")
        own = {} if backward else {"run": reduce.argument("span") * reduce.argument("TILING").rows}
        rows = max(ceil_power_of_2(splits), 16)
        columns = min(ceil_power_of_2(self.group_width), max(2048 // rows, 1))
        merge = self._launch(
            kernels_groups.merge_sums_kernel if backward else kernels_groups.merge_moments_kernel,
            programs=groups["plane"] // self.group_width, warps=max(rows * columns // 512, 1), tile=rows * columns,
            channels=samples.channels, positions=samples.positions, splits=splits, **own, **groups,
            BLOCK_SPLITS=rows, BLOCK=columns, INT64=int64,
        )  # fmt: skip
        pitches |= {"grad_pitch": 0} if stores_dz else {}
        return Steps(
            reduce, merge, over_data(schedule.apply, None if stores_dz else self.activation, **pitches), splits
        )

    def _launch(self, kernel: Any, **fixed: Any) -> Launch:
        double = self.dtype == torch.float64
        return Launch(
            kernel, self.profile, self.device, double=double, **fixed,
            PER_SAMPLE=self._per_sample, DOUBLE=double, DEPENDENT=self.profile.dependent_launch,
        )  # fmt: skip

    def biases(self, saved: Saved) -> tuple[Tensor | None, Tensor]:
        """The centre is the input's bias, negated, plus a number for each group, which the norm takes away."""
        centre, *_, bias = saved.table
        return -centre, bias

    def mask(self, saved: Saved) -> Tensor | None:
        return saved.mask.bool() if self._masked else None
