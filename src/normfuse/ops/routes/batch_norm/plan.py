"""Batch norm's launches."""

import functools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from normfuse.ops import activations
from normfuse.ops.chain import ranks
from normfuse.ops.chain.plan import Declined, Deferred, Plan, Request, Saved
from normfuse.ops.chain.spec import Gradients, Operands
from normfuse.ops.layout.form import strides_of
from normfuse.ops.routes.batch_norm import tuning
from normfuse.ops.routes.batch_norm.layout import Layout, as_columns, division, unpack_ragged
from normfuse.ops.routes.batch_norm.tuning import Pass
from normfuse.ops.shared.autograd import unpack_bits
from normfuse.ops.shared.memory import VECTOR, cdiv, ceil_power_of_2, dense_strides, miniature
from normfuse.runtime.launch import Launch
from normfuse.runtime.plans import accumulator


class Steps(NamedTuple):
    """The launches of one direction. `apply` reads what `merge` wrote, or else what `reduce` wrote, or else neither."""

    reduce: Launch | None
    merge: Launch | None
    apply: Launch
    depth: int
    """Partial results that `reduce` writes for each channel."""


class Pitches(NamedTuple):
    """Of the tensors that are slices of wider ones, and zero for the others."""

    x: int = 0
    out: int = 0
    """The output's, or in backward its gradient's."""
    fork: int = 0


_DENSE = Pitches()
_NOTHING = (None,) * 14


def output_strides(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> tuple[int, ...]:
    """The strides of PyTorch's output for `x`."""
    channels_last = {4: torch.channels_last, 5: torch.channels_last_3d}.get(x.dim(), torch.contiguous_format)
    if x.is_contiguous() or x.is_contiguous(memory_format=channels_last):
        return x.stride()
    # For other strides it depends on the device and on whether cuDNN takes the call, so ask with a miniature.
    small = miniature(x, x.device)
    ones = next((tensor for tensor in (weight, bias) if tensor is not None), x).new_ones(small.shape[1])
    output = F.batch_norm(small, ones, ones, None if weight is None else ones, None if bias is None else ones)
    return dense_strides(x.shape, output.stride())


class BatchNormPlan(Plan):
    stages = ("relay", "input bias", "before", "ending", "norm")
    norms = ("batch", "frozen_batch", "instance")
    extras = frozenset({"before", "drops", "dtype", "fork_dtype", "prelu"})
    description = "batch norm"

    def __init__(self, request: Request, strides: tuple[int, ...] | None = None) -> None:
        super().__init__(request)
        t = request.operands
        self.shape = t.x.shape
        own_strides = strides is None
        if own_strides and self.spec.keeps_order:
            strides = dense_strides(self.shape, t.x.stride())
        elif own_strides and self.spec.norm.kind == "instance":
            strides = strides_of(self.shape, False)
        self.strides = self.input_strides = strides or output_strides(t.x, t.weight, t.bias)
        self.takes_slices = not request.traced and self.spec.role is None
        self._x_pitch = self.pitch(t.x) if own_strides else 0
        if self._x_pitch:
            self.input_strides = t.x.stride()
        self.world, self.deferred = t.group.size() if t.group else 1, self.spec.role == "deferred"
        self.accumulator, self.channels = accumulator(self.dtype), self.shape[1]
        self.count = t.x.numel() // self.channels
        self.positions = self.strides[1] if self.channels > 1 else 1
        self.saves_input = self.spec.norm.kind != "frozen_batch" or activations.is_smooth(self.activation)
        recomputes = self.saves_input and not self.spec.residual
        self.saves_mask = self.differentiable and not recomputes and activations.is_masked(self.activation)
        if self.saves_mask and request.traced:
            from torch.fx.experimental.symbolic_shapes import statically_known_true as known

            # The layout may depend on sizes that are not known yet, but its vectors are at least this long.
            unit = self.channels if known(self.positions == 1) else self.positions
            self.mask_size = t.x.numel() // next(size for size in (8, 4, 2, 1) if known(unit % size == 0))

    @classmethod
    def choose(cls, request: Request) -> Plan | Declined:
        spec = request.spec
        if spec.norm.by_sample or spec.modulated or spec.pool or (spec.input_bias and not spec.pre_activation):
            return Declined(None)
        plan = cls(request)
        reason = plan.why_not_added(request.operands.residual)
        if spec.drop_path and plan.strides[0] * plan.shape[0] != plan.count * plan.channels and plan.shape[0] > 1:
            reason = "the samples do not lie one after another"
        return Declined(reason) if reason else plan

    def build(self, given_moments: int = 0) -> None:
        """`given_moments` counts the partial results that a convolution's kernel brings."""
        channels, activation = self.channels, self.activation
        outer, samples = self.count // self.positions, self.shape[0] if self.spec.drop_path else 1
        self.layout = tuning.choose_layout(outer, channels, self.positions, self.dtype.itemsize, samples)
        if given_moments:
            self.layout = as_columns(self.count, channels, 1)
        self.mask_size = self.mask_size or self.layout.mask_bytes
        self._given_moments = given_moments
        self._widest = max(dtype.itemsize for dtype in (self.dtype, self.out_dtype, self.residual_dtype))
        self._forward_steps: dict[tuple[int, int], Steps] = {}
        self._backward_steps: dict[tuple[Gradients, bool, int, int], Steps] = {}
        steps = self._plan_forward(0, 0)
        if self.differentiable:
            self.steps(backward=True, activation=activation, reduces=True)  # Beyond the profile? Say so now.
        launches = 1 + (steps.reduce is not None) + (steps.merge is not None)
        self.description = f"{self.layout.kind}, {launches} launch{'es' if launches > 1 else ''}"

    def scratch(self, rows: int, channels: int | None = None) -> Tensor:
        """Rows of one number a channel. `empty_strided` parses its arguments in half the time that `empty` does."""
        channels = self.channels if channels is None else channels
        return torch.empty_strided((rows, channels), (channels, 1), dtype=self.accumulator, device=self.device)

    def _like(self, x: Tensor | None, dtype: torch.dtype) -> Tensor:
        return self.new_output(dtype) if x is None or self._x_pitch or x.dtype != dtype else torch.empty_like(x)

    def allocate(self, x: Tensor | None = None, out: Tensor | None = None) -> tuple[Any, Saved]:
        """The table has the mean, invstd, scale and bias. Across ranks, their count takes the scale's place."""
        if self.deferred:
            return None, (self.scratch(4), None)
        table = self.scratch(4) if self.differentiable else None
        mask = torch.empty(self.mask_size, dtype=torch.uint8, device=self.device) if self.saves_mask else None
        return self._like(x, self.out_dtype) if out is None else out, (table, mask)

    def forward(self, t: Operands, partials: Tensor | None = None) -> tuple[Any, Saved]:
        """A relay's moments follow what it saves."""
        x, weight, scalars, out = t.x, t.weight, t.scalars, self.destination(t)
        offset = t.conv_bias if self.spec.input_bias else None
        known = 0 if t.moments is None else self._known(t.moments)
        key = (self.pitch(out), known)
        reduce, merge, apply, depth = self._forward_steps.get(key) or self._plan_forward(*key)
        if reduce:
            partials = self.scratch(3 * depth + 1, self.channels - known)
            source = x.detach()[:, known:] if known else x
            reduce((source, None, None, partials, *_NOTHING[:10], offset, None, None, None), scalars)
        if merge:
            earlier, unmerged, partials = t.moments if known else None, partials, self.scratch(4)
            merge((None, earlier, unmerged, partials, *_NOTHING[:4], weight, *_NOTHING[5:]), scalars)
        out, (table, mask) = result = self.allocate(x, out)
        if self.spec.passes_input:
            result = out, (table, mask, partials if merge and self.world == 1 else self.scratch(4, 0))
        if self.world > 1 and partials is not None:
            partials = ranks.gather(partials.view(-1)[: 2 * self.channels + 1], t.group)
        added = (t.residual, None) if t.deferred is None else (t.deferred.source, t.deferred.table)
        second = self.new_copy()
        extras = (offset, t.slopes, t.drop_scale, second)
        apply((x, None, partials, None, *added, out, mask, weight, t.bias, *t.buffers, table, *extras), scalars)
        return result if second is None else ((out, second), result[1])

    def _known(self, moments: Tensor) -> int:
        """The channels whose moments need not be taken again."""
        known, channels_last = moments.shape[1], self.positions == 1 and self.takes_slices
        fits = known < self.channels and known % VECTOR == self.channels % VECTOR == 0
        return known if fits and channels_last and self.training and self.world == 1 and not self._wide() else 0

    def _wide(self) -> bool:
        return self.profile.needs_int64(self.layout.numel)

    def _plan_forward(self, out_pitch: int, known: int) -> Steps:
        steps = self._forward_steps[out_pitch, known] = self.steps(
            backward=False,
            activation=self.activation,
            reduces=self.training,
            applies=not self.deferred,
            given=self._given_moments,
            merges=self.spec.passes_input or known > 0,
            pitches=Pitches(self._x_pitch, out_pitch),
            known=known,
        )
        return steps

    def backward(
        self, grad: Tensor, fork_grad: Tensor | None, t: Operands, saved: Saved, needs: Gradients
    ) -> Gradients:
        x, weight, bias, (table, mask, *_) = t.x, t.weight, t.bias, saved
        key = (needs, fork_grad is not None, self.pitch(grad), self.pitch(fork_grad))
        reduce, merge, apply, depth = self._backward_steps.get(key) or self._plan_backward(*key)
        offset = t.conv_bias if self.spec.input_bias else None
        sums_dx = needs.conv_bias and offset is not None
        dx = self._like(x, self.dtype) if needs.x or sums_dx else None
        # The gradient before the activation is the residual's. Once stored, it is all that the second pass needs.
        dz = self._like(x, self.residual_dtype) if needs.residual else None
        dweight = torch.empty_like(weight) if needs.weight else None
        dbias = torch.empty_like(bias) if needs.bias else None
        extras = (offset, t.slopes, t.drop_scale)
        offset_sums = self._sums_of(apply if self.training else reduce or apply) if sums_dx else None
        slope_sums = self._sums_of(reduce or apply) if needs.slopes else None
        sources, scalars = (grad, fork_grad, x, t.residual, mask, weight, table), (t.slope, 1 / self.count)
        if reduce is None:
            apply((*sources, None, None, dz, dx, dweight, dbias, *extras, offset_sums, slope_sums), scalars)
        else:
            partials, parameters = self.scratch(2 * depth), (dweight, dbias)
            early, late = ((None, None), (dx, offset_sums))[:: 1 if self.training else -1]
            reduce((*sources, None, partials, dz, early[0], None, None, *extras, early[1], slope_sums), scalars)
            if merge:
                unmerged, partials, parameters = partials, self.scratch(2), (None, None)
                merge((*_NOTHING[:6], table, unmerged, partials, None, None, dweight, dbias, *_NOTHING[:5]), scalars)
            if late[0] is not None or not merge:
                partials = ranks.add_up(partials, t.group) if self.world > 1 else partials
                sources = sources if dz is None else (dz, None, x, None, None, weight, table)
                apply((*sources, partials, None, None, late[0], *parameters, *extras, late[1], None), scalars)
        doffset = None if offset_sums is None else offset_sums.sum(0).to(t.conv_bias.dtype)
        dslopes = None if slope_sums is None else slope_sums.sum(0).to(t.slopes.dtype)
        return Gradients(dx if needs.x else None, None, doffset, dweight, dbias, dz, dslopes)

    def _sums_of(self, launch: Launch) -> Tensor:
        """A row for each partial sum that a backward launch takes of a channel."""
        return self.scratch(launch.programs // launch.argument("blocks") * self.layout.copies)

    def _plan_backward(self, needs: Gradients, forked: bool, pitch: int, fork_pitch: int) -> Steps:
        needs_dx = needs.x or (needs.conv_bias and self.spec.input_bias)
        steps = self._backward_steps[needs, forked, pitch, fork_pitch] = self.steps(
            backward=True,
            activation=self.activation,
            reduces=needs.weight or needs.bias or (self.training and needs_dx),
            applies=self.training and needs_dx,
            reactivates=not needs.residual,
            pitches=Pitches(self._x_pitch, pitch, fork_pitch),
            passes_input=forked and self.spec.passes_input,
        )
        return steps

    def mask(self, saved: Saved) -> Tensor | None:
        if not self.saves_mask:
            return None
        if self.layout.kind == "ragged":
            return unpack_ragged(saved[1], self.layout).as_strided(self.shape, self.strides)
        return unpack_bits(saved[1], self.layout.vector, self.shape, self.strides)

    def defer(self, t: Operands, saved: Saved) -> tuple[Tensor, Deferred]:
        return t.x.detach(), Deferred(t.x, saved[0])

    def accepts(self, deferred: Plan) -> bool:
        return deferred.spec.conv is None and super().accepts(deferred)

    def steps(
        self,
        *,
        backward: bool,
        activation: str | None,
        reduces: bool,
        applies: bool = True,
        reactivates: bool = True,
        given: int = 0,
        merges: bool = False,
        pitches: Pitches = _DENSE,
        known: int = 0,
        passes_input: bool = False,
    ) -> Steps:
        layout, launch = self.layout, functools.partial(self._launch, backward, passes_input=passes_input)
        schedule = tuning.choose_schedule(layout, self.dtype.itemsize, backward, self.profile, self._widest)
        # Ranks exchange merged results, and a product brings too many to merge twice.
        if merges or self.world > 1 or given:
            schedule = schedule._replace(launches=3)
        block = schedule.block_columns
        assert schedule.launches > 1 or layout.copies == 1, "one program must see all of a channel"
        tiles = schedule.apply if applies else schedule.apply._replace(programs=1, run=0)
        if schedule.launches == 1 or not reduces:
            whole = schedule.apply if backward else tiles  # In eval mode, backward's one pass writes all gradients.
            return Steps(None, None, launch(layout, block, whole, activation, pitches=pitches), 0)
        reduce, depth = None, given
        if known:
            new = tuning.choose_layout(self.count, self.channels - known, 1, self.dtype.itemsize)
            _, columns, walk, _ = tuning.choose_schedule(new, self.dtype.itemsize, False, self.profile)
            reduce = launch(new, columns, walk, None, pitches=Pitches(pitches.x or self.channels))
            depth = reduce.programs // new.blocks(columns) * new.copies
        elif not given:
            read = pitches if backward else Pitches(pitches.x)
            reduce = launch(layout, block, schedule.reduce, activation if backward else None, pitches=read)
            depth = reduce.programs // layout.blocks(block) * layout.copies
        merge = None
        if schedule.launches == 3:
            channels = as_columns(1, self.channels, 1)
            narrow = min(ceil_power_of_2(min(self.channels, max(8, cdiv(self.channels, self.profile.cores)))), 256)
            merge = self._launch(backward, channels, narrow, Pass(2048, 8, 1, programs=1), None, depth, known=known)
        unmerged = 0 if merge else depth
        if self.world > 1 and not backward:
            unmerged = self.world
        if not reactivates:  # It reads the dense gradient that `reduce` stored.
            activation, pitches = None, Pitches(pitches.x)
        apply = launch(layout, block, tiles, activation, unmerged, pitches=pitches)
        return Steps(reduce, merge, apply, depth)

    def _launch(
        self, backward: bool, layout: Layout, block_columns: int, tiles: Pass, activation: str | None, depth: int = 0,
        *, pitches: Pitches = _DENSE, known: int = 0, passes_input: bool = False,
    ) -> Launch:  # fmt: skip
        from normfuse.ops.routes.batch_norm import kernels, kernels_backward

        profile = self.profile
        block_rows = max(min(tiles.tile, profile.max_tile) // block_columns, 1)
        blocks, row_tiles = layout.blocks(block_columns), cdiv(layout.rows, block_rows)
        if tiles.run and blocks * cdiv(row_tiles, tiles.run) <= profile.max_grid:
            splits = cdiv(row_tiles, tiles.run)
            walk = {"span": tiles.run, "reach": tiles.run, "step": 1}
        else:
            splits = max(min(tiles.programs or profile.max_grid, profile.max_grid) // blocks, 1)
            splits = cdiv(row_tiles, cdiv(row_tiles, splits))
            walk = {"span": 1, "reach": row_tiles, "step": splits}
        magic, shift = division(layout.width)
        merged_at_once = tiles.warps * 32 if layout.by_channel else block_rows
        x_gap, out_gap, fork_gap = map(layout.gap, pitches)
        own: dict[str, Any] = {"out_gap": out_gap, "known": known}
        if backward:
            own = {
                "grad_gap": out_gap,
                "fork_gap": fork_gap,
                "RELAYS": passes_input,
                "FROZEN": not self.saves_parameters,
            }
        return Launch(
            kernels_backward.backward_kernel if backward else kernels.forward_kernel,
            profile,
            self.device,
            programs=blocks * splits,
            warps=tiles.warps,
            tile=block_rows * block_columns,
            double=self.dtype == torch.float64,
            rows=layout.rows,
            width=layout.width,
            channels=layout.channels,
            positions=layout.positions,
            copies=layout.copies,
            magic=magic,
            shift=shift,
            blocks=blocks,
            depth=depth,
            **walk,
            sample=layout.sample(pitches.x),
            x_gap=x_gap,
            vectors_per_sample=self.layout.numel // self.layout.vector // self.shape[0]
            if self.spec.drop_path
            else None,
            **own,
            TRAINING=self.training,
            RANKS=self.world > 1,
            BEFORE=self.spec.pre_activation and self.spec.pre_activation[0],
            BEFORE_SLOPE=self.spec.pre_activation and self.spec.pre_activation[1],
            ACTIVATION=activation,
            LAYOUT=layout.kind,
            VECTOR=layout.vector,
            BLOCK_ROWS=block_rows,
            BLOCK_COLUMNS=block_columns,
            BLOCK_DEPTH=max(merged_at_once, 2) if depth else 1,
            STAGES=tiles.stages,
            INT64=profile.needs_int64(max(layout.numel, 4 * depth * layout.channels, 4 * splits * layout.columns)),
            DOUBLE=self.dtype == torch.float64,
            DEPENDENT=profile.dependent_launch,
        )
