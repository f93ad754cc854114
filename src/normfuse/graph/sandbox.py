"""Lets a model run, and leaves it as it was: its tensors, gradients and attributes, and all random generators."""

import contextlib
import copy
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn

from normfuse.graph.capture import install
from normfuse.graph.holdings import GENERATORS, Holdings, attributes, reachable
from normfuse.ops.shared.memory import is_dense


def module_of(target: Any) -> nn.Module:
    """For a model, or a method of one."""
    model = target if isinstance(target, nn.Module) else getattr(target, "__self__", None)
    if not isinstance(model, nn.Module):
        raise TypeError(f"model has type {type(target).__name__}, but must be a torch.nn.Module or a method of one")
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
    old = dict(value) if is_mapping else attributes(value)
    new = {key: inner(item, f"[{key!r}]" if is_mapping else f".{key}") for key, item in old.items()}
    if type(value) is not dict and all(new[key] is old[key] for key in old):
        return value
    result = copy.copy(value)
    for key, item in new.items():
        result.__setitem__(key, item) if is_mapping else object.__setattr__(result, key, item)
    return result


def roots(model: nn.Module, arguments: Any) -> list[Any]:
    """The model, and what has state among a call's arguments. The call gets copies of their other parts."""
    return [model, *(one for one in reachable(arguments) if isinstance(one, (nn.Module, *GENERATORS)))]


@contextlib.contextmanager
def sandbox(
    model: nn.Module, arguments: Any, dtype: torch.dtype | None = None
) -> Iterator[list[tuple[Tensor, Tensor]]]:
    """Inside, the model has copies of its tensors, the floating ones at least as wide as `dtype`.

    Yields each copy with its original's values. The copies have no hooks, so DDP runs its module alone.
    """
    holdings, copies = Holdings(*roots(model, arguments)), dict[int, tuple[Tensor, Tensor]]()

    def copied(tensor: Tensor) -> Tensor:
        copies[id(tensor)] = copies.get(id(tensor)) or (copy_of(tensor, dtype), tensor)
        return copies[id(tensor)][0]

    try:
        with _protected([*model.parameters(), *model.buffers()]) as backups:
            holdings.replace_tensors(copied)
            for module in model.modules():
                if isinstance(module, nn.parallel.DistributedDataParallel):
                    vars(module)["forward"] = module.module.__call__
            yield [(copy, backups.get(key, original)) for key, (copy, original) in copies.items()]
    finally:
        holdings.restore()
        torch.clear_autocast_cache()


@contextlib.contextmanager
def _protected(tensors: list[Tensor]) -> Iterator[dict[int, Tensor]]:
    """A global or a closure, such as an optimizer, may still reach the originals."""
    backups = {id(tensor): copy_of(tensor).detach() for tensor in tensors}
    try:
        with without_gradients(tensors):
            yield backups
    finally:
        for tensor in filter(_is_plain, tensors):
            if not (tensor.is_meta or tensor.is_inference()) and is_dense(tensor):
                tensor.data.copy_(backups[id(tensor)])


@contextlib.contextmanager
def without_gradients(tensors: list[Tensor]) -> Iterator[None]:
    """Afterwards they have the gradients that they had before."""
    grads = [(tensor, tensor.grad) for tensor in tensors if tensor.is_leaf]
    try:
        for tensor, _ in grads:
            tensor.grad = None
        yield
    finally:
        for tensor, grad in grads:
            tensor.grad = grad


def _is_plain(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested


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
    if not _is_plain(tensor) or 0 in tensor.stride():  # Nothing can write to an expanded one.
        return tensor
    with torch.no_grad():
        like = tensor.clone() if is_dense(tensor) else tensor.new_empty_strided(tensor.shape, tensor.stride())
        like.copy_(tensor).requires_grad_(tensor.requires_grad)
    return like if tensor.is_leaf else like.clone()
