"""Schedules the kernels that take a tensor's statistics by channel, and in backward their gradient's sums."""

import collections
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normfuse.ops.chain.operands import Operands
from normfuse.ops.chain.plan import Plan
from normfuse.ops.routes.batch_norm import tuning
from normfuse.ops.routes.batch_norm.layout import Layout, as_columns, division
from normfuse.ops.routes.batch_norm.tuning import Pass
from normfuse.ops.shared.memory import cdiv, ceil_power_of_2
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
Tiling = collections.namedtuple("Tiling", "layout vector rows columns depth int64")
Before = collections.namedtuple("Before", "name slope", defaults=(None, None))


class Statistics:
    """For a dense tensor of a plan's dtype. `given` counts the partial moments that a convolution's kernel brings."""

    def __init__(
        self, plan: Plan, shape: Sequence[int], strides: Sequence[int], widest: int, world: int = 1, given: int = 0
    ) -> None:
        self.spec, self.profile, self.device, self.dtype = plan.spec, plan.profile, plan.device, plan.dtype
        self.world, self._widest, self._given, self._accumulator = world, widest, given, accumulator(plan.dtype)
        channels, samples = shape[1], shape[0] if plan.spec.drop_path else 1
        self.channels, self.count = channels, math.prod(shape) // channels
        self.positions = positions = strides[1] if channels > 1 else 1
        self.layout = tuning.choose_layout(self.count // positions, channels, positions, self.dtype.itemsize, samples)
        self.layout = as_columns(self.count, channels, 1) if given else self.layout
        self._vectors_per_sample = self.layout.numel // self.layout.vector // samples if plan.spec.drop_path else None

    def scratch(self, rows: int, channels: int | None = None) -> Tensor:
        """Rows of one number a channel. `empty_strided` parses its arguments in half the time that `empty` does."""
        channels = self.channels if channels is None else channels
        return torch.empty_strided((rows, channels), (channels, 1), dtype=self._accumulator, device=self.device)

    def moments(self, steps: Steps, t: Operands, partials: Tensor | None = None, known: int = 0) -> Any:
        """What forward's `apply` reads. Of the first `known` channels, `t.moments` has them already."""
        if steps.reduce:
            x, partials = (
                t.x.detach()[:, known:] if known else t.x,
                self.scratch(3 * steps.depth + 1, self.channels - known),
            )
            steps.reduce(x=x, merged=partials, offset=t.input_bias, momentum=t.momentum, eps=t.eps, slope=t.slope)
        if not steps.merge:
            return partials
        steps.merge(
            earlier=t.moments if known else None, partials=partials, merged=(merged := self.scratch(4)),
            weight=t.weight, momentum=t.momentum, eps=t.eps, slope=t.slope,
        )  # fmt: skip
        return merged

    def add_up(self, merge: Launch, partials: Tensor, table: Tensor, dweight: Any, dbias: Any) -> Tensor:
        """The sums that backward's `reduce` began. The parameters' gradients are among them."""
        sums = self.scratch(2)
        merge(saved=table, partials=partials, merged=sums, dweight=dweight, dbias=dbias, slope=0.0, share=0.0)
        return sums

    def steps(
        self, *, backward: bool, activation: str | None, reduces: bool, applies: bool = True, reactivates: bool = True,
        merges: bool = False, pitches: Pitches = _DENSE, known: int = 0, passes_input: bool = False,
    ) -> Steps:  # fmt: skip
        given = 0 if backward else self._given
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

        profile, spec = self.profile, self.spec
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
        own: dict[str, Any] = {"sample": layout.sample(pitches.x), "out_gap": out_gap, "known": known}
        if backward:
            own = {"grad_gap": out_gap, "fork_gap": fork_gap, "RELAYS": passes_input, "FROZEN": spec.norm.row.is_frozen}
        int64 = profile.needs_int64(max(layout.numel, 4 * depth * layout.channels, 4 * splits * layout.columns))
        block_depth, double = max(merged_at_once, 2) if depth else 1, self.dtype == torch.float64
        return Launch(
            kernels_backward.backward_kernel if backward else kernels.forward_kernel, profile, self.device,
            programs=blocks * splits, warps=tiles.warps, tile=block_rows * block_columns, double=double,
            rows=layout.rows, width=layout.width, channels=layout.channels, positions=layout.positions,
            copies=layout.copies, magic=magic, shift=shift, blocks=blocks, depth=depth, **walk,
            x_gap=x_gap, vectors_per_sample=self._vectors_per_sample, **own,
            TRAINING=spec.norm.training, RANKS=self.world > 1, BEFORE=Before(*spec.pre_activation or ()),
            TILING=Tiling(layout.kind, layout.vector, block_rows, block_columns, block_depth, int64),
            ACTIVATION=activation, STAGES=tiles.stages, DOUBLE=double, DEPENDENT=profile.dependent_launch,
        )  # fmt: skip
