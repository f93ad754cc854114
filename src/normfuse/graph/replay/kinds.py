"""Sorts a graph's calls into kinds, by all that a template bakes in. Dynamo's guards skip some of that."""

import collections
import dataclasses
import functools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from normfuse.graph.replay import call
from normfuse.graph.replay.eligibility import Traits
from normfuse.graph.replay.template import is_distributed, modes
from normfuse.runtime import backend
from normfuse.runtime.compat.cuda import library_settings
from normfuse.runtime.compat.tensors import tensor_guard
from normfuse.runtime.plans import signature

WARMING_UP = "it has not been called often enough with these shapes and settings"
SAMPLES = 2
RETRY_CALLS = 16
"""Calls after which a kind that got no template is considered again."""
_MOST_KINDS, _MOST_STATES = 256, 16


@dataclasses.dataclass
class Sample:
    """What one ordinary call showed."""

    differentiable: bool
    stopwatch: Any = None
    kept_bytes: int = 0
    copied_bytes: int = 0
    reached: set[int] = dataclasses.field(default_factory=set)
    """The outputs that its backward pass reached."""
    plain: bool = True

    def watch(self, nodes: dict[int, Any]) -> None:
        """`nodes` are the outputs'."""
        for index, node in nodes.items():
            node.register_prehook(functools.partial(self._note, index, library_settings()))

    def _note(self, index: int, settings: tuple[Any, ...], grads: Sequence[Tensor | None]) -> None:
        if any(grad is not None for grad in grads):
            self.reached.add(index)
            self.plain &= call.is_plain_backward(grads, settings)


def made_by(outputs: Sequence[Any], arguments: tuple) -> dict[int, Tensor]:
    given = set(map(id, arguments))
    return {index: out for index, out in enumerate(outputs) if isinstance(out, Tensor) and id(out) not in given}


class Kind:
    """Calls that can share a template."""

    def __init__(self) -> None:
        self.calls, self.due = 0, 0
        """It is not recorded until it has had `due` calls."""
        self.reason = WARMING_UP
        self.templates: list[Any] = []
        self.samples: collections.deque[Sample] = collections.deque(maxlen=SAMPLES)

    def reached(self) -> frozenset[int] | None:
        """The outputs that the latest backward pass reached. None while one is still awaited."""
        finished = [sample for sample in self.samples if sample.reached or not sample.differentiable]
        return frozenset(finished[-1].reached) if finished else None

    def postpone(self, reason: str, costly: bool) -> None:
        self.reason, self.due = reason, self.calls * (2 if costly else 1) + RETRY_CALLS


class _State:
    """Parameters and buffers at fixed addresses, and the kinds of calls with them."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self.kinds: dict[tuple, Kind] = {}
        self._signatures = list(map(signature, tensors))
        self._guard = tensor_guard(tensors) if tensors else None
        self.is_watched = False

    def suits(self, tensors: list[Tensor]) -> bool:
        """Whether these have the same dtypes, shapes, strides and `requires_grad`."""
        return bool(self._guard and self._guard(*tensors)) or list(map(signature, tensors)) == self._signatures


class Kinds:
    def __init__(self, traits: Traits) -> None:
        self._traits = traits
        self._states: dict[tuple[int, ...], _State] = {}

    def __iter__(self) -> Iterator[Kind]:
        return iter([kind for state in list(self._states.values()) for kind in state.kinds.values()])

    def find(self, arguments: tuple) -> Kind:
        traits = self._traits
        tensors = list(map(arguments.__getitem__, traits.state))
        addresses = tuple(map(Tensor.data_ptr, tensors))
        state = self._states.get(addresses)
        if state is None or not state.suits(tensors):
            if len(self._states) >= _MOST_STATES:
                del self._states[min(self._states, key=lambda key: self._states[key].is_watched)]
            state = self._states[addresses] = _State(tensors)
        key = (
            *[_number(arguments[index]) for index in traits.numbers],
            *[signature(arguments[index]) for index in traits.inputs],
            modes(traits.device.type), backend.settings(), library_settings(), is_distributed(),
        )  # fmt: skip
        kinds = state.kinds
        kind = kinds[key] = kinds.pop(key) if key in kinds else Kind()
        if len(kinds) > _MOST_KINDS:
            del kinds[next(key for key, other in kinds.items() if not other.templates)]
        return kind

    def forget_with(self, arguments: tuple) -> None:
        """These arguments' kinds go when the model is deleted, or moved off the device."""
        tensors = list(map(arguments.__getitem__, self._traits.state))
        state = self._states.get(addresses := tuple(map(Tensor.data_ptr, tensors)))
        if tensors and state is not None and not state.is_watched:
            state.is_watched = True
            weakref.finalize(tensors[0].untyped_storage(), _forget, weakref.ref(self), addresses)


def _number(value: Any) -> float | str:
    """Zero has two signs."""
    number = value.item() if isinstance(value, Tensor) else value
    return number or str(number)


def _forget(reference: "weakref.ref[Kinds]", addresses: tuple[int, ...]) -> None:
    if (kinds := reference()) is not None:
        kinds._states.pop(addresses, None)
