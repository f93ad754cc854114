"""Where the parts lie in the product's result, and the launches that join their gradients."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from normfuse.ops.shared.memory import cdiv, ceil_power_of_2, extent, memory_order
from normfuse.runtime.launch import ONE_WAVE_BYTES, Launch
from normfuse.runtime.plans import accumulator
from normfuse.runtime.profiles import Profile

TILE, WIDEST_BLOCK, PROGRAMS_PER_CORE, PARTS_A_LAUNCH = 2048, 256, 4, 3


class Plan:
    def __init__(self, part: Tensor, count: int, pitch: int, profile: Profile) -> None:
        """`part` is one of `count`, in rows of `pitch` elements."""
        self._order = memory_order(part.stride())[::-1]
        sizes = [(part.shape[dim], part.stride(dim)) for dim in self._order if part.shape[dim] > 1]
        outer, inner = ([size for size, step in sizes if (step >= pitch) == is_row] or [1] for is_row in (True, False))
        self._shape = outer[0], math.prod(outer[1:]), math.prod(inner[:-1]), inner[-1]
        self._count, self._columns, self._rows = count, pitch // count, math.prod(outer)
        self._profile, self._device, self._dtype = profile, part.device, part.dtype
        self._block = min(ceil_power_of_2(self._columns), WIDEST_BLOCK, max(self._columns & -self._columns, 128))
        self._blocks = cdiv(self._columns, self._block)
        programs = min(PROGRAMS_PER_CORE * profile.cores, profile.max_grid) // min(count, PARTS_A_LAUNCH)
        self._splits = min(max(programs // self._blocks, 1), cdiv(self._rows, TILE // self._block))
        self._joins: dict[tuple, Launch] = {}
        self._join(0, ((1, 1, 1),) * min(count, PARTS_A_LAUNCH), 1, False)  # Beyond the profile? Say so now.
        from normfuse.ops.layout.parts.kernels import bias_kernel

        self._bias = self._launch(
            bias_kernel, programs=min(cdiv(pitch, 16), profile.max_grid), splits=self._splits, COLUMNS=pitch, ROWS=128,
            BLOCK=16,
        )  # fmt: skip

    def __call__(self, grads: Sequence[Tensor], joined: Tensor | None, dbias: Tensor | None) -> None:
        shape, wide = (self._splits, self._count * self._columns), accumulator(self._dtype)
        sums = None if dbias is None else torch.empty(shape, dtype=wide, device=self._device)
        grads = [grad.resolve_neg().permute(self._order).reshape(self._shape) for grad in grads]
        grads = [grad if grad.stride(3) == 1 else grad.contiguous() for grad in grads]
        for first in range(0, len(grads), PARTS_A_LAUNCH):
            some = grads[first : first + PARTS_A_LAUNCH]
            key = first, tuple([grad.stride()[:3] for grad in some]), max(map(extent, some)), dbias is None
            join = self._joins.get(key) or self._joins.setdefault(key, self._join(*key))
            grad0, grad1, grad2, *_ = *some, some[0], some[0]
            join(grad0=grad0, grad1=grad1, grad2=grad2, joined=joined, sums=sums)
        if dbias is not None:
            self._bias(sums=sums, dbias=dbias)

    def _join(self, first: int, strides: tuple[tuple[int, ...], ...], reach: int, _: bool) -> Launch:
        from normfuse.ops.layout.parts.kernels import join_kernel

        steps = {
            f"{name}_step{place}": step * (size > 1)
            for place, own in enumerate((strides * PARTS_A_LAUNCH)[:PARTS_A_LAUNCH])
            for name, step, size in zip(("sample", "row", "head"), own, self._shape, strict=False)
        }
        vector = math.gcd(16 // self._dtype.itemsize, *steps.values())
        return self._launch(
            join_kernel, programs=len(strides) * self._splits * self._blocks, rows=self._rows,
            sample_rows=self._shape[1], first_part=first, **{name: step // vector for name, step in steps.items()},
            splits=self._splits, PARTS=self._count, COLUMNS=self._columns, HEAD=self._shape[3], VECTOR=vector,
            ROWS=TILE // self._block, BLOCK=self._block, STAGES=3,
            starts_early=self._rows * self._columns * self._dtype.itemsize < ONE_WAVE_BYTES,
            INT64=self._profile.needs_int64(max(reach, self._rows * self._count * self._columns)),
        )  # fmt: skip

    def _launch(self, kernel: Any, **fixed: Any) -> Launch:
        double = self._dtype == torch.float64
        return Launch(
            kernel, self._profile, self._device, warps=4, tile=TILE, double=double, **fixed, DOUBLE=double,
            DEPENDENT=self._profile.dependent_launch,
        )  # fmt: skip
