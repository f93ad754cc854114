"""`fuse` and `unfuse`: the entries that they put on a model's modules, and how those follow its copies."""

import contextlib
import functools
import sys
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import nn

from normfuse.graph.capture.idle import IdleWarning
from normfuse.graph.capture.norms import has_forward, holders
from normfuse.graph.capture.region import Region, is_inside_eager
from normfuse.graph.options import Options
from normfuse.runtime.compat.modules import (
    CALL_OVERRIDE,
    CAN_INTERCEPT,
    REPLICATE,
    call_unfused,
    is_compiled,
    is_initialized,
)
from normfuse.runtime.compat.names import why_unsupported

M = TypeVar("M", bound=nn.Module)

_ENTRY = "_fused_call"
"""Copies and pickles leave `CALL_OVERRIDE` out, so the entry is kept under this name too."""
_NOT_SCRIPTED = "__jit_ignored_attributes__"


def fuse(model: M, *, inductor: bool | None = None) -> M:
    """Makes `model` and its parts use the fused operators. Works in place, and returns `model`.

    The model keeps its class, parameters, buffers and hooks. Each `forward` is captured on its first call.

    Args:
        inductor: whether Inductor compiles the operators between the norms and the products. With None it gets
            those whose bytes are worth the wait.
    """
    check_model(model)
    if inductor is not None and not isinstance(inductor, bool):
        raise TypeError(f"inductor is {inductor!r}, but must be True, False or None")
    if not CAN_INTERCEPT and why_unsupported():
        return model
    new_region = functools.partial(Region, Options(inductor))
    if not is_fused(model):
        entry = _Entry(model, new_region())
        if is_initialized(model):  # A copy is fused while it is still empty. Its parts then fuse themselves.
            entry.warning = IdleWarning(model, regions)
    if is_initialized(model):
        _cover(model, new_region)
        for entry in (vars(module)[CALL_OVERRIDE] for module in model.modules() if is_fused(module)):
            if entry.region.options.inductor is not inductor:
                entry.region = new_region()
    return model


def unfuse(model: M) -> M:
    """Undoes `fuse`, in place, and returns `model`."""
    _check_type(model)
    for module in model.modules():
        entry = vars(module).pop(_ENTRY, None)
        if entry is not None and entry.warning is not None and entry.module() is module:
            entry.warning.remove()
        if is_fused(module):
            del vars(module)[CALL_OVERRIDE]
        ignored = set(vars(module).pop(_NOT_SCRIPTED, ())) - {CALL_OVERRIDE, _ENTRY}
        if ignored - set(getattr(module, _NOT_SCRIPTED, ())):
            vars(module)[_NOT_SCRIPTED] = sorted(ignored)
    return model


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
        raise ValueError("model is already compiled or scripted, but must be a plain torch.nn.Module")


def _check_type(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, but must be a torch.nn.Module")


@contextlib.contextmanager
def fused_meanwhile(model: nn.Module, new_region: Callable[[], Region]) -> Iterator[None]:
    """Inside, the model has regions of the caller's own, whether or not it is fused."""
    names = (CALL_OVERRIDE, _ENTRY, _NOT_SCRIPTED)
    plain = [module for module in model.modules() if not is_compiled(module)]
    before = [{name: vars(module).pop(name) for name in names if name in vars(module)} for module in plain]
    try:
        _Entry(model, new_region())
        _cover(model, new_region)
        yield
    finally:
        for module, attributes in zip(plain, before, strict=True):
            for name in names:
                vars(module).pop(name, None)
            vars(module).update(attributes)


def _cover(model: nn.Module, new_region: Callable[[], Region]) -> None:
    """Gives an entry to each part that holds a norm or three convolutions, and that can be called."""
    for module in holders(model):
        if has_forward(module) and not is_fused(module):
            _Entry(module, new_region())


class _Entry:
    """What a call of a fused module runs."""

    is_entry = True

    def __init__(self, module: nn.Module, region: Region) -> None:
        self.module, self.region = weakref.ref(module), region  # So that `del model` frees it at once.
        self.warning: IdleWarning | None = None
        vars(module)[CALL_OVERRIDE] = vars(module)[_ENTRY] = self
        ignored = vars(module).get(_NOT_SCRIPTED, getattr(type(module), _NOT_SCRIPTED, ()))
        vars(module)[_NOT_SCRIPTED] = sorted({*ignored, CALL_OVERRIDE, _ENTRY})

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module: Any = self.module()
        if torch.compiler.is_dynamo_compiling():
            return call_unfused(module, args, kwargs)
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
        return getattr, (_FusedAgain(module, self.region.options.inductor), CALL_OVERRIDE)


def _refresh(module: nn.Module, region: Region) -> None:
    """Before a region is traced: parts may have been replaced since `fuse`."""
    _cover(module, region.new_like)
    # Earlier releases' pickles put this method among the attributes, where a shallow copy would keep it bound.
    if isinstance(vars(module).get(REPLICATE), types.MethodType):
        del vars(module)[REPLICATE]


class _FusedAgain:
    """Becomes `fuse(module)` when copied or unpickled. The module's copy exists by then, though it is still empty."""

    def __init__(self, module: nn.Module, inductor: bool | None) -> None:
        self.module, self.inductor = module, inductor

    def __reduce__(self) -> tuple[Any, ...]:
        return fuse if self.inductor is None else functools.partial(fuse, inductor=self.inductor), (self.module,)
