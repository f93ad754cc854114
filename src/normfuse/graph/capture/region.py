"""A region is a module whose call is captured. This decides, call by call, whether it runs fused or in eager."""

import itertools
import operator
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from normfuse.graph.capture.trial import Trial
from normfuse.graph.options import Options
from normfuse.runtime import backend
from normfuse.runtime.compat import names
from normfuse.runtime.compat.autograd import has_saved_tensor_hooks, in_backward
from normfuse.runtime.compat.modes import is_traced, observed
from normfuse.runtime.compat.modules import call_unfused, has_global_hooks, has_hooks
from normfuse.runtime.profiles import Unsupported

_WATCHED = "a dispatch mode watches its operators"


class _Thread(threading.local):
    is_eager = False
    """Whether a region further out runs in eager, and so all that it holds."""


_thread = _Thread()


def is_inside_eager() -> bool:
    """A checkpoint recomputes a part on its own, and must then find it taking the same way. So its parts decide."""
    return _thread.is_eager and not has_saved_tensor_hooks()


class Region:
    """It holds no reference to its module, so replicas share it."""

    def __init__(self, options: Options, compiler: Callable[..., Any] | None = None) -> None:
        """A `compiler` gets the graphs in the place of `fuse`'s own, on any device."""
        self.calls = 0
        self.latest = ""
        """What the latest call did."""
        self.runner: Any = None
        self.options = options
        self._compiler = compiler
        self._trials: dict[tuple[bool, bool], Trial] = {}
        self._reason_under_checkpoint: str | None = None
        self._unsupported: str | None = None

    def new_like(self) -> "Region":
        return Region(self.options, self._compiler)

    def call(self, module: nn.Module, args: tuple, kwargs: dict[str, Any], refresh: Callable[..., None]) -> Any:
        """`module(*args, **kwargs)`. `refresh(module, self)` precedes each trace."""
        if is_traced():
            return call_unfused(module, args, kwargs)
        self.calls += 1
        trial, checkpointed = None, has_saved_tensor_hooks()
        if not checkpointed and threading.current_thread() is threading.main_thread():
            mode = module.training, torch.is_grad_enabled()
            trial = self._trials.get(mode) or self._trials.setdefault(mode, Trial())
        reason = (trial and trial.begin_call()) or self._why_eager(module, args, kwargs)
        if checkpointed and not in_backward():
            self._reason_under_checkpoint = reason
        elif checkpointed and reason not in (_WATCHED, self._unsupported or _WATCHED):
            reason = self._reason_under_checkpoint
        if reason is not None:
            self.latest = f"eager: {reason}"
            return _call_eagerly(module, args, kwargs)
        result = self._call_captured(module, args, kwargs, refresh)
        self.latest = self.runner.describe()
        if trial is not None:
            trial.end_call(self.runner.unreplayed_on())
        return result

    def _why_eager(self, module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> str | None:
        if observed():
            return _WATCHED
        if names.missing:  # The checks below may need one.
            return self._why_unsupported()
        if has_global_hooks():  # Dynamo does not notice when they change.
            return "a global module hook must see every module's call"
        if self.calls == 1 and any(map(nn.parameter.is_lazy, (*module.parameters(), *module.buffers()))):
            return "its lazy modules are being initialized"  # A trace would take back the numbers that they draw.
        return (None if self._compiler else self._why_no_kernels(module, args, kwargs)) or self._why_unsupported()

    def _why_unsupported(self) -> str | None:
        if self.runner is None and self._unsupported is None:
            self._unsupported = names.why_unsupported()
        return self._unsupported

    def _why_no_kernels(self, module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> str | None:
        reason = None
        state = itertools.islice(itertools.chain(module.parameters(), module.buffers()), 1)
        for value in itertools.chain(args, kwargs.values(), state):
            if isinstance(value, torch.Tensor):
                reason = backend.why_not(value.device, wait=self.runner is not None)
                if reason is None:
                    break
        if reason is not None and backend.backend() == "triton":
            raise Unsupported(f"NORMFUSE_BACKEND is triton, but {reason}")
        return reason

    def _call_captured(self, module: nn.Module, args: tuple, kwargs: dict[str, Any], refresh: Any) -> Any:
        if self.runner is None:
            from normfuse.graph.capture.runner import Runner

            self.runner = Runner(self.options, self._compiler)

        def forward(*args: Any, **kwargs: Any) -> Any:
            return self.runner.run(module, args, kwargs, lambda: refresh(module, self))

        if not has_hooks(module):
            return forward(*args, **kwargs)
        # The module's own hooks stay outside Dynamo. Their machinery looks `forward` up first of all.
        replacement = _ReplacedForward(module, forward)
        try:
            return call_unfused(module, args, kwargs)
        finally:
            replacement.restore()


def _call_eagerly(module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> Any:
    before, _thread.is_eager = _thread.is_eager, True
    try:
        return call_unfused(module, args, kwargs)
    finally:
        _thread.is_eager = before


class _ReplacedForward:
    """Takes the place of `module.forward` until it is called."""

    def __init__(self, module: nn.Module, forward: Callable[..., Any]) -> None:
        self._module, self._attributes, self._forward = module, vars(module), forward
        own = self._attributes.get("forward")
        self.own: Any = own.own if isinstance(own, _ReplacedForward) else own  # Another thread's.
        self._attributes["forward"] = self

    def restore(self) -> None:
        if isinstance(self._attributes.get("forward"), _ReplacedForward):
            if self.own is None:
                self._attributes.pop("forward", None)
            else:
                self._attributes["forward"] = self.own

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.restore()
        return self._forward(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy that a hook makes meanwhile gets its own `forward`."""
        return (getattr, (self._module, "forward")) if self.own is None else (operator.getitem, ([self.own], 0))
