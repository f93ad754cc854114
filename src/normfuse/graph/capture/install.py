"""`fuse` and `unfuse`: what they put on a model, and how that follows its copies."""

import itertools
from typing import Any, TypeVar

import torch
from torch import nn

from normfuse.runtime import backend
from normfuse.runtime.compat.modes import is_traced, observed
from normfuse.runtime.compat.modules import CALL_OVERRIDE, REPLICATE, call_unfused, is_compiled
from normfuse.runtime.profiles import Unsupported

M = TypeVar("M", bound=nn.Module)


def fuse(model: M) -> M:
    """Makes calls of `model` use the fused operators. Works in place, and returns `model`.

    The model keeps its class, parameters, buffers and hooks. Its `forward` is captured on the first call.
    """
    check_model(model)
    if not is_fused(model):
        _install(model, _Entry(model))
    return model


def unfuse(model: M) -> M:
    """Undoes `fuse`, in place, and returns `model`."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, but must be a torch.nn.Module")
    for module in model.modules():
        for name in (CALL_OVERRIDE, REPLICATE):
            if isinstance(vars(module).get(name), _Attached):
                del vars(module)[name]
    return model


# Pickles name the function by this.
fuse.__module__ = "normfuse"


def is_fused(model: nn.Module) -> bool:
    return isinstance(vars(model).get(CALL_OVERRIDE), _Entry)


def check_model(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, but must be a torch.nn.Module")
    if is_compiled(model) or (vars(model).get(CALL_OVERRIDE) and not is_fused(model)):
        raise ValueError("model is already compiled or scripted, but must be a plain torch.nn.Module")


def why_idle(model: nn.Module, args: tuple, kwargs: dict[str, Any], first: bool) -> str | None:
    """Why no kernel would run in this call, judging by the devices of its tensors and of the model's first."""
    reason = None
    state = itertools.islice(itertools.chain(model.parameters(), model.buffers()), 1)
    for value in itertools.chain(args, kwargs.values(), state):
        if isinstance(value, torch.Tensor):
            reason = backend.why_not(value.device, wait=not first)
            if reason is None:
                return None
    return reason


def _install(model: nn.Module, entry: "_Entry") -> None:
    vars(model)[CALL_OVERRIDE] = entry
    vars(model)[REPLICATE] = _Replicator(model)


class _Attached:
    """An attribute of a fused model. A copy or a pickle of it is "that attribute of `fuse(the model's copy)`"."""

    attribute: str

    def __init__(self, model: nn.Module) -> None:
        self.model = model

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (_FusedAgain(self.model), self.attribute)


class _FusedAgain:
    """Becomes `fuse(model)` when copied or unpickled. The model's copy exists by then, though it is still empty."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model

    def __reduce__(self) -> tuple[Any, ...]:
        return fuse, (self.model,)


class _Entry(_Attached):
    """What a call of a fused model runs."""

    attribute = CALL_OVERRIDE

    def __init__(self, model: nn.Module, runner: Any = None) -> None:
        super().__init__(model)
        self._runner = runner

    @property
    def runner(self) -> Any:
        if self._runner is None:
            from normfuse.graph.capture.runner import Runner

            self._runner = Runner()
        return self._runner

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model = self.model
        if not (is_traced() or observed()):
            reason = why_idle(model, args, kwargs, first=self._runner is None)
            if reason is None and not self.runner.gave_up:
                return self.runner.call(model, args, kwargs)
            if reason is not None and backend.backend() == "triton":
                raise Unsupported(f"NORMFUSE_BACKEND is triton, but {reason}")
        return call_unfused(model, args, kwargs)


class _Replicator(_Attached):
    """Binds DataParallel's replicas to themselves. They share the model's attributes, and would run the model."""

    attribute = REPLICATE

    def __call__(self) -> nn.Module:
        replica = getattr(type(self.model), REPLICATE)(self.model)
        if is_fused(self.model):
            _install(replica, _Entry(replica, vars(self.model)[CALL_OVERRIDE].runner))
        return replica
