"""Writes a tracer's steps as a Python function, which frees each tensor after its last use."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normfuse.graph.replay.lists.tracer import Form, Slot, Step, Value
from normfuse.runtime.compat import tensors
from normfuse.runtime.compat.modes import unwrapped
from normfuse.runtime.launch import Launch

Function = Callable[[dict[int, Tensor], int], list[Tensor]]
"""Takes the roots that outlive one function, by their slots' numbers, and a CUDA stream."""


class Returned(NamedTuple):
    value: Value
    is_copied: bool


def values_in(given: Any) -> Iterator[Value]:
    if isinstance(given, Value):
        yield given
    elif isinstance(given, list | tuple):
        for item in given:
            yield from values_in(item)


def slots_of(step: Step) -> set[Slot]:
    """Those that it uses or makes, and that are not the same in all calls."""
    given = values_in((step.args, *step.kwargs.values()))
    return {value.slot for value in given if value.slot.constant is None} | {slot for _, slot in step.results}


def view(root: Tensor, form: Form, offset: int) -> Tensor:
    """Autograd does not know that it is one."""
    start = (root.storage_offset() * root.element_size() + offset) // form.dtype.itemsize
    return root.new_empty(0, dtype=form.dtype).set_(root.untyped_storage(), start, form.shape, form.strides)


def write(
    steps: Sequence[Step], returned: Sequence[Returned], kept: Collection[Slot], device: torch.device
) -> Function:
    """The function takes from its dict what it does not make itself, and leaves there only what is `kept`."""
    writer, uses = _Writer(device), list(map(slots_of, steps))
    last = {slot: place for place, slots in enumerate(uses) for slot in slots}
    last |= {one.value.slot: len(steps) for one in returned if one.value.slot.constant is None}
    made = {slot for step in steps for _, slot in step.results}
    writer.lines += [
        f"t{s.number} = kept[{s.number}]" if s in kept else f"t{s.number} = kept.pop({s.number})"
        for s in last
        if s not in made
    ]
    for place, (step, slots) in enumerate(zip(steps, uses, strict=True)):
        writer.step(step)
        writer.lines += [f"kept[{slot.number}] = t{slot.number}" for _, slot in step.results if slot in kept]
        writer.lines += [f"del t{slot.number}" for slot in slots if last[slot] == place]
    results = [writer.tensor(one.value) + ".clone()" * one.is_copied for one in returned]
    source = "\n    ".join(["def run(kept, stream):", *writer.lines, f"return [{', '.join(results)}]"])
    exec(compile(source, "<normfuse launch list>", "exec"), writer.names)
    return writer.names.pop("run")


class _Writer:
    """The source has only numbers and generated names. Any other object gets a name."""

    def __init__(self, device: torch.device) -> None:
        self.lines: list[str] = []
        self.names: dict[str, Any] = {"view": view, "reinterpret": tensors.reinterpret, "check": tensors.assert_strides}
        self.names |= {"empty": torch.empty_strided, "on_cuda": tensors.empty_on_cuda}
        self._device, self._is_cuda, self._addressed = device, device.type == "cuda", set[Slot]()

    def step(self, step: Step) -> None:
        if step.call is None or (isinstance(step.call, Launch) and self._launch_directly(step.call, step.kwargs)):
            return
        if step.call is torch.empty_strided:
            [(_, slot)] = step.results
            form = f"{slot.form.shape}, {slot.form.strides}"
            dtype, device = self._name(slot.form.dtype), self._name(self._device)
            call = f"on_cuda({form}, {dtype})" if self._is_cuda else f"empty({form}, dtype={dtype}, device={device})"
            return self.lines.append(f"t{slot.number} = {call}")
        named = [f"{name}={self._argument(value)}" for name, value in step.kwargs.items()]
        call = f"{self._name(unwrapped(step.call))}({', '.join([*map(self._argument, step.args), *named])})"
        self.lines.append(f"result = {call}" if step.results else call)
        for path, slot in step.results:
            self.lines.append(f"t{slot.number} = result{''.join(f'[{index}]' for index in path)}")
            self.lines.append(f"check(t{slot.number}, {slot.form.shape}, {slot.form.strides})")
        self.lines += ["del result"] * bool(step.results)

    def _launch_directly(self, launch: Launch, named: Mapping[str, Any]) -> bool:
        if (direct := launch.direct()) is None:
            return False
        call, pointers, floats = direct
        values = list(values_in([named[name] for name in pointers]))
        if math.gcd(16, *(value.offset + _known_address(value.slot) for value in values)) != 16:
            return False
        arguments = [*map(self._address, values), *(self._name(named[name]) for name in floats)]
        self.lines.append(f"{self._name(call)}(stream, {', '.join(arguments)})")
        return True

    def _address(self, value: Value) -> str:
        slot = value.slot
        if slot.constant is not None:
            return str(slot.constant.data_ptr() + value.offset)
        if slot not in self._addressed:
            self._addressed.add(slot)
            self.lines.append(f"p{slot.number} = t{slot.number}.data_ptr()")
        return f"p{slot.number} + {value.offset}" if value.offset else f"p{slot.number}"

    def tensor(self, value: Value) -> str:
        slot, form, offset = value
        if slot.constant is not None:
            return self._name(view(slot.constant, form, offset))
        if form == slot.form and not offset:
            return f"t{slot.number}"
        if form.dtype == slot.form.dtype:
            return f"reinterpret(t{slot.number}, {form.shape}, {form.strides}, {offset // form.dtype.itemsize})"
        return f"view(t{slot.number}, {self._name(form)}, {offset})"

    def _argument(self, given: Any) -> str:
        if isinstance(given, Value):
            return self.tensor(given)
        if not any(values_in(given)):
            return self._name(given)
        items = "".join(f"{self._argument(item)}, " for item in given)
        return f"[{items}]" if isinstance(given, list) else f"({items})"

    def _name(self, value: Any) -> str:
        self.names[name := f"c{len(self.names)}"] = value
        return name


def _known_address(slot: Slot) -> int:
    """Up to a multiple of 16. Storages are aligned, and a call checks that its inputs are."""
    return slot.start if slot.constant is None else slot.constant.data_ptr()
