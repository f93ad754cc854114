"""The soft margin loss's checks, tiles and launches."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from normfuse.ops.shared import checks
from normfuse.ops.shared.memory import cdiv, ceil_power_of_2, extent, index_map, memory_order, result_strides
from normfuse.ops.small import frame
from normfuse.ops.small.soft_margin import reference
from normfuse.runtime.launch import Launch
from normfuse.runtime.plans import accumulator
from normfuse.runtime.profiles import Profile

REDUCTIONS = ("none", "sum", "mean")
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


def check_reduction(reduction: object) -> None:
    if reduction not in REDUCTIONS:
        raise ValueError(f"reduction is {reduction!r}, but must be one of {', '.join(map(repr, REDUCTIONS))}")


class Plan(frame.Plan):
    """Kernels read both operands through their strides, so neither is ever copied or expanded."""

    @staticmethod
    def check(x: Tensor, target: Tensor, _: float, reduction: str) -> str | None:
        check_reduction(reduction)
        checks.floating("input", x)
        checks.real("target", target)
        if not checks.is_host_scalar(target):
            checks.same_device("target", target, "input", x)
        if checks.broadcast_shape(input=x, target=target) != x.shape:
            raise RuntimeError(
                f"target has shape {tuple(target.shape)}, but must broadcast up to the input's {tuple(x.shape)}"
            )
        return None if target.device == x.device else "the target is a scalar on the CPU"

    @staticmethod
    def describe(x: Tensor, target: Tensor, reduction: str) -> Any:
        form = (x.shape, result_strides(x.shape, torch.neg, x)) if reduction == "none" else ((), ())
        return *form, reference.result_dtype(x), {"reduction": str(reduction)}

    def build(self, profile: Profile, tensors: frame.Tensors) -> None:
        from normfuse.ops.small.soft_margin import kernels

        (x, target), reduction, dtype = tensors, self.options["reduction"], self.dtype
        self._summing = summing = reduction != "none"
        self._walked = result_strides(x.shape, torch.neg, x) if summing else self.strides
        numel, order = x.numel(), memory_order(self._walked)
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
        self.description = "two launches" if self._total else "one launch"

    def forward(self, tensors: frame.Tensors, _: float) -> tuple[Tensor, None]:
        (x, target), out = tensors, self.new_result()
        if not self._summing:
            self._forward(x=x, target=target, losses=out, share=1.0)
        elif self._total is None:
            self._forward(x=x, target=target, total=out, share=self.share)
        else:
            partials = torch.empty(2 * self._forward.programs, dtype=accumulator(self.dtype), device=self.device)
            self._forward(x=x, target=target, partials=partials, share=self.share)
            self._total(partials=partials, total=out, share=self.share)
        return out, None

    def backward(self, tensors: frame.Tensors, saved: None, grad: Tensor, _: float) -> list[Tensor | None]:
        x, target = tensors
        dtypes = x.dtype, target.dtype if target.shape == x.shape else accumulator(self.dtype)
        dx, dtarget = (
            torch.empty_strided(x.shape, self._walked, dtype=dtype, device=self.device) if needed else None
            for dtype, needed in zip(dtypes, self.needs_grad, strict=True)
        )
        self._backward(x=x, target=target, grad=grad, dx=dx, dtarget=dtarget, share=self.share)
        return [dx, dtarget]

    def reference(self, tensors: frame.Tensors, _: float) -> Tensor:
        x, target = tensors
        return reference.soft_margin_loss(x, target, self.options["reduction"], self.dtype)


frame.register(Plan, "soft_margin_loss", 2)
