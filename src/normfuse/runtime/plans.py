"""The plan cache: checks, route and tiles are worked out once for each call signature."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from normfuse.runtime.torch_private import tensor_guard

P = TypeVar("P")


def signature(tensor: Any) -> object:
    """All that a plan may depend on in a tensor argument. Anything else is known by its type, for the checks."""
    if tensor is None:
        return None
    try:
        return type(tensor), tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.requires_grad
    except (AttributeError, RuntimeError):  # Not a tensor, or a sparse or nested one.
        return type(tensor)


class PlanCache(dict[tuple[object, ...], P]):
    """A dict that forgets its oldest entry when full. Look-ups are a plain dict's, and take no lock."""

    def __init__(self, capacity: int = 4096) -> None:
        self._capacity = capacity
        self._lock = threading.Lock()
        _caches.append(self)

    def remember(self, key: tuple[object, ...], plan: P) -> P:
        with self._lock:
            if len(self) >= self._capacity:
                del self[next(iter(self))]
            self[key] = plan
        return plan


class GuardedPlans(PlanCache[tuple[tuple[Callable[..., bool], P], ...]]):
    """A front for a PlanCache that needs no `signature`, and so answers in a third of the time.

    A key holds a call's other arguments and which of its tensors are None. Its value is pairs of a guard and a plan.
    """

    def offer(self, key: tuple[object, ...], tensors: Sequence[torch.Tensor], plan: P) -> None:
        known = self.get(key, ())
        if len(known) < 8 and len(set(map(id, tensors))) == len(tensors) and (guard := tensor_guard(tensors)):
            self.remember(key, (*known, (guard, plan)))


_caches: list[PlanCache[Any]] = []


def clear_plans() -> None:
    for cache in _caches:
        cache.clear()


def accumulator(dtype: torch.dtype) -> torch.dtype:
    """The dtype of the arithmetic on tensors of `dtype`."""
    return torch.float64 if dtype == torch.float64 else torch.float32
