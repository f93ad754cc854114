"""Checks an operator's results against float64 before anything is timed."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from normfuse.bench.errors import BenchError


class Errors(NamedTuple):
    """Norms of differences from float64, relative to the norm of the float64 result."""

    ours: float
    stock: float

    def acceptable(self, floor: float) -> bool:
        """Whether ours is at most twice PyTorch's, plus `floor`. NaN is not."""
        return self.ours <= 2 * self.stock + floor


def relative_error(values: Sequence[Tensor], exact: Sequence[Tensor]) -> float:
    """Of all the tensors taken as one vector."""
    error = sum(
        (value.to(right.device).double() - right).square().sum().item()
        for value, right in zip(values, exact, strict=True)
    )
    size = sum(right.double().square().sum().item() for right in exact)
    return (error / size if size else error) ** 0.5


def compare(
    ours: Callable[..., Tensor], stock: Callable[..., Tensor], inputs: Sequence[Tensor], exact_on: str
) -> list[Errors]:
    """The errors of an operator's output, its gradients, and its other inputs afterwards.

    `exact_on` is the device of the float64 run.
    """
    with torch.no_grad():
        grad = torch.randn_like(stock(*(tensor.clone() for tensor in inputs)))

    def run(function: Callable[..., Tensor], wide: bool = False) -> list[Tensor]:
        moved = (t.detach().to(exact_on).double() if wide else t.detach() for t in inputs)
        copies = [new.clone().requires_grad_(old.requires_grad) for new, old in zip(moved, inputs, strict=True)]
        out, needs_grad = function(*copies), [t for t in copies if t.requires_grad]
        gradients = torch.autograd.grad(out, needs_grad, grad.to(out.device).to(out.dtype)) if needs_grad else ()
        return [out.detach(), *gradients, *(t for t in copies if not t.requires_grad)]

    exact = run(stock, wide=True)
    errors = [[relative_error([a], [b]) for a, b in zip(run(f), exact, strict=True)] for f in (ours, stock)]
    return list(map(Errors, *errors))


def kink_floor(dtype: torch.dtype) -> float:
    """Room for rounding, and for a few ReLUs at zero that rounding flips. A wrong kernel is far beyond it."""
    return max(4 * torch.finfo(dtype).eps, 1e-3)


def require(what: str, errors: Errors, dtype: torch.dtype) -> None:
    if not errors.acceptable(kink_floor(dtype)):
        raise BenchError(f"{what}: the error against float64 is {errors.ours:.2g}, and PyTorch's {errors.stock:.2g}")
