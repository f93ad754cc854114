"""Which weights need a copy, and the launches that make those."""

import collections
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normfuse.ops.layout.form import strides_of
from normfuse.ops.shared.memory import cdiv, conform, is_dense, memory_order, same_places
from normfuse.runtime import backend
from normfuse.runtime.launch import Launch
from normfuse.runtime.profiles import Profile, Unsupported

CAPACITIES = (16, 64, 120)
"""A kernel takes one of these numbers of tensors, so that models share a few compiled kernels. The last
fills the 4 KB that a launch's arguments may take on any GPU."""
FEWEST = 3
"""For fewer copies `auto` compiles no kernel."""
TILE = 2048
PROGRAMS_PER_CORE = 12
_LARGEST = 1 << 29


class Form(NamedTuple):
    dtype: torch.dtype
    channels_last: bool
    """If not, the weight keeps its order."""


class Storage(NamedTuple):
    """A dense tensor without its data."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


class Plan:
    def __init__(self, groups: Sequence[Sequence[Any]], weights: Sequence[Tensor]) -> None:
        given = [
            Storage(w.shape, w.stride() if is_dense(w) else torch.empty_like(w).stride(), w.dtype) for w in weights
        ]
        prepared = [
            Storage(own.shape, strides_of(own.shape, True) if channels_last else own.strides, dtype)
            for own, (dtype, channels_last) in zip(given, itertools.chain(*groups), strict=True)
        ]
        device, needed = weights[0].device, [weight.requires_grad for weight in weights]
        self.forward = Copies(given, prepared, [True] * len(weights), device)
        ends = list(itertools.accumulate(map(len, groups), initial=0))
        parts = itertools.starmap(slice, itertools.pairwise(ends))
        self.backward = [Copies(prepared[part], given[part], needed[part], device) for part in parts]


class Copies:
    """Turns tensors like `sources` into tensors like `targets`. Those that are not `expected` are usually None."""

    def __init__(
        self, sources: list[Storage], targets: list[Storage], expected: list[bool], device: torch.device
    ) -> None:
        self.sources, self.targets, self._device = sources, targets, device
        self._unchanged = [
            a.dtype == b.dtype and same_places(a.shape, a.strides, b.strides)
            for a, b in zip(sources, targets, strict=True)
        ]
        kinds = collections.defaultdict(list)
        for index, (source, target) in enumerate(zip(sources, targets, strict=True)):
            if expected[index] and not self._unchanged[index] and _transposition(source, target):
                kinds[source.dtype, target.dtype].append(index)
        self._launches: list[tuple[list[int], Launch]] = []
        for indices in kinds.values():
            for start in range(0, len(indices), CAPACITIES[-1]):
                self._add_launch(indices[start : start + CAPACITIES[-1]])

    def _add_launch(self, indices: list[int]) -> None:
        if len(indices) < FEWEST and backend.backend() == "auto":
            return
        try:
            self._launches.append(self._launch(backend.kernel_profile(self._device), indices))
        except Unsupported:
            return

    def _launch(self, profile: Profile, indices: list[int]) -> tuple[list[int], Launch]:
        from normfuse.ops.layout.weights.kernels import copy_kernel, unspecialized

        double = torch.float64 in (self.sources[indices[0]].dtype, self.targets[indices[0]].dtype)
        if double and not profile.float64:
            raise Unsupported(f"the {profile.name} profile has no float64")
        capacity = next(size for size in CAPACITIES if size >= len(indices))
        spare = capacity - len(indices)
        shapes: list[Any] = [_transposition(self.sources[index], self.targets[index]) for index in indices]
        tiles = cdiv(sum(size for size, _, _ in shapes), TILE * PROGRAMS_PER_CORE * profile.cores)
        *starts, programs = itertools.accumulate((cdiv(size, TILE * tiles) for size, _, _ in shapes), initial=0)
        sizes, rows, columns = zip(*shapes, *shapes[:1] * spare, strict=True)
        return indices + indices[:1] * spare, Launch(
            copy_kernel, profile, self._device, programs=programs, warps=4, tile=TILE, double=double,
            starts=unspecialized([*starts, *[programs] * spare]), sizes=unspecialized(sizes), rows=unspecialized(rows),
            columns=unspecialized(columns), tiles=tiles, TILE=TILE, DOUBLE=double, DEPENDENT=profile.dependent_launch,
        )  # fmt: skip

    def __call__(self, tensors: Sequence[Any]) -> list[Any]:
        results: list[Any] = [None] * len(tensors)
        given, waiting = list(tensors), set()
        for index, (tensor, (shape, strides, dtype)) in enumerate(zip(tensors, self.targets, strict=True)):
            if tensor is None:
                continue
            given[index] = tensor = conform(tensor, self.sources[index].strides)
            if self._unchanged[index]:
                results[index] = (tensor if tensor.stride() == strides else tensor.as_strided(shape, strides)).detach()
            else:
                results[index] = torch.empty_strided(shape, strides, dtype=dtype, device=self._device)
                waiting.add(index)
        for indices, launch in self._launches:
            if waiting.issuperset(indices):
                launch(sources=tuple(map(given.__getitem__, indices)), targets=tuple(map(results.__getitem__, indices)))
                waiting.difference_update(indices)
        for index in waiting:
            results[index].copy_(given[index])
        return results


def stored_as(tensor: Tensor, target: Storage) -> Tensor:
    order = memory_order(target.strides)[::-1]
    dense = tensor.to(target.dtype).permute(order).contiguous()
    return dense.permute(sorted(range(len(order)), key=order.__getitem__))


def _transposition(source: Storage, target: Storage) -> tuple[int, int, int] | None:
    """The elements, and the rows and columns of the source's matrices, if the target holds their transposes."""
    shape, size = source.shape, torch.Size(source.shape).numel()
    if not 0 < size < _LARGEST:
        return None
    if same_places(shape, source.strides, target.strides):
        return size, 1, 1
    channels, taps = shape[1], size // (shape[0] * shape[1])
    for channels_last, matrix in ((False, (channels, taps)), (True, (taps, channels))):
        sides = (source, channels_last), (target, not channels_last)
        if all(same_places(shape, side.strides, strides_of(shape, last)) for side, last in sides):
            return size, *matrix
    return None
