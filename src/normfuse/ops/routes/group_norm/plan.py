"""Group and instance norm's launches."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from normfuse.ops import activations
from normfuse.ops.chain.plan import Declined, Plan, Request, Saved
from normfuse.ops.chain.spec import ChainSpec, Gradients, Operands
from normfuse.ops.layout.form import has_channels_last, strides_of
from normfuse.ops.routes.group_norm import tuning
from normfuse.ops.shared.memory import cdiv, ceil_power_of_2, same_places
from normfuse.ops.shared.registered import like_needed
from normfuse.ops.shared.samples import Samples, Walk
from normfuse.runtime.compat.tensors import group_norm_keeps_format, suggests_channels_last
from normfuse.runtime.launch import Launch
from normfuse.runtime.plans import accumulator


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
        channels_last = spec.norm.kind == "group" and suggests_channels_last(x) and group_norm_keeps_format(x.device)
    kept = spec.keeps_order and same_places(x.shape, x.stride(), strides_of(x.shape, channels_last))
    return x.stride() if kept else strides_of(x.shape, channels_last)


class GroupNormPlan(Plan):
    stages = ("relay", "input bias", "ending", "norm")
    norms = ("group", "instance")
    extras = frozenset({"dtype", "fork_dtype", "prelu"})
    description = "by sample"

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        t, norm = request.operands, self.spec.norm
        self.shape = t.x.shape
        self.strides = self.input_strides = output_strides(self.spec, t.x)
        self.takes_slices = not request.traced and t.x.dim() > 2
        self.group_width = self.shape[1] // norm.groups if norm.kind == "group" else 1
        self.accumulator = accumulator(self.dtype)
        self._per_sample = (t.conv_bias is not None and t.conv_bias.dim() == 2, self.spec.modulated)
        self._masked = self.differentiable and self.spec.residual and activations.is_masked(self.activation)

    @classmethod
    def choose(cls, request: Request) -> Plan | Declined:
        if not request.spec.norm.by_sample or request.spec.pool:
            return Declined(None)
        plan = cls(request)
        reason = plan.why_not_added(request.operands.residual)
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
        return self.new_output() if out is None else out, (self.scratch(5), mask)

    def forward(self, t: Operands) -> tuple[Any, Saved]:
        out, (table, mask) = self.allocate(self.destination(t))
        pitch, second, scalars = self.pitch(out), self.new_copy(), (t.eps, t.slope)
        if pitch not in self._forward_steps:
            self._forward_steps[pitch] = self._plan(False, out_pitch=pitch)
        reduce, merge, apply, splits, _ = self._forward_steps[pitch]
        if reduce and merge:
            partials = self.scratch(2 * splits)
            reduce((t.x, partials, *[None] * 9), scalars)
            merge((partials, t.conv_bias, table), (t.eps,))
        apply((t.x, None, table, t.conv_bias, t.weight, t.bias, t.slopes, t.residual, out, second, mask), scalars)
        if t.running_mean is not None:
            self._move_averages(t, table)
        return out if second is None else (out, second), (table, mask, self.scratch(0)) if self.spec.passes_input else (
            table,
            mask,
        )

    def _move_averages(self, t: Operands, table: Tensor) -> None:
        mean, count = table[0] if t.conv_bias is None else table[0] + t.conv_bias.detach(), self.samples.positions
        for average, values in ((t.running_mean, mean), (t.running_var, table[3] * (count / (count - 1)))):
            average.data.copy_((1 - t.momentum) * average.to(values.dtype) + t.momentum * values.mean(0))

    def backward(
        self, grad: Tensor, fork_grad: Tensor | None, t: Operands, saved: Saved, needs: Gradients
    ) -> Gradients:
        (table, mask, *_), key = saved, (needs, fork_grad is not None, self.pitch(grad), self.pitch(fork_grad))
        steps = self._backward_steps.get(key) or self._backward_steps.setdefault(key, self._plan_backward(*key))
        dx = self.new_output(self.dtype) if needs.x else None
        # The gradient before the activation is the residual's. Once stored, it is all that the second pass needs.
        dz = self.new_output(self.residual_dtype) if needs.residual else None
        merged, numbers = self.scratch(6), (table, t.weight, t.slopes)
        sources = (grad, fork_grad, t.x, t.residual, mask)
        if steps.reduce and steps.merge:
            partials = self.scratch(3 * steps.splits)
            steps.reduce((*sources, *numbers, partials, None, dz, None), (t.slope,))
            steps.merge((partials, t.weight, table, merged))
            if dz is not None:
                sources = (dz, fork_grad if self.spec.passes_input else None, t.x, None, None)
            if needs.x:
                steps.apply((*sources, *numbers, None, merged, None, dx), (t.slope,))
        else:
            steps.apply((*sources, *numbers, None, merged, dz, dx), (t.slope,))
        found = like_needed((t.conv_bias, t.weight, t.bias, t.slopes), (*needs[2:5], needs.slopes))
        if steps.parameters:
            steps.parameters((merged, *found))
        return Gradients(dx, None, found[0], found[1], found[2], dz, found[3])

    def _plan_backward(self, needs: Gradients, forked: bool, pitch: int, fork_pitch: int) -> Steps:
        from normfuse.ops.routes.group_norm.kernels_groups import parameters_kernel

        steps = self._plan(
            True, needs.residual, forked and self.spec.passes_input, grad_pitch=pitch, fork_pitch=fork_pitch
        )
        if not any((*needs[2:5], needs.slopes)):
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
            return self._launch(kernel, **fixed, WHOLE=schedule.reduce is None, ACTIVATION=activation)

        if schedule.reduce is None:
            return Steps(None, None, over_data(schedule.apply, self.activation, **pitches))
        if backward:
            reduce = over_data(schedule.reduce, self.activation, **pitches)
        else:
            reduce = over_data(schedule.reduce, None, out_pitch=0)
        if samples.numel * samples.itemsize >= tuning.ONE_WAVE_BYTES:
            reduce.options.pop("launch_pdl", None)
        splits, run = reduce.argument("splits"), reduce.argument("span") * reduce.argument("TILING")[2]
        rows = max(ceil_power_of_2(splits), 16)
        columns = min(ceil_power_of_2(self.group_width), max(2048 // rows, 1))
        merge = self._launch(
            kernels_groups.merge_sums_kernel if backward else kernels_groups.merge_moments_kernel,
            programs=groups["plane"] // self.group_width, warps=max(rows * columns // 512, 1), tile=rows * columns,
            channels=samples.channels, positions=samples.positions, splits=splits, run=run, **groups,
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
        return -saved[0][0], saved[0][4]

    def mask(self, saved: Saved) -> Tensor | None:
        return saved[1].bool() if self._masked else None
