"""Sorts a graph's calls into kinds, by all that a template bakes in. Dynamo's guards skip some of that."""

import bisect
import dataclasses
import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from normfuse.graph.replay import call
from normfuse.graph.replay.eligibility import Traits
from normfuse.graph.replay.template import is_distributed, modes, picker
from normfuse.runtime import backend
from normfuse.runtime.compat.cuda import library_settings
from normfuse.runtime.compat.tensors import tensor_guard
from normfuse.runtime.plans import signature

WARMING_UP = "it has not been called often enough with these shapes and settings"
SAMPLES = 2
RETRY_CALLS = 16
"""Calls after which a kind that got no template is considered again."""
_MOST_KINDS, _MOST_STATES = 256, 16


class _Checked(threading.local):
    by: object = None
    """Two calls with the same object here have parameters and buffers that differ at most in address and values."""


checked = _Checked()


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

    def __init__(self, writable: list[int]) -> None:
        """`writable` has the addresses of the parameters and buffers that the graph may write to, in order."""
        self._writable = writable
        self.calls, self.due = 0, 0
        """It is not recorded until it has had `due` calls."""
        self.reason = WARMING_UP
        self.templates: list[Any] = []
        self.samples: list[Sample] = []
        self.last_found = 0

    def note(self, sample: Sample) -> None:
        """Like `templates`, the list is replaced and never changed, since other threads may be reading it."""
        self.samples = [*self.samples, sample][-SAMPLES:]

    def may_write_to(self, tensor: Tensor) -> bool:
        """Whether a call may change the storage of this input."""
        memory = tensor.untyped_storage()
        start, writable = memory.data_ptr(), self._writable
        return bisect.bisect_left(writable, start) < bisect.bisect_left(writable, start + memory.nbytes())

    def reached(self) -> frozenset[int] | None:
        """The outputs that the latest backward pass reached. None while one is still awaited."""
        finished = [sample for sample in self.samples if sample.reached or not sample.differentiable]
        return frozenset(finished[-1].reached) if finished else None

    def postpone(self, reason: str, costly: bool) -> None:
        self.reason, self.due = reason, self.calls * (2 if costly else 1) + RETRY_CALLS


class _State:
    """Parameters and buffers at fixed addresses, and the kinds of calls with them."""

    def __init__(self, tensors: Sequence[Tensor], writable: list[int]) -> None:
        self.kinds: dict[tuple, Kind] = {}
        self.writable = writable
        self._signatures = list(map(signature, tensors))
        self._guards: dict[tuple, Callable[..., bool] | None] = {}
        self.is_watched = False
        self.voucher: object = None
        """What `checked.by` was when it last suited."""
        self.has_inference_tensors = any(map(Tensor.is_inference, tensors))

    def suits(self, tensors: Sequence[Tensor], mode: tuple) -> bool:
        """Whether these have the same dtypes, shapes, strides and `requires_grad`."""
        guard = self._guards.get(mode)  # A guard fails in any mode but the one that it was made in.
        if guard and guard(*tensors):
            return True
        if list(map(signature, tensors)) != self._signatures:
            return False
        if tensors and mode not in self._guards:
            self._guards[mode] = tensor_guard(tensors)
        return True


class Kinds:
    """Any thread may use it. Finding a known kind takes no lock."""

    def __init__(self, traits: Traits) -> None:
        self._traits, self._device_type = traits, traits.device and traits.device.type
        self._pick_state, self._pick_inputs, self._pick_numbers = map(
            picker, (traits.state, traits.inputs, traits.numbers)
        )
        self._states: dict[tuple[int, ...], _State] = {}
        self._lock, self._clock = threading.RLock(), itertools.count()

    def __iter__(self) -> Iterator[Kind]:
        return iter([kind for state in self._states.copy().values() for kind in state.kinds.copy().values()])

    def find(self, arguments: tuple) -> Kind:
        tensors = self._pick_state(arguments)
        addresses = tuple(map(Tensor.data_ptr, tensors))
        mode, is_inference = modes(self._device_type), torch.is_inference_mode_enabled()
        state = self._states.get(addresses)
        voucher = checked.by if self._traits.is_state_static else None
        if state is None or voucher is None or state.voucher is not voucher:
            if state is None or not state.suits(tensors, (mode, is_inference)):
                state = self._add_state(addresses, arguments)
            state.voucher = voucher
        key = (
            *map(_number, self._pick_numbers(arguments)), *map(signature, self._pick_inputs(arguments)),
            mode, backend.settings(), library_settings(), is_distributed(),
            is_inference and state.has_inference_tensors,  # Outside that mode, a write to one raises.
        )  # fmt: skip
        kind = state.kinds.get(key) or self._add_kind(state, key)
        kind.last_found = next(self._clock)
        return kind

    def _add_state(self, addresses: tuple[int, ...], arguments: tuple) -> _State:
        writable = self._traits.state if self._traits.has_unlisted else self._traits.buffers
        state = _State(self._pick_state(arguments), sorted(arguments[index].data_ptr() for index in writable))
        with self._lock:
            if len(states := self._states.copy()) >= _MOST_STATES:
                self._states.pop(min(states, key=lambda key: states[key].is_watched), None)
            self._states[addresses] = state
        return state

    def _add_kind(self, state: _State, key: tuple) -> Kind:
        with self._lock:
            kinds = state.kinds
            if len(kinds) >= _MOST_KINDS and (spare := [key for key, kind in kinds.items() if not kind.templates]):
                del kinds[min(spare, key=lambda key: kinds[key].last_found)]
            return kinds.setdefault(key, Kind(state.writable))

    def forget_with(self, arguments: tuple) -> None:
        """These arguments' kinds go when the model is deleted, or moved off the device."""
        tensors = self._pick_state(arguments)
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
