"""Batch norm's launches."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from normfuse.ops import activations
from normfuse.ops.chain import ranks
from normfuse.ops.chain.plan import Declined, Deferred, Plan, Request, Saved
from normfuse.ops.chain.spec import Gradients, Operands
from normfuse.ops.routes.batch_norm import tuning
from normfuse.ops.routes.batch_norm.layout import Layout, as_columns, division, unpack_ragged
from normfuse.ops.routes.batch_norm.tuning import Pass
from normfuse.ops.shared.autograd import unpack_bits
from normfuse.ops.shared.memory import cdiv, ceil_power_of_2, dense_strides, miniature
from normfuse.runtime.launch import Launch
from normfuse.runtime.plans import accumulator


class Steps(NamedTuple):
    """The launches of one direction. `apply` reads what `merge` wrote, or else what `reduce` wrote, or else neither."""

    reduce: Launch | None
    merge: Launch | None
    apply: Launch
    depth: int
    """Partial results that `reduce` writes for each channel."""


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
    stages = ("ending", "norm")
    description = "batch norm"

    def __init__(self, request: Request, strides: tuple[int, ...] | None = None) -> None:
        super().__init__(request)
        t = request.operands
        self.shape = t.x.shape
        if strides is None and self.spec.keeps_order:
            strides = dense_strides(self.shape, t.x.stride())
        self.strides = self.input_strides = strides or output_strides(t.x, t.weight, t.bias)
        self.world, self.deferred = t.group.size() if t.group else 1, self.spec.role == "deferred"
        self.accumulator, self.channels = accumulator(self.dtype), self.shape[1]
        self.count = t.x.numel() // self.channels
        self.positions = self.strides[1] if self.channels > 1 else 1
        self.saves_mask = self.differentiable and self.spec.residual and activations.is_masked(self.activation)
        if self.saves_mask and request.traced:
            from torch.fx.experimental.symbolic_shapes import statically_known_true as known

            # The layout may depend on sizes that are not known yet, but its vectors are at least this long.
            unit = self.channels if known(self.positions == 1) else self.positions
            self.mask_size = t.x.numel() // next(size for size in (8, 4, 2, 1) if known(unit % size == 0))

    @classmethod
    def choose(cls, request: Request) -> Plan | Declined:
        plan = cls(request)
        reason = plan.why_not_added(request.operands.residual)
        return Declined(reason) if reason else plan

    def build(self, given_moments: int = 0) -> None:
        """`given_moments` counts the partial results that a convolution's kernel brings."""
        channels, activation = self.channels, self.activation
        self.layout = tuning.choose_layout(self.count // self.positions, channels, self.positions, self.dtype.itemsize)
        if given_moments:
            self.layout = as_columns(self.count, channels, 1)
        self.mask_size = self.mask_size or self.layout.mask_bytes
        self._forward_steps = steps = self.steps(
            backward=False, activation=activation, reduces=self.training, applies=not self.deferred, given=given_moments
        )
        self._backward_steps: dict[tuple[Gradients, bool], Steps] = {}
        if self.differentiable:
            self.steps(backward=True, activation=activation, reduces=True)  # Beyond the profile? Say so now.
        launches = 1 + (steps.reduce is not None) + (steps.merge is not None)
        self.description = f"{self.layout.kind}, {launches} launch{'es' if launches > 1 else ''}"

    def scratch(self, rows: int) -> Tensor:
        """Rows of one number a channel. `empty_strided` parses its arguments in half the time that `empty` does."""
        return torch.empty_strided(
            (rows, self.channels), (self.channels, 1), dtype=self.accumulator, device=self.device
        )

    def allocate(self, x: Tensor | None = None) -> tuple[Any, Saved]:
        """The table has the mean and invstd; then the count over all ranks, or if deferred the scale and bias."""
        if self.deferred:
            return None, (self.scratch(4), None)
        table = self.scratch(2 if self.world == 1 else 3) if self.differentiable else None
        mask = torch.empty(self.mask_size, dtype=torch.uint8, device=self.device) if self.saves_mask else None
        return self.new_output() if x is None else torch.empty_like(x), (table, mask)

    def forward(self, t: Operands, partials: Tensor | None = None) -> tuple[Any, Saved]:
        (reduce, merge, apply, depth), x, weight, scalars = self._forward_steps, t.x, t.weight, t.scalars
        if reduce:
            partials = self.scratch(3 * depth + 1)
            reduce((x, None, partials, None, None, None, None, None, None, None, None, None, None), scalars)
        if merge:
            unmerged, partials = partials, self.scratch(4)
            merge((None, unmerged, partials, None, None, None, None, weight, None, None, None, None, None), scalars)
        out, (table, mask) = result = self.allocate(x)
        if self.world > 1 and partials is not None:
            partials = ranks.gather(partials.view(-1)[: 2 * self.channels + 1], t.group)
        added = (t.residual, None) if t.deferred is None else (t.deferred.source, t.deferred.table)
        apply((x, partials, None, *added, out, mask, weight, t.bias, *t.buffers, table), scalars)
        return result

    def backward(
        self, grad: Tensor, fork_grad: Tensor | None, t: Operands, saved: Saved, needs: Gradients
    ) -> Gradients:
        x, weight, bias, (table, mask, *_), key = t.x, t.weight, t.bias, saved, (needs, fork_grad is not None)
        reduce, merge, apply, depth = self._backward_steps.get(key) or self._plan_backward(*key)
        dx = torch.empty_like(x) if needs.x else None
        # The gradient before the activation is the residual's. Once stored, it is all that the second pass needs.
        dz = torch.empty_like(x) if needs.residual else None
        dweight = torch.empty_like(weight) if needs.weight else None
        dbias = torch.empty_like(bias) if needs.bias else None
        gradients = Gradients(dx, None, None, dweight, dbias, dz)
        sources, scalars = (grad, fork_grad, x, t.residual, mask, weight, bias, table), (t.slope, 1 / self.count)
        if reduce is None:
            apply((*sources, None, None, dz, dx, dweight, dbias), scalars)
            return gradients
        partials = self.scratch(2 * depth)
        early_dx, late_dx = (None, dx) if self.training else (dx, None)
        reduce((*sources, None, partials, dz, early_dx, None, None), scalars)
        parameters = (dweight, dbias)
        if merge:
            unmerged, partials = partials, self.scratch(2)
            merge(
                (None, None, None, None, None, None, None, table, unmerged, partials, None, None, *parameters), scalars
            )
            if late_dx is None:
                return gradients
            parameters = (None, None)
        if self.world > 1:
            partials = ranks.add_up(partials, t.group)
        if dz is not None:
            sources = (dz, None, x, None, None, weight, bias, table)
        apply((*sources, partials, None, None, late_dx, *parameters), scalars)
        return gradients

    def _plan_backward(self, needs: Gradients, forked: bool) -> Steps:
        steps = self._backward_steps[needs, forked] = self.steps(
            backward=True,
            activation=self.activation,
            reduces=needs.weight or needs.bias or (self.training and needs.x),
            applies=self.training and needs.x,
            reactivates=not needs.residual,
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
        from normfuse.ops.routes.batch_norm import kernels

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
