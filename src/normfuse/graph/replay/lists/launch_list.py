"""A template whose forward and backward pass are lists of allocations, operators and kernel launches.

It holds no memory between calls. Each call allocates what an ordinary call would, and frees it as early.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from normfuse.graph.replay.eligibility import Traits
from normfuse.graph.replay.lists import code
from normfuse.graph.replay.lists.code import Returned
from normfuse.graph.replay.lists.tracer import Slot, Step, Tracer, Value
from normfuse.graph.replay.operators import Declined
from normfuse.graph.replay.saved import Saved, SavedTensors
from normfuse.graph.replay.template import Template
from normfuse.runtime.compat.cuda import cuda_accessors
from normfuse.runtime.compat.modes import below_autograd, without_autocast, without_dispatch_modes, without_overrides
from normfuse.runtime.compat.tensors import base_of, borrow

_current_device, _current_stream = cuda_accessors()
_ALIGNMENT = 16


@dataclasses.dataclass
class _Listed(Saved):
    value: Any = None


class _SavedValues(SavedTensors):
    def __init__(self, given: dict[int, Tensor], tracer: Tracer) -> None:
        super().__init__(given)
        self.all: list[_Listed] = []
        self._tracer = tracer

    def _new(self, tensor: Tensor, argument: int | None, is_view: bool) -> Saved:
        self.all.append(_Listed(tensor.detach(), argument, is_view, value=self._tracer.value(tensor)))
        return self.all[-1]

    def _release(self, saved: Any) -> Tensor:
        self._tracer.hold(saved.value)  # Another backward pass unpacks it too, if only for its shape.
        return super()._release(saved)

    def let_go(self, tensor: Tensor) -> Tensor:
        """Only its form is left."""
        with without_dispatch_modes():
            memory = torch.empty(tensor.untyped_storage().nbytes(), dtype=torch.bool, device="meta")
            return memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


class LaunchList(Template):
    """Its own call really runs, on copies of the inputs and the buffers, and leaves nothing behind."""

    is_cut = True

    def __init__(self, run: Callable[..., Any], traits: Traits, arguments: tuple, reached: frozenset[int]) -> None:
        super().__init__(traits, arguments, reached)
        if not _are_aligned(arguments[index] for index in traits.inputs + traits.buffers):
            raise Declined("an input or a buffer is not aligned in memory")
        self._tracer = tracer = Tracer(traits.device, traits.has_unlisted)
        self._parts: list[tuple[list[Step], list[Value]]] = []
        differentiable = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(differentiable):
            saved = self._take(arguments)
            with tracer.tracing():
                self._run_forward(run)
                steps, outputs = tracer.cut(), [out for out in self.outputs if isinstance(out, Tensor)]
                results = list(map(tracer.value, outputs))
                with without_dispatch_modes():
                    grads = {index: torch.zeros_like(self.outputs[index]) for index in sorted(reached)}
                self.grads = {index: tracer.add(grad) for index, grad in grads.items()}
                if self.ancestors:
                    self._run_backward(grads)
            self._write(steps, results, saved.all)
            self._free(outputs, saved)
        del self._tracer, self._parts

    def _take(self, arguments: tuple) -> _SavedValues:
        traits, tracer = self.traits, self._tracer
        self.aliases = self._aliases(arguments, {i: _copy(arguments[i]) for i in traits.inputs + traits.buffers})
        self.inputs = {tracer.add(self.aliases[index]).number: index for index in traits.inputs}
        for index in traits.state:
            tracer.add(self.aliases[index], index in traits.buffers, borrow(arguments[index]))
        saved = self.saved = _SavedValues({i: self.aliases[i] for i in traits.state + traits.inputs}, tracer)
        return saved

    def _end_segment(self, gradients: dict[int, Tensor]) -> list[int]:
        self._parts.append((self._tracer.cut(), list(map(self._tracer.value, gradients.values()))))
        return list(gradients)

    def _write(self, steps: list[Step], results: list[Value], saved: list[_Listed]) -> None:
        device = self.traits.device
        kept = {one.value.slot for one in saved if one.argument is None and not one.overwritten}
        self.backward: list[code.Function] = []
        free = {slot for part, _ in self._parts for step in part for _, slot in step.results}
        taken: dict[Slot, list[range]] = {}
        for part, gradients in reversed(self._parts):
            self.backward.insert(0, code.write(part, _owned(gradients, free, taken), kept, device))
            made = {slot for step in part for _, slot in step.results}
            used = {slot for step in part for slot in code.slots_of(step)}
            free -= used
            kept = {slot for slot in (*kept, *used, *(one.slot for one in gradients)) if slot.constant is None} - made
        kept -= set(self.grads.values())
        # Only for saved tensors does another backward pass get this call's values, and autograd check for writes.
        if not kept <= {one.value.slot for one in saved}:
            raise Declined("its backward pass reads a tensor that it did not save")
        made = {slot for step in steps for _, slot in step.results}
        self.forward = code.write(steps, _owned(results, made - kept, {}), kept, device)

    def _free(self, outputs: list[Tensor], saved: _SavedValues) -> None:
        """The autograd graph needs only their shapes."""
        for one in saved.all:
            one.tensor = saved.let_go(one.tensor)
        saved.all.clear()
        copies = [self.aliases[index] for index in self.traits.inputs + self.traits.buffers]
        for tensor in (*copies, *outputs, *map(base_of, outputs)):
            tensor.data = tensor.new_zeros(()).expand(tensor.shape)

    def begin(self, arguments: tuple) -> "_Memory | None":
        return _Memory(self) if _are_aligned(map(arguments.__getitem__, self.traits.inputs)) else None


class _Memory:
    def __init__(self, owner: LaunchList) -> None:
        self._list = owner
        self._roots: dict[int, Tensor] = {}

    def forward(self, arguments: tuple) -> list[Any]:
        owner = self._list
        self._roots = {number: arguments[index] for number, index in owner.inputs.items()}
        results = iter(self._run(owner.forward))
        return [next(results) if isinstance(output, Tensor) else output for output in owner.outputs]

    def begin_backward(self, given: dict[int, Tensor]) -> None:
        for index, slot in self._list.grads.items():
            grad, (dtype, shape, strides) = given.pop(index, None), slot.form
            if grad is None or grad.stride() != strides or grad.is_neg() or not _are_aligned([grad]):
                copy = torch.empty_strided(shape, strides, dtype=dtype, device=self._list.traits.device)
                grad = copy.zero_() if grad is None else copy.copy_(grad)
            self._roots[slot.number] = grad

    def backward(self, segment: int) -> list[Tensor]:
        return self._run(self._list.backward[segment])

    def read(self, saved: Any) -> Tensor:
        slot, form, offset = saved.value
        return code.view(self._roots[slot.number] if slot.constant is None else slot.constant, form, offset).detach()

    def release(self) -> None:
        self._roots = {}

    def _run(self, function: code.Function) -> list[Tensor]:
        index = self._list.traits.device.index
        elsewhere = index is not None and index != _current_device()
        device = torch.cuda.device(index) if elsewhere else contextlib.nullcontext()
        with device, below_autograd(), without_autocast(), without_overrides():
            return function(self._roots, 0 if index is None else _current_stream(index))


def _owned(values: list[Value], free: set[Slot], taken: dict[Slot, list[range]]) -> list[Returned]:
    """The caller may overwrite what it gets. So it gets a copy, unless nothing else can reach that memory."""
    returned = []
    for value in values:
        dtype, shape, strides = value.form
        reach = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        span, others = range(value.offset, value.offset + reach * dtype.itemsize), taken.setdefault(value.slot, [])
        overlaps = any(span.start < other.stop and other.start < span.stop for other in others)
        returned.append(Returned(value, overlaps or value.slot not in free))
        others.append(span)
    return returned


def _are_aligned(tensors: Iterable[Tensor]) -> bool:
    return not any(tensor.data_ptr() % _ALIGNMENT for tensor in tensors)


def _copy(tensor: Tensor) -> Tensor:
    """With the same strides, whatever those are."""
    copy = borrow(tensor)
    return copy.set_(copy.untyped_storage().clone(), 0, tensor.shape, tensor.stride())
