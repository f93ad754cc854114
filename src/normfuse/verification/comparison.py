"""Holds results to the accuracy contract: at most twice eager's error, plus a few units of rounding.

One run of eager says little of the error that it could have had: a scalar may be right by luck, and a ReLU at zero may
fall either way. So eager's error is the largest of several runs, whose weights differ by about one rounding unit.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from normfuse.ops.shared.distance import distance

FEW = 64
"""With fewer elements than this, two errors of the same kind can be further apart."""


class Key(NamedTuple):
    part: str
    """Such as "outputs", "gradients" or "buffers"."""
    name: str


Results = Mapping[Key, Tensor]


@dataclass(frozen=True)
class Comparison:
    """Of one tensor. The errors and the size are norms."""

    part: str
    name: str
    error: float
    eager_error: float
    size: float
    problem: str | None = None
    """How it breaks the contract, if it does."""
    is_certain: bool = False
    """Whether rounding cannot have caused that."""


class Yardstick:
    """A reference, and how far eager's runs are from it."""

    def __init__(self, reference: Results, unit: float) -> None:
        """`unit` is the rounding unit of the narrowest dtype in the computation."""
        self._reference, self._unit = reference, unit
        self._noise: dict[Key, list[float]] = {}
        self._dtypes: dict[Key, torch.dtype] = {}
        self.unsettled: set[Key] = set()
        """The tensors whose shape, or whose places of NaN and infinity, differ between eager's own runs."""

    def add_eager(self, results: Results) -> None:
        self.unsettled |= results.keys() ^ self._reference.keys()
        for key in results.keys() & self._reference.keys() - self.unsettled:
            self._dtypes[key] = results[key].dtype
            is_alike = results[key].shape == self._reference[key].shape
            errors, _, misplaced = _distance(results[key], self._reference[key]) if is_alike else ([], [], True)
            self._noise[key] = list(map(max, errors, self._noise.get(key, errors)))
            self.unsettled.update([key] * misplaced)

    def compare(self, results: Results) -> list[Comparison]:
        keys = [key for key in {**self._reference, **results} if key not in self.unsettled]
        return [self._compare(key, results.get(key), self._reference.get(key)) for key in keys]

    def _compare(self, key: Key, ours: Tensor | None, reference: Tensor | None) -> Comparison:
        def certain(problem: str) -> Comparison:
            return Comparison(*key, math.nan, self._noise.get(key, [0.0])[0], 1.0, problem, True)

        if ours is None or reference is None:
            return certain("only eager has it" if ours is None else "eager does not have it")
        if (ours.shape, ours.dtype) != (reference.shape, self._dtypes[key]):
            return certain("its shape or dtype is not eager's")
        errors, sizes, misplaced = _distance(ours, reference)
        if misplaced:
            return certain("it has NaN or infinity in other places")
        # One element in millions on the other side of a kink has `3 sqrt(unit)` of a gradient's norm.
        floor = (
            2 * self._unit if self._unit > 1e-4 else 16 * self._unit if key.part == "outputs" else 3 * self._unit**0.5
        )
        problem = None
        for index, (error, noise, size) in enumerate(zip(errors, self._noise[key], sizes, strict=True)):
            count = ours.numel() // (max(ours.shape[index - 1], 1) if index else 1)
            # Where eager's own result is only noise, as for a true value of zero, other noise is no worse.
            factor = 8 if noise >= 4 * size else 2 * max(FEW / max(count, 1), 1) ** (1 / 3)
            if not error <= (2 if index else 1) * (factor * noise + floor * size):
                where = f"its worst slice along dimension {index - 1}" if index else "it"
                problem = (
                    problem or f"{where} is off by {error / (size or 1):.2g}, and eager's by {noise / (size or 1):.2g}"
                )
        return Comparison(*key, errors[0], self._noise[key][0], sizes[0], problem)


def _distance(these: Tensor, those: Tensor) -> tuple[list[float], list[float], bool]:
    if not these.numel():
        return [0.0], [0.0], False
    return distance(*(_as_real(tensor) for tensor in (these, those)))


def _as_real(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_floating_point() else tensor.double()


def relative(comparisons: Iterable[Comparison]) -> tuple[float, float]:
    """The fused error and eager's, of all the tensors taken as one vector."""
    columns = list(zip(*((one.error, one.eager_error, one.size) for one in comparisons), strict=True)) or [(0.0,)] * 3
    error, eager_error, size = (math.hypot(*column) for column in columns)
    return error / (size or 1), eager_error / (size or 1)
