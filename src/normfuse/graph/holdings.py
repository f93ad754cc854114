"""Finds the state that a model holds, at any depth, and puts it back as it was."""

import collections
import dataclasses
import itertools
import operator
import random
import sys
import threading
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import data

from normfuse.runtime.imitation.rules import package

_SEQUENCES = (list, set, collections.deque)
GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_SHARED_WITH_THREADS = (threading.Thread, threading.Condition, type(threading.Lock()), type(threading.RLock()))


def attributes(value: Any) -> dict[str, Any]:
    """Those in slots too."""
    slots = [
        name for kind in type(value).__mro__ if "__slots__" in vars(kind)
        for name, slot in vars(kind).items() if type(slot) is types.MemberDescriptorType
    ]  # fmt: skip
    return getattr(value, "__dict__", {}) | {name: getattr(value, name) for name in slots if hasattr(value, name)}


def _is_entered(value: Any) -> bool:
    """Whether an object's attributes are the model's state. Those of a file, a queue or a dataset are not."""
    if isinstance(value, nn.Module | types.SimpleNamespace):
        return True
    if callable(value) or isinstance(value, Tensor | data.Dataset | data.DataLoader | types.ModuleType):
        return False
    is_library = package(type(value).__module__) in sys.stdlib_module_names and not dataclasses.is_dataclass(value)
    return not is_library and not any(isinstance(held, _SHARED_WITH_THREADS) for held in attributes(value).values())


def _contents(holder: Any) -> list[Any]:
    """For a dict or an object: a key, its value, the next key, and so on."""
    if isinstance(holder, (*_SEQUENCES, tuple)):
        return list(holder)
    return [*itertools.chain.from_iterable((holder if isinstance(holder, dict) else attributes(holder)).items())]


def _put(holder: Any, contents: list[Any]) -> None:
    now = _contents(holder)
    if len(now) == len(contents) and all(map(operator.is_, now, contents)):
        return
    if isinstance(holder, _SEQUENCES):
        holder.clear()
        return holder.update(contents) if isinstance(holder, set) else holder.extend(contents)
    pairs = zip(contents[::2], contents[1::2], strict=True)
    space = holder if isinstance(holder, dict) else getattr(holder, "__dict__", {})
    slots = set() if space is holder else attributes(holder).keys() - space.keys()
    space.clear()
    for key, value in pairs:
        object.__setattr__(holder, key, value) if key in slots else operator.setitem(space, key, value)


def reachable(*roots: Any) -> Iterator[Any]:
    """The containers, objects and random generators among these and in them."""
    seen, waiting = set(), list(roots)
    while waiting:
        if id(value := waiting.pop()) in seen or type(value) in (str, int, float, bool, type(None)):
            continue
        seen.add(id(value))
        if isinstance(value, GENERATORS):
            yield value
        elif isinstance(value, (*_SEQUENCES, tuple, dict)) or _is_entered(value):
            yield value
            waiting += _contents(value)


class Holdings:
    """All that these hold now. A tensor's values are not part of that."""

    def __init__(self, *roots: Any) -> None:
        found = list(reachable(*roots))
        self._contents = [(one, _contents(one)) for one in found if not isinstance(one, (tuple, *GENERATORS))]
        self.generators = Generators(one for one in found if isinstance(one, GENERATORS))

    def replace_tensors(self, change: Callable[[Tensor], Tensor]) -> None:
        def replaced(value: Any) -> Any:
            if type(value) is tuple or (isinstance(value, tuple) and hasattr(value, "_make")):
                items = list(map(replaced, value))
                return value if all(map(operator.is_, items, value)) else getattr(value, "_make", tuple)(items)
            return change(value) if isinstance(value, Tensor) else value

        for holder, contents in self._contents:
            _put(holder, list(map(replaced, contents)))

    def restore(self) -> None:
        for holder, contents in self._contents:
            _put(holder, contents)
        self.generators.restore()


def _accessors(generator: Any) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        return lambda: bits.state, lambda state: setattr(bits, "state", state)
    if hasattr(generator, "getstate"):
        return generator.getstate, generator.setstate
    return generator.get_state, generator.set_state


class Generators:
    """The states of these, and of Python's, NumPy's and PyTorch's own, as they are now."""

    def __init__(self, others: Iterable[Any] = ()) -> None:
        self._own = [one for one in others if not isinstance(one, random.SystemRandom)]
        self._states = [(one, _accessors(one)[0]()) for one in (random, np.random, torch.default_generator, *self._own)]
        self._accelerator = torch.get_device_module()
        started = torch.accelerator.is_available() and getattr(self._accelerator, "is_initialized", lambda: True)()
        devices = range(torch.accelerator.device_count() if started else 0)
        self._devices = [self._accelerator.get_rng_state(index) for index in devices]

    def restore(self) -> None:
        for generator, state in self._states:
            _accessors(generator)[1](state)
        for index, state in enumerate(self._devices):
            self._accelerator.set_rng_state(state, index)

    def _torchs(self) -> list[Tensor]:
        return [state for _, state in self._states if isinstance(state, Tensor)] + self._devices

    def have_drawn(self) -> bool:
        """Whether PyTorch's have moved on."""
        return not all(map(torch.equal, self._torchs(), Generators(self._own)._torchs()))
