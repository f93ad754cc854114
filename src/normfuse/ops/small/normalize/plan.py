"""Turns a call signature into kernel launches, and runs them."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normfuse.ops.shared.memory import cdiv, ceil_power_of_2, extent, index_map, memory_order, same_places
from normfuse.ops.shared.registered import like_needed
from normfuse.ops.small.normalize import tuning
from normfuse.runtime.launch import Launch
from normfuse.runtime.plans import accumulator
from normfuse.runtime.profiles import Profile


class Steps(NamedTuple):
    """The launches of one direction. `kernels.py` describes the routes."""

    route: str
    reduce: Launch | None
    apply: Launch
    chunks: int
    repair: Launch | None = None

    def finish(self, **given: Any) -> None:
        self.apply(**given)
        if self.repair:
            self.repair(**given)


class Plan:
    """The launches for one signature. Kernels read operands through their strides: none is copied or expanded."""

    def __init__(
        self,
        profile: Profile,
        operands: tuple[Tensor | None, ...],
        shape: torch.Size,
        strides: tuple[int, ...],
        dtype: torch.dtype,
        dim: int,
        clamp: bool,
        needs_grad: tuple[bool, ...],
        always_saves: bool = False,
    ) -> None:
        given = [tensor for tensor in operands if tensor is not None]
        self.profile, self.device = profile, given[0].device
        self.shape, self.strides, self.dtype, self.dim, self.clamp = shape, strides, dtype, dim, clamp
        self.operand_strides = tuple(None if tensor is None else tensor.stride() for tensor in operands)
        self.needs_grad = needs_grad
        self.length = shape[dim]
        self.rows = shape.numel() // self.length
        self._row_dims = [other for other in memory_order(strides) if other != dim]
        self.kinds, self._places = zip(*map(self._describe, operands), strict=True)
        self._inner = strides[dim] if self.length > 1 else 1
        self._itemsize = min(tensor.element_size() for tensor in given)
        self._extent = max(shape.numel(), *map(extent, given))
        vector = min(max(16 // self._itemsize, 2), 8)
        if self._inner > 1:
            self.layout, self._vector = "columns", math.gcd(self._inner, vector)
        elif self.length % vector and self.length > tuning.RAGGED_FROM and not {"column", "strided"} & set(self.kinds):
            self.layout, self._vector = "ragged", vector
        else:
            self.layout, self._vector = "rows", math.gcd(self.length, vector)
        self._forward = self._steps(backward=False)
        self._backward = self._steps(backward=True) if any(self.needs_grad) else None
        # A program that holds a whole row finds its sum of squares again for free.
        self._saves = self._backward is not None and (always_saves or self._backward.chunks > 1)
        self._plain = not self._saves and set(self.kinds) <= {"full", None}

    @property
    def description(self) -> str:
        return f"{self.layout}, {'two launches' if self._forward.reduce else 'one pass'}"

    def _describe(self, tensor: Tensor | None) -> tuple[str | None, tuple[tuple[int, ...], int]]:
        """An operand's kind and its place, as `kernels_layout.py` defines them."""
        if tensor is None or same_places(self.shape, tensor.expand(self.shape).stride(), self.strides):
            return None if tensor is None else "full", ((0,), 0)
        sizes, expanded = self._padded(tensor), tensor.expand(self.shape)
        # Kinds go by shape: a tensor that the caller expanded needs a gradient for every element.
        kind = "row" if sizes[self.dim] == 1 else "column" if tensor.numel() == self.length else "strided"
        return kind, (index_map(expanded, self._row_dims), expanded.stride(self.dim))

    def _padded(self, tensor: Tensor) -> tuple[int, ...]:
        return (1,) * (len(self.shape) - tensor.dim()) + tuple(tensor.shape)

    def _steps(self, backward: bool) -> Steps:
        from normfuse.ops.small.normalize import kernels

        profile, layout, vector, double = self.profile, self.layout, self._vector, self.dtype == torch.float64
        covered = self.length // vector * vector if layout == "ragged" else self.length
        streams = backward + sum(kind in ("full", "strided") for kind in self.kinds)
        tiles = tuning.choose_tiles(layout, covered, self._itemsize, streams, backward)
        columns = min(tiles.columns, profile.max_tile)
        rows = min(tiles.rows, profile.max_tile // columns)
        chunks, row_tiles = cdiv(covered, columns), cdiv(self.rows, rows)
        programs = profile.max_grid
        sums_columns = backward and ("column", True) in zip(self.kinds, self.needs_grad, strict=True)
        if sums_columns:
            programs = min(programs, tiles.programs_per_core * profile.cores)
        splits = min(row_tiles, max(programs // chunks, 1))

        ahead = cdiv(tiles.ahead_bytes, max(streams, 1) * rows * self.length * self._itemsize)
        prefetches = profile.bulk_prefetch and layout != "columns" and 0 < ahead < row_tiles == splits

        def launch(route: str, splits: int = splits, prefetches: bool = prefetches) -> Launch:
            fixed: dict[str, Any] = dict(zip(("A", "B", "GATE"), self.kinds, strict=True))
            return Launch(
                kernels.backward_kernel if backward else kernels.forward_kernel,
                profile,
                self.device,
                programs=splits * chunks,
                warps=tiles.warps,
                tile=rows * columns,
                double=double,
                rows=self.rows // vector if layout == "columns" else self.rows,
                length=self.length // vector if layout == "rows" else self.length,
                inner=self._inner // vector,
                chunks=chunks,
                tiles=row_tiles,
                ahead=ahead if prefetches else 0,
                places=self._places,
                **fixed,
                CLAMP=self.clamp,
                ROUTE=route,
                LAYOUT=layout,
                VECTOR=vector,
                BLOCK_ROWS=rows,
                BLOCK_COLUMNS=columns,
                SLOTS=max(ceil_power_of_2(chunks), cdiv(32 * tiles.warps, rows))
                if route in ("shared", "repair")
                else 1,
                POLLS=tuning.MAX_POLLS,
                LOOPS=splits < row_tiles,
                REREAD=tiles.reread,
                AHEAD=prefetches,
                INT64=profile.needs_int64(self._extent + 2 * ahead * rows * self.length),
                DOUBLE=double,
                DEPENDENT=profile.dependent_launch and route == "repair",
            )

        if chunks == 1:
            return Steps("whole", None, launch("whole"), 1)
        if profile.ordered_dispatch and not double and chunks <= min(tuning.MAX_SHARED_CHUNKS, profile.cores // 2):
            # It seldom has work, so it has few programs. A column's gradient needs the same splits in both launches.
            repair = launch("repair", splits if sums_columns else min(splits, profile.cores // chunks), False)
            return Steps("shared", None, launch("shared"), chunks, repair)
        return Steps("apply", launch("reduce"), launch("apply"), chunks)

    def _new(self, dtype: torch.dtype) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=dtype, device=self.device)

    def _scratch(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=accumulator(self.dtype), device=self.device)

    def _partials(self, steps: Steps, **given: Any) -> Tensor | None:
        """What the last launch needs to find each row's sum."""
        if steps.route == "shared":  # Whether a wait timed out, then a slot for each chunk.
            return torch.full((1 + self.rows * steps.chunks,), -1, dtype=torch.int32, device=self.device)
        if steps.reduce is None:
            return None
        partials = self._scratch(self.rows, steps.chunks)
        steps.reduce(partials=partials, **given)
        return partials.sum(1)

    def forward(self, operands: tuple[Tensor | None, ...], eps: float) -> tuple[Tensor, Tensor | None]:
        """The output, and each row's sum of squares if backward needs it."""
        a, b, gate = operands
        partials = self._partials(self._forward, a=a, b=b, gate=gate, eps=eps)
        out, saved = self._new(self.dtype), self._scratch(self.rows) if self._saves else None
        self._forward.finish(a=a, b=b, gate=gate, partials=partials, saved=saved, out=out, eps=eps)
        return out, saved

    def backward(
        self, operands: tuple[Tensor | None, ...], saved: Tensor | None, grad: Tensor, eps: float
    ) -> list[Tensor | None]:
        """Gradients that autograd finishes: it sums over the dimensions that still broadcast, and then rounds."""
        steps, (a, b, gate) = self._backward, operands
        assert steps is not None
        if self._plain:
            da, db, dgate = gradients = like_needed(operands, self.needs_grad)
            steps.apply(a=a, b=b, gate=gate, grad=grad, da=da, db=db, dgate=dgate, eps=eps)
            return gradients
        partials = self._partials(steps, a=a, b=b, gate=gate, grad=grad, saved=saved, eps=eps)
        da, db, dgate = gradients = [
            self._new_gradient(tensor, kind, steps) if needs_grad and tensor is not None else None
            for tensor, kind, needs_grad in zip(operands, self.kinds, self.needs_grad, strict=True)
        ]
        steps.finish(a=a, b=b, gate=gate, grad=grad, partials=partials, saved=saved, da=da, db=db, dgate=dgate, eps=eps)
        for index, (tensor, kind, gradient) in enumerate(zip(operands, self.kinds, gradients, strict=True)):
            if tensor is not None and gradient is not None and kind == "column":
                gradients[index] = gradient.sum(0).view(tensor.shape)
        return gradients

    def _new_gradient(self, tensor: Tensor, kind: str, steps: Steps) -> Tensor:
        if kind == "column":
            return self._scratch(steps.apply.programs // steps.chunks, self.length)
        if kind != "row":
            return self._new(tensor.dtype if tensor.numel() == self.shape.numel() else accumulator(self.dtype))
        shape = list(self.shape)
        shape[self.dim] = steps.chunks
        strides, size = [1] * len(shape), steps.chunks
        for dim in self._row_dims:
            strides[dim] = size
            size *= shape[dim]
        dtype = tensor.dtype if tensor.numel() == size else accumulator(self.dtype)
        return torch.empty_strided(shape, strides, dtype=dtype, device=self.device)
