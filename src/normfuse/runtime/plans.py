"""The plan cache: checks, route and tiles are worked out once for each call signature."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch

from normfuse.runtime.compat.tensors import tensor_guard

P = TypeVar("P")


def signature(tensor: Any) -> object:
    """All that a plan may depend on in a tensor argument. Anything else is known by its type, for the checks."""
    if tensor is None:
        return None
    try:
        return (
            type(tensor),
            tensor.shape,
            tensor.stride(),
            tensor.dtype,
            tensor.device,
            tensor.requires_grad,
            tensor.is_neg(),
        )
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


class GuardedPlans(Generic[P]):
    """Plans by signature, for operators with many tensors. Guards in C++ find them in two thirds of the time."""

    def __init__(self) -> None:
        self._plans: PlanCache[P] = PlanCache()
        self._guarded: PlanCache[tuple[tuple[Callable[..., bool], P], ...]] = PlanCache()

    def find(self, tensors: tuple[Any, ...], others: tuple[object, ...]) -> P:
        """Raises LookupError if there is no plan. Only the first of `tensors` is never None."""
        given = [tensor for tensor in tensors if tensor is not None]
        try:
            key = (tensors[0].shape, others, *map(type, tensors))
            guarded = self._guarded.get(key, ())
        except (AttributeError, TypeError, RuntimeError):  # Such arguments get their errors from the checks.
            raise LookupError from None
        for guard, plan in guarded:
            if guard(*given):
                return plan
        plan = self._plans[(others, *map(signature, tensors))]
        if len(guarded) < 8 and (new := tensor_guard(given)):
            self._guarded.remember(key, (*guarded, (new, plan)))
        return plan

    def remember(self, tensors: tuple[Any, ...], others: tuple[object, ...], plan: P) -> P:
        with contextlib.suppress(TypeError):  # What cannot be hashed is planned anew each time.
            self._plans.remember((others, *map(signature, tensors)), plan)
        return plan


_caches: list[PlanCache[Any]] = []


def clear_plans() -> None:
    for cache in _caches:
        cache.clear()


def accumulator(dtype: torch.dtype) -> torch.dtype:
    """The dtype of the arithmetic on tensors of `dtype`."""
    return torch.float64 if dtype == torch.float64 else torch.float32
