"""A region is a module whose call is captured. This decides, call by call, whether it runs fused or in eager."""

import itertools
import operator
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from normfuse.graph.capture.trial import Trial, stepped_aside
from normfuse.graph.options import Options
from normfuse.runtime import backend
from normfuse.runtime.compat import names
from normfuse.runtime.compat.autograd import current_checkpoint, has_saved_tensor_hooks, in_backward
from normfuse.runtime.compat.modes import is_traced, observed
from normfuse.runtime.compat.modules import call_between_hooks, call_unfused, has_global_hooks, has_hooks
from normfuse.runtime.profiles import Unsupported
from normfuse.runtime.progress import clock, log
from normfuse.runtime.switches import is_apart, is_disabled, is_skipped, skip_changes, whole_in_eager

_WATCHED = "a dispatch mode watches its operators"
_serial_numbers = itertools.count(1)


class Record:
    """A region's calls in training mode, or in evaluation mode."""

    def __init__(self) -> None:
        self.calls, self.traces, self.compile_seconds = 0, 0, 0.0
        self.began = 0
        """The latest call's place among those of all regions."""
        self.latest: Any = None
        """Why that ran in eager, or else its `Ran`."""

    def __str__(self) -> str:
        return f"eager: {self.latest}" if isinstance(self.latest, str) else str(self.latest)


class Region:
    """It holds no reference to its module, so replicas share it."""

    def __init__(self, options: Options, compiler: Callable[..., Any] | None = None) -> None:
        """A `compiler` gets the graphs in the place of `fuse`'s own, on any device."""
        self.records = {True: Record(), False: Record()}
        self.runner: Any = None
        self.options = options
        self.tracers: dict[Any, Any] = {}
        """Equal blocks share them."""
        self._compiler = compiler
        self._trials: dict[tuple[bool, bool], Trial] = {}
        self._reasons: weakref.WeakKeyDictionary[Any, str | None] = weakref.WeakKeyDictionary()
        """For each checkpoint around it, which must recompute in the way that it computed."""
        self._unsupported: str | None = None
        self._device: torch.device | None = None
        """On which the kernels were last found to run, under the default settings."""
        self._skip_changes, self._skipped = -1, set[tuple[int, bool]]()

    @property
    def calls(self) -> int:
        return sum(record.calls for record in self.records.values())

    @property
    def latest(self) -> str:
        return str(max(self.records.values(), key=operator.attrgetter("began")))

    def share_traces(self, other: "Region") -> None:
        if self.runner is None and self.options == other.options and not self._compiler:
            self.tracers = other.tracers

    def new_like(self) -> "Region":
        return Region(self.options, self._compiler)

    def call(self, module: nn.Module, args: tuple, kwargs: dict[str, Any], refresh: Callable[..., None]) -> Any:
        """`module(*args, **kwargs)`. `refresh(module, self)` precedes each trace."""
        if is_traced():
            return call_unfused(module, args, kwargs)
        if self._skip_changes != skip_changes[0]:
            self._follow_skips(module)
        record, trial, reason = self.records[bool(module.training)], None, self._why_eager(module, args, kwargs)
        record.calls, record.began = record.calls + 1, next(_serial_numbers)
        if has_saved_tensor_hooks():
            reason = self._as_in_forward(reason or _why_not_these(args, kwargs))
        elif not reason and self.options.steps_aside and threading.get_ident() == threading.main_thread().ident:
            mode = module.training, torch.is_grad_enabled()
            trial = self._trials.get(mode) or self._trials.setdefault(mode, Trial(type(module).__name__))
            reason = trial.begin_call(args, kwargs)
        if reason is not None:
            if reason != record.latest:
                log.info("%s: runs in eager: %s", type(module).__name__, reason)
            record.latest = reason
            with whole_in_eager():
                return call_unfused(module, args, kwargs)
        others, clock.seconds, before = clock.seconds, 0.0, stepped_aside[0]
        try:
            runner = self.runner or self._make_runner(module)
            if has_hooks(module):  # Its own stay outside Dynamo.
                result = call_between_hooks(module, args, kwargs)
            else:
                result = self.forward(module, args, kwargs, refresh)
        finally:
            record.compile_seconds, clock.seconds = record.compile_seconds + clock.seconds, others
        ran = record.latest = runner.ran
        record.traces += ran.traces
        if trial is not None:
            trial.end_call(runner.unreplayed_on(), *runner.prospects())
            aside = stepped_aside[0] - before
            if aside and not ran.graphs and aside == next(_serial_numbers) - record.began - 1:
                trial.rest()
        return result

    def forward(self, module: nn.Module, args: tuple, kwargs: dict[str, Any], refresh: Callable[..., None]) -> Any:
        """The part of `call` that is captured."""
        return (self.runner or self._make_runner(module)).run(module, args, kwargs, lambda: refresh(module, self))

    def _follow_skips(self, module: nn.Module) -> None:
        self._skip_changes, skipped = (
            skip_changes[0],
            {(id(part), is_skipped(part)) for part in module.modules() if is_apart(part)},
        )
        if skipped != self._skipped:
            self._skipped, self.runner, self._trials, self.tracers = skipped, None, {}, {}

    def _as_in_forward(self, reason: str | None) -> str | None:
        checkpoint = current_checkpoint() or self
        if not in_backward():
            self._reasons[checkpoint] = reason
        return reason if reason in (_WATCHED, self._unsupported or _WATCHED) else self._reasons.get(checkpoint, reason)

    def _why_eager(self, module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> str | None:
        if is_disabled():
            return backend.DISABLED
        if observed():
            return _WATCHED
        if torch.is_inference_mode_enabled() and torch.is_grad_enabled():
            return "gradients are switched on under inference_mode"
        if names.missing:  # The checks below may need one.
            return self._why_unsupported()
        if has_global_hooks():  # Dynamo does not notice when they change.
            return "a global module hook must see every module's call"
        is_first = self.runner is None and not self.calls
        if is_first and any(map(nn.parameter.is_lazy, (*module.parameters(), *module.buffers()))):
            return "its lazy modules are being initialized"  # A trace would end at the first.
        return (None if self._compiler else self._why_no_kernels(module, args, kwargs)) or self._why_unsupported()

    def _why_unsupported(self) -> str | None:
        if self.runner is None and self._unsupported is None:
            self._unsupported = names.why_unsupported()
        return self._unsupported

    def _why_no_kernels(self, module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> str | None:
        is_default = backend.is_default()
        if is_default and args and type(args[0]) is torch.Tensor and args[0].device == self._device:
            return None
        reason = None
        state = itertools.islice(itertools.chain(module.parameters(), module.buffers()), 1)
        for value in itertools.chain(args, kwargs.values(), state):
            if isinstance(value, torch.Tensor):
                reason = backend.why_not(value.device, wait=self.runner is not None)
                if reason is None:
                    self._device = value.device if is_default and self.runner is not None else None
                    break
        if reason is not None and backend.backend() == "triton":
            raise Unsupported(f"NORMFUSE_BACKEND is triton, but {reason}")
        return reason

    def _make_runner(self, module: nn.Module) -> Any:
        from normfuse.graph.capture.runner import Runner

        runner = Runner(type(module).__name__, self.options, self._compiler, self.tracers)
        self.runner = self.runner or runner  # Another thread may have been faster.
        return self.runner


def _why_not_these(args: tuple, kwargs: dict[str, Any]) -> str | None:
    """A checkpoint recomputes with subclasses switched off, and must still take the same way."""
    plain = all(type(v) in backend.PLAIN_TENSORS for v in (*args, *kwargs.values()) if isinstance(v, torch.Tensor))
    return None if plain else "a tensor of a subclass meets a checkpoint"
