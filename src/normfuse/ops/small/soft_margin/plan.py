"""Tiles and launches for the soft margin loss."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from normfuse.ops.shared.memory import cdiv, ceil_power_of_2, extent, index_map, memory_order, result_strides
from normfuse.runtime.launch import Launch
from normfuse.runtime.plans import accumulator
from normfuse.runtime.profiles import Profile

_ONE_PROGRAM = 1 << 15
"""Up to this many elements, one program sums them all and saves a launch."""


class Tiles(NamedTuple):
    block: int
    warps: int
    programs_per_core: int = 0
    """For a sum. Otherwise each tile has its own program."""
    stages: int = 1


def choose_tiles(numel: int, itemsize: int, summing: bool) -> Tiles:
    if not summing:
        return Tiles(2048 // itemsize, 4)
    return Tiles(4096, 16) if numel <= _ONE_PROGRAM else Tiles(2048 // itemsize, 4, 7, 3)


class Plan:
    """Kernels read both operands through their strides, so neither is ever copied or expanded."""

    def __init__(
        self,
        profile: Profile,
        x: Tensor,
        target: Tensor,
        reduction: str,
        dtype: torch.dtype,
        needs_grad: tuple[bool, ...],
    ) -> None:
        from normfuse.ops.small.soft_margin import kernels

        self.shape, self.device, self.dtype, self.reduction = x.shape, x.device, dtype, reduction
        self.operand_strides = (x.stride(), target.stride())
        self.needs_grad = needs_grad
        self.strides = result_strides(x.shape, torch.neg, x)
        numel, order, summing = x.numel(), memory_order(self.strides), reduction != "none"
        self.share = 1 / numel if reduction == "mean" else 1.0
        double = dtype == torch.float64
        fixed: dict[str, Any] = {
            "numel": numel,
            "walks": (index_map(x, order), index_map(target.expand(x.shape), order)),
            "PRECISE": dtype.itemsize > 2,
            "INT64": profile.needs_int64(max(numel, extent(x), extent(target))),
            "DOUBLE": double,
        }

        def launch(kernel: Any, summing: bool, **more: Any) -> Launch:
            block, warps, per_core, _ = choose_tiles(numel, x.element_size(), summing)
            block, limit = min(block, profile.max_tile), max(per_core * profile.cores, 1) if summing else numel
            programs = min(cdiv(numel, block), limit, profile.max_grid)
            grid: dict[str, Any] = {"programs": programs, "warps": warps, "tile": block, "BLOCK": block}
            return Launch(kernel, profile, x.device, double=double, **grid, **fixed, **more)

        stages = choose_tiles(numel, x.element_size(), summing).stages
        self._forward = launch(kernels.forward_kernel, summing, STAGES=stages, DEPENDENT=profile.dependent_launch)
        self._total = None
        if summing and (count := self._forward.programs) > 1:
            block = ceil_power_of_2(max(count, 1024))
            self._total = Launch(
                kernels.total_kernel, profile, x.device, programs=1, warps=8, tile=block, double=double,
                count=count, BLOCK=block, DOUBLE=double, DEPENDENT=profile.dependent_launch,
            )  # fmt: skip
        self._backward = launch(kernels.backward_kernel, False, REDUCED=summing)

    @property
    def description(self) -> str:
        return "two launches" if self._total else "one launch"

    def _new(self, dtype: torch.dtype) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=dtype, device=self.device)

    def forward(self, x: Tensor, target: Tensor) -> Tensor:
        if self.reduction == "none":
            losses = self._new(self.dtype)
            self._forward(x=x, target=target, losses=losses, share=1.0)
            return losses
        total = torch.empty((), dtype=self.dtype, device=self.device)
        if self._total is None:
            self._forward(x=x, target=target, total=total, share=self.share)
        else:
            partials = torch.empty(2 * self._forward.programs, dtype=accumulator(self.dtype), device=self.device)
            self._forward(x=x, target=target, partials=partials, share=self.share)
            self._total(partials=partials, total=total, share=self.share)
        return total

    def backward(self, x: Tensor, target: Tensor, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        """Autograd itself sums the gradient of a broadcast target, and rounds it."""
        (needs_dx, needs_dtarget), is_whole = self.needs_grad, target.shape == x.shape
        dx = self._new(x.dtype) if needs_dx else None
        dtarget = self._new(target.dtype if is_whole else accumulator(self.dtype)) if needs_dtarget else None
        self._backward(x=x, target=target, grad=grad, dx=dx, dtarget=dtarget, share=self.share)
        return dx, dtarget
