"""A 1x1 convolution on our kernel."""

import torch
from torch import Tensor

from normfuse.ops.chain.operands import Operands, Result
from normfuse.ops.chain.plan import Declined, Plan, Request, Saved, Takes
from normfuse.ops.chain.spec import ChainSpec
from normfuse.ops.routes.conv1x1.plan import LIBRARY_IS_FASTER, Conv1x1Plan, why_not_1x1
from normfuse.ops.routes.conv1x1.tuning import Shape, Tiles, forced_route
from normfuse.ops.routes.inference import tuning
from normfuse.ops.routes.inference.plan import CHAINS, InferencePlan, norm_of
from normfuse.ops.shared.memory import cdiv
from normfuse.runtime import backend
from normfuse.runtime.compat.modes import size_hint
from normfuse.runtime.launch import Launch


class ProductPlan(InferencePlan, Conv1x1Plan):
    name, description = "inference", "in the product's epilogue"
    takes = (Takes("conv eval", f"{CHAINS} residual destination gated"),)
    takes_slices = reads_slices = True

    @classmethod
    def offer(cls, request: Request) -> Plan | Declined:
        found = cls.if_possible(request)
        if isinstance(found, Declined):
            return found
        x, gate = request.operands.x, request.operands.branch_scale
        if gate is not None and (gate.shape, gate.dtype, x.dtype) != (x.shape[:2], found.dtype, found.dtype):
            return Declined("the gate is not one factor for each sample and channel, in the product's dtype")
        wins = forced_route() in (None, cls.name) and tuning.beats_library(found.sizes, found.profile)
        return found if wins else Declined(LIBRARY_IS_FASTER)

    @classmethod
    def why_no_offer(cls, spec: ChainSpec, x: Tensor, weight: Tensor, y: Tensor) -> str | None:
        if reason := why_not_1x1(spec.conv, weight):
            return reason
        if size_hint(x.stride(1)) != 1:
            return "the convolution's input is not dense and channels-last"
        elements, k, n = map(size_hint, (y.numel(), x.shape[1], y.shape[1]))
        shape, profile = Shape(elements // max(n, 1), k, n, y.dtype.itemsize), backend.expected_profile(x.device)
        wins = profile.convolutions and tuning.beats_library(shape, profile)
        return None if wins else LIBRARY_IS_FASTER

    def build(self, tiles: Tiles | None = None) -> None:
        """`tiles` take the place of the rules'."""
        self._tiles = tiles or tuning.choose_tiles(self.sizes, self.spec.residual, self.profile)
        self._pixels = self.rows // self.shape[0]
        self._tiles = tuning.with_gate(self._tiles, self.k, self._pixels) if self.spec.gated else self._tiles
        self._is_ready = self.weight_dtype == self.dtype and self.weight_strides[:2] == (self.k, 1)
        self._launches = {self.n: self._plan(self.n)}

    def _plan(self, pitch: int) -> Launch:
        from normfuse.ops.routes.inference.kernels import product_kernel

        tiles, blocks = self._tiles, cdiv(self.n, self._tiles.n)
        splits = tiles.splits(self.rows, blocks, self.profile.cores) if tiles.per_core else cdiv(self.rows, tiles.rows)
        return self.launch(
            product_kernel, blocks * splits, tiles.warps, splits=splits, pixels=self._pixels,
            ONE_SAMPLE=self.spec.gated and self._pixels % tiles.rows == 0, X_PITCH=self.x_pitch, PITCH=pitch,
            BLOCK_ROWS=tiles.rows, BLOCK_N=tiles.n, BLOCK_K=tiles.k, STAGES=tiles.stages,
        )  # fmt: skip

    def forward(self, t: Operands) -> tuple[Result, Saved]:
        out = self.destination(t)
        pitch, out = self.pitch(out) or self.n, self.new_output() if out is None else out
        weight = t.conv_weight
        if not self._is_ready:
            weight = torch.empty(weight.shape, dtype=self.dtype, device=self.device).copy_(weight.detach())
        launch = self._launches.get(pitch) or self._launches.setdefault(pitch, self._plan(pitch))
        launch(
            x=t.x, gate=t.branch_scale, weight=weight, bias=t.conv_bias, **norm_of(t), residual=t.residual, out=out,
            slope=t.slope,
        )  # fmt: skip
        return Result(out), None
