"""Holds a result to the accuracy contract at run time, against eager's, and makes the inputs for that.

Rounding alone can move a gradient to another element of a maximum, or across a kink. So errors are compared as norms:
of the whole tensor, and of its worst slice along each dimension, which is where a wrong channel or border shows.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from normfuse.ops.shared.distance import chunks, distance
from normfuse.ops.shared.memory import extent

ROUNDING_UNITS = {2: 2, 4: 16, 8: 16}
"""By a dtype's size. Fused multiply-adds and another order of sums cost the wide ones more."""
SLICE_FACTOR = 8
"""A slice has fewer elements over which rounding evens out."""


class Differs(Exception):
    """The message names the tensor."""


def _generator(like: Tensor, seed: int) -> torch.Generator:
    """Not the script's."""
    return torch.Generator(like.device).manual_seed(seed)


def noise(like: Tensor, seed: int, middle: float = 0.0) -> Tensor:
    """Within 0.5 of `middle`, with the same strides."""
    values = like.new_empty(extent(like)).uniform_(-0.5, 0.5, generator=_generator(like, seed))
    return values.add_(middle).as_strided(like.shape, like.stride())


def informative(values: Tensor, seed: int) -> Tensor:
    """Blank values, as in a warm-up, would hide most faults, so noise is added to a copy of those."""
    if values.is_floating_point() and values.numel() > 1:
        low, high = torch.stack((values.amin(), values.amax())).tolist()
        if low == high or (math.isnan(low) and bool(values.isnan().all())):
            return noise(values, seed, low if math.isfinite(low) else 0.0)
    return values


def random_gradient(out: Tensor, seed: int) -> Tensor:
    """Like a real loss's, it has a mean and follows the output. Its sums must fit float16."""
    grad = torch.empty_like(out).normal_(0.25, 1, generator=_generator(out, seed + 1000))
    for part, values in chunks(grad, out):
        part.add_(values.tanh().nan_to_num_(), alpha=0.25)
    return grad.mul_(min(max(2**14 / out.numel(), 2**-8), 1))


def gradients(ends: Sequence[Any], given: Sequence[Any], grads: Sequence[Tensor]) -> list[Tensor | None]:
    leaves = [value for value in given if isinstance(value, Tensor) and value.requires_grad]
    with torch.autocast(grads[0].device.type, enabled=False):
        found = iter(torch.autograd.grad(ends, leaves, grads, allow_unused=True))
    return [next(found) if isinstance(value, Tensor) and value.requires_grad else None for value in given]


class Precise:
    """Eager's operators with wider inputs. They run only if the two sides differ, to tell which is nearer the truth."""

    def __init__(self, body: Callable[..., Sequence[Tensor]], given: Sequence[Any]) -> None:
        self._body, self._given = body, given
        self._found: list[Any] | None = None

    def outputs(self) -> Sequence[Tensor]:
        with torch.no_grad():
            return self._anywhere(lambda wide: self._body(*wide))

    def gradients(self, roots: list[int], grads: list[Tensor]) -> list[Any]:
        def differentiate(wide: list[Any]) -> list[Any]:
            outputs = self._body(*wide)
            ends = [outputs[root] for root in roots]
            return gradients(ends, wide, [grad.to(end) for grad, end in zip(grads, ends, strict=True)])

        self._found = self._found or self._anywhere(differentiate)
        return self._found

    def _anywhere(self, run: Callable[[list[Any]], Any]) -> Any:
        device = next(value for value in self._given if isinstance(value, Tensor)).device
        floats = [value for value in self._given if isinstance(value, Tensor) and value.is_floating_point()]
        dtype = torch.float32 if any(value.itemsize == 2 for value in floats) else torch.float64

        def widened(value: Any, place: torch.device) -> Any:
            if not isinstance(value, Tensor):
                return value
            wide = torch.promote_types(value.dtype, dtype) if value.is_floating_point() else value.dtype
            return value.detach().to(place, wide).requires_grad_(value.requires_grad)

        with torch.autocast(device.type, enabled=False):
            try:
                return run([widened(value, device) for value in self._given])
            except torch.OutOfMemoryError:
                pass  # The handler's frames still hold the memory.
            return run([widened(value, torch.device("cpu")) for value in self._given])


def compare(name: str, ours: Tensor, eager: Tensor, precise: Callable[[], Tensor], is_gradient: bool) -> None:
    if (ours.shape, ours.dtype) != (eager.shape, eager.dtype):
        raise Differs(f"{name} has another shape or dtype")
    unit = torch.finfo(eager.dtype).eps
    # One element in millions on the other side of a kink has this share of a gradient's norm.
    share = max(ROUNDING_UNITS[eager.itemsize] * unit, 3 * unit**0.5 if is_gradient and eager.itemsize > 2 else 0)
    shares = [share, *[SLICE_FACTOR * share] * eager.dim()]
    errors, sizes, misplaced = distance(ours.detach(), eager.detach())
    if not misplaced and all(error <= part * size for error, part, size in zip(errors, shares, sizes, strict=True)):
        return
    exact = precise().detach()
    errors, sizes, misplaced_too = distance(ours.detach(), exact)
    if misplaced and misplaced_too:
        raise Differs(f"{name} has NaN or infinity in other places")
    for error, theirs, part, size in zip(errors, distance(eager.detach(), exact)[0], shares, sizes, strict=True):
        # Where eager's own result is only rounding noise, as for a true value of zero, other noise is no worse.
        if not error <= (2 if theirs < size else SLICE_FACTOR) * theirs + part * size:
            raise Differs(
                f"{name} is off by {error / (size or 1):.2g} of its size, and eager by {theirs / (size or 1):.2g}"
            )
