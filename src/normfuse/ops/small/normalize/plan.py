"""The normalization's checks, tiles and launches."""

import collections
import math
import numbers
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normfuse.ops.shared import checks
from normfuse.ops.shared.memory import (
    cdiv,
    ceil_power_of_2,
    extent,
    index_map,
    memory_order,
    result_strides,
    same_places,
)
from normfuse.ops.shared.registered import like_needed
from normfuse.ops.small import frame
from normfuse.ops.small.normalize import reference, tuning
from normfuse.runtime.launch import Launch
from normfuse.runtime.plans import accumulator
from normfuse.runtime.profiles import Profile, Unsupported

# The kernels' constants, which `kernels.py` and `kernels_layout.py` explain.
Walk = collections.namedtuple("Walk", "route slots polls loops rereads prefetches")
Tiling = collections.namedtuple("Tiling", "layout vector rows columns int64")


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


class DimensionError(IndexError, ValueError):
    """A `dim` out of range. PyTorch raises an IndexError for that, and normfuse a ValueError for bad values."""


def _dims(dim: Any, rank: int) -> list[Any]:
    return list(range(rank)) if dim is None else list(dim) if isinstance(dim, tuple | list) else [dim]


class Plan(frame.Plan):
    """Kernels read operands through their strides: none is copied or expanded."""

    @staticmethod
    def check(a: Tensor, b: Any, gate: Any, eps: Any, dim: Any, *_: Any) -> str | None:
        checks.floating("input" if b is None else "a", a)
        checks.number("eps", eps)
        shape = a.shape
        if b is not None:
            checks.floating("b", b)
            checks.real("gate", gate)
            checks.same_device("b", b, "a", a)
            checks.same_device("gate", gate, "a", a)
            shape = checks.broadcast_shape(a=a, b=b, gate=gate)
        rank = max(len(shape), 1)
        for one in _dims(dim, rank):
            if not isinstance(one, numbers.Integral):
                raise TypeError(f"dim is {dim!r}, but must be an int")
            if not -rank <= int(one) < rank:
                raise DimensionError(f"dim is {dim}, but must be in [{-rank}, {rank - 1}] for shape {tuple(shape)}")
        return None if shape else "the tensor is a single number"

    @staticmethod
    def describe(a: Tensor, b: Any, gate: Any, dim: Any, clamp: bool, dtype: torch.dtype | None) -> Any:
        given = [tensor for tensor in (a, b, gate) if tensor is not None]
        shape = torch.broadcast_shapes(*(tensor.shape for tensor in given))
        if len(dims := _dims(dim, len(shape))) != 1:
            raise Unsupported(f"dim is {dim}, and the kernels normalize along one dimension")
        strides = result_strides(shape, lambda *small: reference.blend(*small) * 1, *given)
        options = {"dim": int(dims[0]) % len(shape), "clamp": bool(clamp)}
        return shape, strides, dtype or reference.result_dtype(a, b, gate), options

    def build(self, profile: Profile, operands: frame.Tensors) -> None:
        given, shape, strides = [tensor for tensor in operands if tensor is not None], self.shape, self.strides
        self.profile, self.dim = profile, (dim := self.options["dim"])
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
        self._saves = self._backward is not None and (self.traced or self._backward.chunks > 1)
        self._plain = not self._saves and set(self.kinds) <= {"full", None}
        self.description = f"{self.layout}, {'two launches' if self._forward.reduce else 'one pass'}"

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
            slots = max(ceil_power_of_2(chunks), cdiv(32 * tiles.warps, rows)) if route in ("shared", "repair") else 1
            int64 = profile.needs_int64(self._extent + 2 * ahead * rows * self.length)
            a, b, gate = self.kinds
            walk = Walk(route, slots, tuning.MAX_POLLS, splits < row_tiles, tiles.reread, prefetches)
            return Launch(
                kernels.backward_kernel if backward else kernels.forward_kernel, profile, self.device,
                programs=splits * chunks, warps=tiles.warps, tile=rows * columns, double=double,
                rows=self.rows // vector if layout == "columns" else self.rows,
                length=self.length // vector if layout == "rows" else self.length,
                inner=self._inner // vector, chunks=chunks, tiles=row_tiles, ahead=ahead if prefetches else 0,
                places=self._places, A=a, B=b, GATE=gate, CLAMP=self.options["clamp"], WALK=walk,
                TILING=Tiling(layout, vector, rows, columns, int64), DOUBLE=double,
                DEPENDENT=profile.dependent_launch and route == "repair",
            )  # fmt: skip

        if chunks == 1:
            return Steps("whole", None, launch("whole"), 1)
        if profile.ordered_dispatch and not double and chunks <= min(tuning.MAX_SHARED_CHUNKS, profile.cores // 2):
            # It seldom has work, so it has few programs. A column's gradient needs the same splits in both launches.
            repair = launch("repair", splits if sums_columns else min(splits, profile.cores // chunks), False)
            return Steps("shared", None, launch("shared"), chunks, repair)
        return Steps("apply", launch("reduce"), launch("apply"), chunks)

    def new_saved(self) -> Tensor:
        """Each row's sum of squares."""
        return self._scratch(math.prod(size for dim, size in enumerate(self.shape) if dim != self.options["dim"]))

    def reference(self, tensors: frame.Tensors, eps: float) -> Tensor:
        a, b, gate = tensors
        return reference.blend_normalize(a, b, gate, self.dim, eps, self.options["clamp"], self.dtype)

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

    def forward(self, operands: frame.Tensors, eps: float) -> tuple[Tensor, Tensor | None]:
        a, b, gate = operands
        partials = self._partials(self._forward, a=a, b=b, gate=gate, eps=eps)
        out, saved = self.new_result(), self.new_saved() if self._saves else None
        self._forward.finish(a=a, b=b, gate=gate, partials=partials, saved=saved, out=out, eps=eps)
        return out, saved

    def backward(self, operands: frame.Tensors, saved: Any, grad: Tensor, eps: float) -> list[Tensor | None]:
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
            return self.new_result(tensor.dtype if tensor.numel() == self.shape.numel() else accumulator(self.dtype))
        shape = list(self.shape)
        shape[self.dim] = steps.chunks
        strides, size = [1] * len(shape), steps.chunks
        for dim in self._row_dims:
            strides[dim] = size
            size *= shape[dim]
        dtype = tensor.dtype if tensor.numel() == size else accumulator(self.dtype)
        return torch.empty_strided(shape, strides, dtype=dtype, device=self.device)


frame.register(Plan, "normalize", 3)
