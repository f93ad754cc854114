"""Notes the operators and kernel launches of one call, and the memory that each uses.

A tensor is known by its storage and its place in that, so views, `detach` and `.data` leave no step behind.
"""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normfuse.graph.replay.operators import Declined, blank_results, filled_by, is_attention, vet
from normfuse.runtime import launch
from normfuse.runtime.compat.autograd import in_backward
from normfuse.runtime.compat.modes import (
    TorchDispatchMode,
    is_mutating,
    named_arguments,
    without_dispatch_modes,
    written_by,
)
from normfuse.runtime.compat.tensors import has_plain_memory, tree_leaves, tree_map_only

_ALLOCATORS = {
    getattr(torch.ops.aten, name) for name in ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
}


class Form(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]


@dataclasses.dataclass(eq=False)
class Slot:
    """A storage, by the first tensor that was seen in it: its root."""

    number: int
    form: Form
    start: int
    """Of the root, in bytes."""
    nbytes: int
    is_writable: bool
    constant: Tensor | None
    """The root, if all calls have the same."""


class Value(NamedTuple):
    slot: Slot
    form: Form
    offset: int
    """From the root, in bytes."""


class Step(NamedTuple):
    call: Callable[..., Any] | None
    args: tuple
    kwargs: dict[str, Any]
    """These and `args` have a `Value` for each tensor."""
    results: list[tuple[tuple[int, ...], Slot]]
    """The new storages, and the indices by which the result leads to each."""


def _form(tensor: Tensor) -> Form:
    return Form(tensor.dtype, tuple(tensor.shape), tensor.stride())


def _start(tensor: Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.element_size()


class Tracer(TorchDispatchMode):
    def __init__(self, device: torch.device, vets: bool) -> None:
        """Without `vets`, all operators are known to do the same whatever the values."""
        super().__init__()
        self._device, self._vets = device, vets
        self._slots: weakref.WeakKeyDictionary[Any, Slot] = weakref.WeakKeyDictionary()
        self._count = 0
        self._steps: list[Step] = []

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        """Backward runs in this thread too. No random number is drawn inside."""
        with torch.autograd.set_multithreading_enabled(False), launch.heard_by(self.call), self:
            yield

    def cut(self) -> list[Step]:
        """The steps since the last cut."""
        steps, self._steps = self._steps, []
        return steps

    def hold(self, value: Value) -> None:
        """Keeps its memory until here."""
        self._steps.append(Step(None, (value,), {}, []))

    def add(self, root: Tensor, is_writable: bool = False, constant: Tensor | None = None) -> Slot:
        storage, start = root.untyped_storage(), _start(root)
        slot = self._slots[storage] = Slot(self._count, _form(root), start, storage.nbytes(), is_writable, constant)
        self._count += 1
        return slot

    def value(self, tensor: Tensor) -> Value:
        if not has_plain_memory(tensor):
            raise Declined("one of its tensors is not plain")
        storage = tensor.untyped_storage()
        if storage not in self._slots:
            if tensor.dim() or not tensor.is_cpu:  # A number, whose value is part of the call's kind.
                raise Declined("it uses a tensor that none of its operators made")
            self.add(tensor, constant=tensor)
        slot = self._slots[storage]
        if storage.nbytes() != slot.nbytes:
            raise Declined("it resizes a tensor")
        return Value(slot, _form(tensor), _start(tensor) - slot.start)

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (
            operator.is_view
            or torch.Tag.inplace_view in operator.tags
            or operator.overloadpacket is torch.ops.aten.set_
        ):
            return operator(*args, **kwargs)
        if operator.overloadpacket in _ALLOCATORS and "out" not in kwargs:
            return self._allocate(operator, args, kwargs)
        named = named_arguments(operator, args, kwargs)
        if self._vets and not is_attention(operator):
            vet(operator, named, self._device)
        if not all(self.value(tensor).slot.is_writable for tensor in written_by(operator, named)):
            raise Declined("it writes to an input")
        if torch.Tag.nondeterministic_seeded in operator.tags and named.get("dropout_p", True):
            return self._draw_later(operator, args, kwargs, named)
        return self._run(operator, args, kwargs, is_needed=bool(written_by(operator, named)))

    def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """For work that the dispatcher does not see."""
        with without_dispatch_modes(), launch.heard_by(None):
            return self._run(function, args, kwargs, is_needed=True)

    def _run(
        self, function: Callable[..., Any], args: tuple, kwargs: dict[str, Any], is_needed: bool, example: Any = None
    ) -> Any:
        """With an `example` of its result, the function is only noted."""
        step = Step(function, self._values(args), {name: self._values(one) for name, one in kwargs.items()}, [])
        result = function(*args, **kwargs) if example is None else example
        for path, tensor in _tensors(result):
            if not has_plain_memory(tensor):
                raise Declined("one of its tensors is not plain")
            if tensor.untyped_storage() not in self._slots:
                step.results.append((path, self.add(tensor, is_writable=True)))
        for tensor in tree_leaves((args, kwargs)):
            if isinstance(tensor, Tensor):
                self.value(tensor)  # An `out` argument may have grown.
        if is_needed or step.results:
            self._steps.append(step)
        return result

    def _allocate(self, operator: Any, args: tuple, kwargs: dict[str, Any]) -> Tensor:
        """Of a tensor that it is like, only the form counts."""
        result = operator(*args, **kwargs)
        if result.device != self._device or not has_plain_memory(result):
            return self._run(operator, args, kwargs, is_needed=False)
        self._steps.append(Step(torch.empty_strided, (), {}, [((), self.add(result, is_writable=True))]))
        return result

    def _values(self, given: Any) -> Any:
        if isinstance(given, list | tuple):
            return (list if isinstance(given, list) else tuple)(map(self._values, given))
        return self.value(given) if isinstance(given, Tensor) else given

    def _draw_later(self, operator: Any, args: tuple, kwargs: dict[str, Any], named: dict[str, Any]) -> Any:
        """To take a draw back would take back other threads' too. Zeros stand in for it, since they may be indices."""
        if "out" in kwargs and is_mutating(operator):
            raise Declined("it draws random numbers into an `out` argument, which may be resized")
        if is_mutating(operator):
            return self._run(operator, args, kwargs, True, filled_by(operator, named).zero_())
        if not is_attention(operator):
            example = tree_map_only(Tensor, Tensor.zero_, blank_results(operator, args, kwargs))
        elif in_backward():  # It uses forward's seed.
            return self._run(operator, args, kwargs, is_needed=False)
        else:
            example = operator(**named | {"dropout_p": 0.0})
        items = [example] if isinstance(example, Tensor) else example
        forms = [_form(item) if isinstance(item, Tensor) else None for item in items]
        return self._run(functools.partial(_in_forms, operator, forms), args, kwargs, True, example)


def _in_forms(operator: Any, forms: list[Form | None], /, *args: Any, **kwargs: Any) -> Any:
    results = operator(*args, **kwargs)
    return _in_form(results, forms[0]) if isinstance(results, Tensor) else tuple(map(_in_form, results, forms))


def _in_form(result: Any, form: Form | None) -> Any:
    if form is None or (result.dtype, result.shape, result.stride()) == form:
        return result
    return result.new_empty_strided(form.shape, form.strides, dtype=form.dtype).copy_(result)


def _tensors(result: Any, path: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], Tensor]]:
    if isinstance(result, Tensor):
        yield path, result
    elif isinstance(result, list | tuple):
        for index, item in enumerate(result):
            yield from _tensors(item, (*path, index))
