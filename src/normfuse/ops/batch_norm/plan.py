"""Turns a call signature into kernel launches, and runs them."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from normfuse.ops import activations
from normfuse.ops.batch_norm import ranks, tuning
from normfuse.ops.batch_norm.layout import Layout, as_columns, division
from normfuse.ops.batch_norm.tuning import Pass
from normfuse.ops.shared.memory import cdiv, ceil_power_of_2, dense_strides, miniature
from normfuse.runtime.launch import Launch
from normfuse.runtime.plans import accumulator
from normfuse.runtime.profiles import Profile

Maybe = Tensor | None
Wanted = tuple[bool, ...]
"""Whether a backward pass must produce the gradients of the input, weight, bias and residual."""


class Steps(NamedTuple):
    """The launches of one direction. `apply` reads what `merge` wrote, or else what `reduce` wrote, or else neither."""

    reduce: Launch | None
    merge: Launch | None
    apply: Launch
    depth: int
    """Partial results that `reduce` writes for each channel."""


def output_strides(x: Tensor, weight: Maybe, bias: Maybe) -> tuple[int, ...]:
    """The strides of PyTorch's output for `x`."""
    channels_last = {4: torch.channels_last, 5: torch.channels_last_3d}.get(x.dim(), torch.contiguous_format)
    if x.is_contiguous() or x.is_contiguous(memory_format=channels_last):
        return x.stride()
    # For other strides it depends on the device and on whether cuDNN takes the call, so ask with a miniature.
    small = miniature(x, x.device)
    ones = next((tensor for tensor in (weight, bias) if tensor is not None), x).new_ones(small.shape[1])
    output = F.batch_norm(small, ones, ones, None if weight is None else ones, None if bias is None else ones)
    return dense_strides(x.shape, output.stride())


class Plan:
    """The launches for one signature. It keeps no tensor, and any number of threads and streams may share it."""

    def __init__(
        self,
        profile: Profile,
        x: Tensor,
        strides: tuple[int, ...],
        *,
        training: bool,
        activation: str | None,
        residual: bool,
        differentiable: bool,
        world: int = 1,
        deferred: bool = False,
        given_moments: int = 0,
    ) -> None:
        """A `deferred` plan writes no output. `given_moments` counts the partial results that a product brings."""
        self.profile, self.device, self.dtype, self.shape = profile, x.device, x.dtype, x.shape
        self.training, self.activation, self.differentiable = training, activation, differentiable
        self.world, self.deferred = world, deferred
        self.accumulator = accumulator(x.dtype)
        self.strides = strides
        self.channels = x.shape[1]
        self.count = x.numel() // self.channels
        self.positions = self.strides[1] if self.channels > 1 else 1
        self.saves_gates = differentiable and residual and activation in activations.GATED
        self.saves_residual = differentiable and residual and activation is not None and not self.saves_gates
        self.prepare(given_moments)

    def prepare(self, given: int) -> None:
        """Everything that needs the sizes as numbers."""
        channels, activation = self.channels, self.activation
        self.layout = tuning.choose_layout(self.count // self.positions, channels, self.positions, self.dtype.itemsize)
        if given:
            self.layout = as_columns(self.count, channels, 1)
        self.gate_bytes = self.layout.numel // self.layout.vector
        self.forward_steps = self.steps(
            backward=False, activation=activation, reduces=self.training, applies=not self.deferred, given=given
        )
        self._backward_steps: dict[tuple[Wanted, bool], Steps] = {}
        if self.differentiable:
            self.steps(backward=True, activation=activation, reduces=True)  # Beyond the profile? Say so now.

    @property
    def route(self) -> str:
        launches = sum(step is not None for step in self.forward_steps[:3])
        return f"{self.layout.kind}, {launches} launch{'es' if launches > 1 else ''}"

    def scratch(self, rows: int) -> Tensor:
        """Rows of one number a channel. `empty_strided` parses its arguments in half the time that `empty` does."""
        return torch.empty_strided(
            (rows, self.channels), (self.channels, 1), dtype=self.accumulator, device=self.device
        )

    def forward(
        self,
        x: Tensor,
        weight: Maybe,
        bias: Maybe,
        residual: Maybe,
        buffers: tuple,
        scalars: tuple,
        group: Any,
        shortcut: Maybe,
        partials: Maybe = None,
    ) -> tuple[Any, Maybe, Maybe]:
        """The output, and for backward the mean and invstd, and the gate bits.

        `buffers` are the running mean and variance and the batch counter; `scalars` are momentum, eps and the slope.
        Only the last launch writes to the buffers, so that an error leaves them as they were.
        """
        reduce, merge, apply, depth = self.forward_steps
        out = saved = gates = None
        if reduce:
            partials = self.scratch(3 * depth + 1)
            reduce((x, None, partials, None, None, None, None, None, None, None, None, None, None), scalars)
        if merge:
            unmerged, partials = partials, self.scratch(4)
            merge((None, unmerged, partials, None, None, None, None, weight, None, None, None, None, None), scalars)
        if self.deferred:
            saved = self.scratch(4)
        else:
            out = torch.empty_like(x)
            if self.differentiable:
                saved = self.scratch(2 if group is None else 3)
        if group is not None and partials is not None:
            partials = ranks.gather(partials.view(-1)[: 2 * self.channels + 1], group)
        if self.saves_gates:
            gates = torch.empty(self.gate_bytes, dtype=torch.uint8, device=self.device)
        apply((x, partials, None, residual, shortcut, out, gates, weight, bias, *buffers, saved), scalars)
        return out, saved, gates

    def backward(
        self, grad: Tensor, fork_grad: Maybe, kept: tuple, wanted: Wanted, slope: float, group: Any
    ) -> tuple[Maybe, Maybe, Maybe, Maybe]:
        """The gradients of the input, weight, bias and residual. `kept` is x, residual, gates, weight, bias, saved."""
        x, _, _, weight, bias, saved = kept
        wants_x, wants_weight, wants_bias, wants_residual = wanted
        forked = fork_grad is not None
        # The gradient before the activation is the residual's. Once stored, it is all that the second pass needs.
        stores_dz = wants_residual and (forked or self.activation is not None)
        reduce, merge, apply, depth = self._backward_steps.get((wanted, forked)) or self._plan_backward(
            wanted, forked, stores_dz
        )
        dx = torch.empty_like(x) if wants_x else None
        dz = torch.empty_like(x) if stores_dz else None
        dweight = torch.empty_like(weight) if wants_weight else None
        dbias = torch.empty_like(bias) if wants_bias else None
        dresidual = dz if stores_dz or not wants_residual else grad
        sources = (grad, fork_grad, *kept)
        scalars = (slope, 1 / self.count)
        if reduce is None:
            apply((*sources, None, None, dz, dx, dweight, dbias), scalars)
            return dx, dweight, dbias, dresidual
        partials = self.scratch(2 * depth)
        early_dx, late_dx = (None, dx) if self.training else (dx, None)
        reduce((*sources, None, partials, dz, early_dx, None, None), scalars)
        parameters = (dweight, dbias)
        if merge:
            unmerged, partials = partials, self.scratch(2)
            merge(
                (None, None, None, None, None, None, None, saved, unmerged, partials, None, None, *parameters), scalars
            )
            if late_dx is None:
                return dx, dweight, dbias, dresidual
            parameters = (None, None)
        if group is not None:
            partials = ranks.add_up(partials, group)
        if stores_dz:
            sources = (dz, None, x, None, None, weight, bias, saved)
        apply((*sources, partials, None, None, late_dx, *parameters), scalars)
        return dx, dweight, dbias, dresidual

    def _plan_backward(self, wanted: Wanted, forked: bool, stores_dz: bool) -> Steps:
        wants_x, wants_weight, wants_bias, _ = wanted
        reduces = wants_weight or wants_bias or (self.training and wants_x)
        steps = self.steps(
            backward=True,
            activation=self.activation,
            reduces=reduces,
            applies=self.training and wants_x,
            reactivates=not stores_dz,
        )
        self._backward_steps[wanted, forked] = steps
        return steps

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
    ) -> Steps:
        layout = self.layout
        schedule = tuning.choose_schedule(layout, self.dtype.itemsize, backward, self.profile)
        # Ranks exchange merged results, and a product brings too many to merge twice.
        if merges or self.world > 1 or given:
            schedule = schedule._replace(launches=3)
        block = schedule.block_columns
        assert schedule.launches > 1 or layout.copies == 1, "one program must see all of a channel"
        tiles = schedule.apply if applies else schedule.apply._replace(programs=1, run=0)
        if schedule.launches == 1 or not reduces:
            whole = schedule.apply if backward else tiles  # In eval mode, backward's one pass writes all gradients.
            return Steps(None, None, self._launch(backward, layout, block, whole, activation), 0)
        reduce, depth = None, given
        if not given:
            reduce = self._launch(backward, layout, block, schedule.reduce, activation if backward else None)
            depth = reduce.programs // layout.blocks(block) * layout.copies
        merge = None
        if schedule.launches == 3:
            channels = as_columns(1, self.channels, 1)
            narrow = min(ceil_power_of_2(min(self.channels, max(8, cdiv(self.channels, self.profile.cores)))), 256)
            merge = self._launch(backward, channels, narrow, Pass(2048, 8, 1, programs=1), None, depth)
        unmerged = 0 if merge else depth
        if self.world > 1 and not backward:
            unmerged = self.world
        apply = self._launch(backward, layout, block, tiles, activation if reactivates else None, unmerged)
        return Steps(reduce, merge, apply, depth)

    def _launch(
        self, backward: bool, layout: Layout, block_columns: int, tiles: Pass, activation: str | None, depth: int = 0
    ) -> Launch:
        from normfuse.ops.batch_norm import kernels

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
        merged_at_once = tiles.warps * 32 if layout.kind == "planes" else block_rows
        return Launch(
            kernels.backward_kernel if backward else kernels.forward_kernel,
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
            sample=layout.sample(),
            TRAINING=self.training,
            RANKS=self.world > 1,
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
