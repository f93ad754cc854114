"""Lets a model run, and leaves it as it was: its tensors, gradients and attributes, and all random generators."""

import collections
import contextlib
import copy
import random
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from normfuse.graph.capture import install
from normfuse.ops.shared.memory import is_dense
from normfuse.runtime.compat.modules import buffer_slots, parameter_slots

_CONTAINERS = (dict, collections.OrderedDict, collections.defaultdict, list, set, collections.deque)


def module_of(target: Any) -> nn.Module:
    """For a model, or a method of one."""
    model = target if isinstance(target, nn.Module) else getattr(target, "__self__", None)
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(target).__name__}, but must be a torch.nn.Module or a method of one")
    install.check_model(model)
    if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
        raise ValueError("model has lazy modules that have not run yet, but must be initialized: call it once first")
    return model


def map_tensors(value: Any, change: Callable[[Tensor, str], Any], path: str = "", above: tuple[int, ...] = ()) -> Any:
    """`value` with each tensor changed, inside containers and plain objects too. `change` also gets its path."""
    if isinstance(value, Tensor):
        return change(value, path)
    if id(value) in above or callable(value) or isinstance(value, type(torch)):
        return value

    def inner(item: Any, step: str) -> Any:
        return map_tensors(item, change, path + step, (*above, id(value)))

    if isinstance(value, tuple | list):
        items = [inner(item, f"[{index}]") for index, item in enumerate(value)]
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    is_mapping = isinstance(value, MutableMapping)
    old = dict(value) if is_mapping else getattr(value, "__dict__", {})
    new = {key: inner(item, f"[{key!r}]" if is_mapping else f".{key}") for key, item in old.items()}
    if type(value) is not dict and all(new[key] is old[key] for key in old):
        return value
    result = copy.copy(value)
    for key, item in new.items():
        (result if is_mapping else vars(result))[key] = item
    return result


class Attributes:
    """A model's attributes as they are now, with the contents of those that are plain containers."""

    def __init__(self, model: nn.Module) -> None:
        spaces = [vars(module) for module in model.modules()]
        held = [value for space in spaces for value in space.values() if type(value) in _CONTAINERS]
        self._contents = [(container, copy.copy(container)) for container in (*spaces, *held)]

    def restore(self) -> None:
        for container, contents in self._contents:
            container.clear()
            container.extend(contents) if hasattr(container, "extend") else container.update(contents)


class Generators:
    """The states of Python's, NumPy's and PyTorch's generators as they are now."""

    def __init__(self) -> None:
        self._python, self._numpy, self._host = random.getstate(), np.random.get_state(), torch.get_rng_state()
        self._accelerator = torch.get_device_module()
        started = torch.accelerator.is_available() and getattr(self._accelerator, "is_initialized", lambda: True)()
        devices = range(torch.accelerator.device_count() if started else 0)
        self._devices = [self._accelerator.get_rng_state(index) for index in devices]

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        torch.set_rng_state(self._host)
        for index, state in enumerate(self._devices):
            self._accelerator.set_rng_state(state, index)

    def have_drawn(self) -> bool:
        """Whether PyTorch's have moved on."""
        now = Generators()
        return not all(map(torch.equal, (self._host, *self._devices), (now._host, *now._devices)))


@contextlib.contextmanager
def sandbox(model: nn.Module, dtype: torch.dtype | None = None) -> Iterator[list[tuple[Tensor, Tensor]]]:
    """Inside, the model has copies of its tensors, the floating ones at least as wide as `dtype`.

    Yields each copy with its original. The copies have no hooks, so DDP runs its module alone.
    """
    attributes, generators, copies = Attributes(model), Generators(), dict[int, tuple[Tensor, Tensor]]()
    try:
        for module in model.modules():
            for slots in (parameter_slots(module), buffer_slots(module), vars(module)):
                for name, value in list(slots.items()):
                    if isinstance(value, Tensor):
                        copies[id(value)] = copies.get(id(value)) or (copy_of(value, dtype), value)
                        slots[name] = copies[id(value)][0]
            if isinstance(module, nn.parallel.DistributedDataParallel):
                vars(module)["forward"] = module.module.__call__
        yield list(copies.values())
    finally:
        attributes.restore()
        generators.restore()
        torch.clear_autocast_cache()


def copy_of(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    wide = torch.promote_types(tensor.dtype, dtype) if dtype and tensor.is_floating_point() else tensor.dtype
    with torch.inference_mode(False), torch.no_grad():
        values = tensor.detach().to(wide, copy=True)
    if isinstance(tensor, nn.Parameter):
        values = nn.Parameter(values, tensor.requires_grad)
        vars(values).update(vars(tensor))
    return values.requires_grad_(tensor.requires_grad)


def like_argument(tensor: Tensor) -> Tensor:
    """A copy of a call's argument, since the model may write to it."""
    is_plain = tensor.layout == torch.strided and not tensor.is_nested and is_dense(tensor)
    return tensor.clone() if is_plain and not (tensor.is_leaf and tensor.requires_grad) else tensor
