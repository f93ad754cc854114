"""`fuse` and `unfuse`: the entries that they put on a model's modules, and how those follow its copies."""

import collections
import functools
import sys
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import nn

from normfuse.graph.capture import skips
from normfuse.graph.capture.idle import USE_BACKEND, IdleWarning
from normfuse.graph.capture.norms import equal_blocks, has_forward, holders
from normfuse.graph.capture.region import Region
from normfuse.graph.options import Options
from normfuse.runtime.compat.modules import (
    CALL_OVERRIDE,
    CAN_INTERCEPT,
    REPLICATE,
    call_unfused,
    is_between_hooks,
    is_compiled,
    is_initialized,
)
from normfuse.runtime.compat.names import why_unsupported
from normfuse.runtime.switches import APART, is_inside_eager, is_skipped

M = TypeVar("M", bound=nn.Module)

_ENTRY = "_fused_call"
"""Copies and pickles leave `CALL_OVERRIDE` out, so the entry is kept under this name too."""
_NOT_SCRIPTED = "__jit_ignored_attributes__"
_entries: "weakref.WeakSet[_Entry]" = weakref.WeakSet()


def fuse(
    model: M,
    *,
    inductor: bool | None = None,
    replay: bool | None = None,
    layout: bool | None = None,
    skip: skips.Skip | Iterable[skips.Skip] = (),
) -> M:
    """Makes `model` and its parts use the fused operators. Works in place, and returns `model`.

    The model keeps its class, parameters, buffers and hooks. Each `forward` is captured on its first call. An option
    that is None leaves the choice to normfuse. Fusing a model again replaces all its options.

    Args:
        inductor: whether Inductor compiles the operators between the norms and the products.
        replay: whether steps are recorded and replayed as CUDA graphs.
        layout: whether activations become channels-last inside the model.
        skip: the parts that stay in eager: modules, module classes, and names or patterns of `named_modules()`.
    """
    check_model(model)
    options = Options(inductor, replay, layout)
    for name, value in options.choices.items():
        if not isinstance(value, bool):
            raise TypeError(f"{name} is {value!r}, but must be True, False or None")
    if not CAN_INTERCEPT and why_unsupported():
        return model
    if not is_initialized(model):  # A copy is fused while it is still empty. Its parts then fuse themselves.
        _Entry(model, Region(options))
        return model
    skips.mark(model, skipped := skips.resolve(model, skip))
    is_apart = any(entry.region.options != options for entry in _entries_around(model))
    skips.mark(model, {model} if is_apart else set(), APART)
    for module in skipped:
        _remove_entry(module)
    if not (is_fused(model) or is_skipped(model)):
        _Entry(model, Region(options)).warning = IdleWarning(model, regions)
    _cover(model, functools.partial(Region, options))
    for entry in (vars(module)[CALL_OVERRIDE] for module in model.modules() if is_fused(module)):
        if entry.region.options != options:
            entry.region = Region(options)
    return model


def unfuse(model: M) -> M:
    """Undoes `fuse`, in place, and returns `model`. A part of a fused model then stays in eager, as with `skip`."""
    _check_type(model)
    for module in (parts := set(model.modules())):
        _remove_entry(module)
    skips.mark(model, set(), APART)
    skips.mark(model, parts if _entries_around(model) else set())
    return model


def _entries_around(part: nn.Module) -> list["_Entry"]:
    """Of fused modules that hold it: at least one, if any does."""
    around, seen = [], set[nn.Module]()
    for module in [entry.module() for entry in list(_entries)]:
        if module is not None and module is not part and is_initialized(module) and is_fused(module):
            seen.discard(part)
            collections.deque(module.named_modules(seen), 0)
            around += [vars(module)[CALL_OVERRIDE]] * (part in seen)
    return around


def _remove_entry(module: nn.Module) -> None:
    entry = vars(module).pop(_ENTRY, None)
    if entry is not None and entry.warning is not None and entry.module() is module:
        entry.warning.remove()
    if is_fused(module):
        del vars(module)[CALL_OVERRIDE]
    ignored = set(vars(module).pop(_NOT_SCRIPTED, ())) - {CALL_OVERRIDE, _ENTRY}
    if ignored - set(getattr(module, _NOT_SCRIPTED, ())):
        vars(module)[_NOT_SCRIPTED] = sorted(ignored)


# Pickles name the function by this.
fuse.__module__ = "normfuse"


def is_fused(model: nn.Module) -> bool:
    return isinstance(vars(model).get(CALL_OVERRIDE), _Entry)


def regions(model: nn.Module) -> dict[str, Region]:
    """The regions of a model and its parts, by their modules' names."""
    _check_type(model)
    return {name: vars(module)[CALL_OVERRIDE].region for name, module in model.named_modules() if is_fused(module)}


def check_model(model: Any) -> None:
    _check_type(model)
    if is_compiled(model):
        raise ValueError(f"model is already compiled or scripted, but must be a plain torch.nn.Module; {USE_BACKEND}")


def _check_type(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model has type {type(model).__name__}, but must be a torch.nn.Module")


def cover_anew(model: nn.Module, new_region: Callable[[Options], Region], only: nn.Module | None = None) -> None:
    """Gives the model, or `only` that part, new regions with the options that it has. For use in a sandbox."""
    options = {module: vars(module)[CALL_OVERRIDE].region.options for module in model.modules() if is_fused(module)}
    # Where only some parts are fused, the others stay as they are.
    inside = set((model if only is None else only).modules())
    roots = [module for module in options if module in inside]
    default = next(iter(options.values()), Options(None))
    uncover(model)
    for root in reversed(roots or [model if only is None else only]):
        own = options.get(root, default)
        if has_forward(root) and not (is_fused(root) or is_skipped(root)):
            _Entry(root, new_region(own))
        _cover(root, functools.partial(new_region, own))


def uncover(model: nn.Module) -> None:
    """Takes the entries off, and leaves them intact."""
    for module in filter(is_fused, list(model.modules())):
        for name in (CALL_OVERRIDE, _ENTRY):
            vars(module).pop(name, None)


def _cover(model: nn.Module, new_region: Callable[[], Region]) -> None:
    """Gives an entry to each part that holds a norm, three convolutions or a repeated block, and that can be called."""
    for module in holders(model):
        if has_forward(module) and not is_fused(module):
            _Entry(module, new_region())


class _Entry:
    """What a call of a fused module runs."""

    is_entry = True

    def __init__(self, module: nn.Module, region: Region) -> None:
        self.module, self.region = weakref.ref(module), region  # So that `del model` frees it at once.
        self.warning: IdleWarning | None = None
        _entries.add(self)
        vars(module)[CALL_OVERRIDE] = vars(module)[_ENTRY] = self
        ignored = vars(module).get(_NOT_SCRIPTED, getattr(type(module), _NOT_SCRIPTED, ()))
        vars(module)[_NOT_SCRIPTED] = sorted({*ignored, CALL_OVERRIDE, _ENTRY})

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module: Any = self.module()
        if torch.compiler.is_dynamo_compiling():
            return call_unfused(module, args, kwargs)
        if is_between_hooks(sys._getframe(1)):
            return self.region.forward(module, args, kwargs, _refresh)
        # DataParallel and meta-learning libraries clone a module by copying its attributes, this entry among them.
        caller = sys._getframe(1).f_locals.get("self")
        if caller is not module and isinstance(caller, nn.Module) and vars(caller).get(CALL_OVERRIDE) is self:
            if is_compiled(caller):  # TorchScript copies the attributes that it ignores.
                return call_unfused(caller, args, kwargs)
            module = caller
            for part in filter(is_fused, caller.modules()):
                if vars(part)[CALL_OVERRIDE].module() is not part:
                    _Entry(part, vars(part)[CALL_OVERRIDE].region)
        if is_inside_eager():
            return call_unfused(module, args, kwargs)
        return self.region.call(module, args, kwargs, _refresh)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle of an entry is "that attribute of `fuse(the module's copy)`"."""
        module = self.module()
        if module is None:
            return type(None), ()
        return getattr, (_FusedAgain(module, self.region.options.choices), CALL_OVERRIDE)


def _refresh(module: nn.Module, region: Region) -> None:
    """Before a region is traced: parts may have been replaced since `fuse`."""
    _cover(module, region.new_like)
    for blocks in equal_blocks(module):
        found = [vars(block)[CALL_OVERRIDE].region for block in blocks if is_fused(block)]
        for other in found[1:]:
            other.share_traces(found[0])
    # Earlier releases' pickles put this method among the attributes, where a shallow copy would keep it bound.
    if isinstance(vars(module).get(REPLICATE), types.MethodType):
        del vars(module)[REPLICATE]


class _FusedAgain:
    """Becomes `fuse(module)` when copied or unpickled. The module's copy exists by then, though it is still empty."""

    def __init__(self, module: nn.Module, choices: dict[str, Any]) -> None:
        self.module, self.choices = module, choices

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(fuse, **self.choices) if self.choices else fuse, (self.module,)
