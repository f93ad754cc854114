"""Decides which of a region's frames Dynamo traces, and when it stops trying."""

import contextlib
import threading
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from normfuse.graph.capture.norms import calls_norms_itself, is_holder
from normfuse.graph.passes.canonical.checkpoints import LeaveAlone
from normfuse.runtime import backend, progress
from normfuse.runtime.compat import dynamo, names
from normfuse.runtime.compat.autograd import has_saved_tensor_hooks
from normfuse.runtime.imitation.rules import is_left_out
from normfuse.runtime.progress import log
from normfuse.runtime.python import without_collections

MOST_TRACES = 10
CALLS_A_TRACE = 256
"""A region is given up once it has been traced on more than `MOST_TRACES` calls, less one for each run of this many."""
MOST_SET_UPS = 3
"""Calls that run in eager because the model sets itself up. A detector's head does that for each size of image."""


class NotWhole(Exception):
    """A call with a carrier cannot be one graph, and plain Python must get the carrier itself. Nothing has run yet."""


class Busy(Exception):
    """The call has no graph, and another thread's trace may be about to make it. Nothing has run yet."""


class SetsUp(Exception):
    """The next call may trace in one piece, so graphs for the model's parts would be wasted. Nothing has run yet."""


class _Call:
    """What one call of a region came across. It refers to the model only while it runs."""

    def __init__(self, model: nn.Module | None = None, refresh: Callable[[], None] | None = None) -> None:
        self.training = model is not None and model.training
        self.model, self.refresh = model, refresh
        self.traces = 0
        self.progress: contextlib.ExitStack | None = None
        self.failure: Exception | None = None
        self.broken: set[dynamo.Place] = set()
        self.operators = 0
        """In the graphs of the frame that is being traced."""

    def end(self) -> Exception | None:
        """Returns the first trace's failure, if any failed."""
        if self.progress is not None:
            self.progress.close()
        failure, self.failure, self.model, self.refresh = self.failure, None, None, None
        return failure


class _Thread(threading.local):
    def __init__(self) -> None:
        self.latest = _Call()


class Policy:
    """Whatever it stops tracing, the region goes on using the graphs that it has."""

    def __init__(self, name: str, carried: frozenset[str] | None = None, is_patient: bool = False) -> None:
        """If it is for calls with a carrier, `carried` has the names of that tensor's own attributes.

        One that `is_patient` leaves a call in which the model sets itself up to eager.
        """
        self._name, self.carried = name, carried
        self._set_ups_left = MOST_SET_UPS * is_patient
        self._has_tried_again = False
        self._tries_again: bool | None = None
        """The mode whose first call did not trace in one piece. That may have been the model's initialization."""
        self.breaks: dict[str, None] = {}
        """Each graph break's cause and place."""
        self.closed: dict[bool, str] = {}
        """In training mode and in eval mode: why `forward` is no longer traced."""
        self._thread, self._tracing = _Thread(), threading.RLock()
        self._shapes: dict[Any, torch.Size] = {}
        self._traces = 0.0
        self._has_graphs = False
        self._broken: set[dynamo.Place] = set()
        """The functions on the way to a graph break. The module's other methods may still trace in one piece."""
        self._useless: set[dynamo.Place] = set()
        self._gave_up = False

    @property
    def latest(self) -> _Call:
        """This thread's."""
        return self._thread.latest

    def begin(self, model: nn.Module, refresh: Callable[[], None]) -> _Call | None:
        """None if the call has no need of Dynamo."""
        if has_saved_tensor_hooks():  # A checkpoint must recompute as it computed, whatever calls come between.
            self._has_tried_again, self._tries_again = True, None
        elif self._tries_again is model.training:
            self._tries_again = None
            if not self._gave_up and self.closed.pop(bool(model.training), ""):
                self._broken = set()
        if model.training in self.closed and (not self._has_graphs or self.carried is not None):
            return None
        call = self._thread.latest = _Call(model, refresh)
        return call

    @property
    def will_try_again(self) -> bool:
        return self._tries_again is not None

    def count_call(self, was_traced: bool) -> None:
        self._traces = self._traces + 1 if was_traced else max(self._traces - 1 / CALLS_A_TRACE, 0)

    def judge(self, model: nn.Module, call: _Call, failure: Exception | None) -> None:
        """After a call that returned. Its input was good, so any failure was the trace's own."""
        self._broken |= call.broken
        self.count_call(bool(call.traces))
        if call.traces and self._traces > MOST_TRACES:
            self._give_up("it keeps being traced anew; TORCH_LOGS=recompiles shows why")
        elif failure is not None and not dynamo.is_graph_break(failure, LeaveAlone):
            self._give_up(f"{dynamo.summary(failure)}; {names.versions()}")
        elif failure is not None:
            if not (self._has_tried_again or self._has_graphs or call.training in self.closed):
                self._has_tried_again, self._tries_again = True, call.training
            self.closed.setdefault(call.training, dynamo.summary(failure))
            self.note_break(dynamo.cause(failure))
        elif call.traces and not (self._has_graphs or is_holder(model) or has_saved_tensor_hooks()):
            # Not under a checkpoint, which must recompute with the same graph.
            self.close(call.training, "it has nothing to fuse")

    def close(self, training: bool, reason: str) -> None:
        self.closed[training] = reason
        log.info("%s: %s", self._name, reason)

    def note_break(self, description: str) -> None:
        if description not in self.breaks:
            self.breaks[description] = None
            log.info("%s: graph break: %s", self._name, description)

    def _give_up(self, reason: str) -> None:
        self._gave_up, self.closed = True, dict.fromkeys((True, False), reason)
        message = f"{self._name} is no longer traced, only its parts are: {reason}"
        log.info("%s", message)
        warnings.warn(f"normfuse: {message}", RuntimeWarning, stacklevel=2)

    def how_to_trace(self, place: dynamo.Place, variables: Mapping[str, Any], is_first: bool) -> Any:
        call, owner = self.latest, variables.get("self")
        model = variables["model"] if is_first else call.model
        is_region = getattr(type(owner), "is_entry", False)  # One inside decides for itself.
        if model is None or is_region or is_left_out(owner, model):
            return dynamo.PLAIN
        by_methods = bool(call.broken) or call.training in self.closed
        is_broken = by_methods and (is_first or place in self._broken or place in call.broken)
        call.operators = 0
        if is_broken:
            return dynamo.PASS
        if self._gave_up or place in self._useless:
            return dynamo.PLAIN
        # Around a norm's own neighbours, pieces keep whole chains. Anywhere else the children are the better regions.
        in_pieces = not by_methods and self.carried is None and calls_norms_itself(model)
        # Losses, matchers and post-processing have no norm in sight, or turn out to have nothing to fuse.
        if not is_first and not (any(map(is_holder, variables.values())) if in_pieces else owner is model):
            return dynamo.PASS if in_pieces else dynamo.PLAIN
        if call.progress is None and call.model is not None and not self._begin_tracing(call):
            if is_first:
                raise Busy
            return dynamo.PLAIN
        if is_first and call.refresh is not None:
            call.refresh()
        log.info("%s: tracing %s", self._name, "forward" if is_first else place[1])
        return dynamo.Trace(model, in_pieces, self._resized(place, variables), self.carried)

    def _begin_tracing(self, call: _Call) -> bool:
        """False if another thread's call traces. Behind Dynamo's lock, each that waited would make the same graph."""
        is_alone = self._tracing.acquire(blocking=False)
        # A checkpoint must recompute as it computed, and repeatable bits cannot depend on the threads' timing.
        if not (is_alone or has_saved_tensor_hooks() or backend.is_deterministic()):
            return False
        call.progress = contextlib.ExitStack()
        if is_alone:
            call.progress.callback(self._tracing.release)
        call.progress.enter_context(progress.compiling())
        # Tracing makes so many objects that the collector would take a sixth of its time.
        call.progress.enter_context(without_collections())
        return True

    def _resized(self, place: dynamo.Place, variables: Mapping[str, Any]) -> tuple[str, ...]:
        """The images whose size has changed. Dynamo would trace again for their height, and again for their width."""
        named: dict[str, Any] = {}
        for name, value in variables.items():
            items = enumerate(value) if type(value) is tuple else value.items() if type(value) is dict else ()
            named |= {f"L[{name!r}]": value} | {f"L[{name!r}][{key!r}]": item for key, item in items}
        sizes = {name: v.shape[2:] for name, v in named.items() if isinstance(v, torch.Tensor) and not v.is_nested}
        return tuple(source for source, size in sizes.items() if self._shapes.setdefault((place, source), size) != size)

    def was_traced(self, place: dynamo.Place, failure: Exception | None, is_first: bool) -> Any:
        """A frame that failed runs as plain Python, so bad input raises what it would have, and nothing runs twice."""
        call = self.latest
        call.traces, call.failure = call.traces + 1, call.failure or failure
        if self.carried is not None and (failure is not None or not call.operators):
            if failure is None:
                self.close(call.training, "it has nothing to fuse")
            raise NotWhole
        # With gradients, eager may need more memory than there is.
        needs_no_graph = is_first and not (torch.is_grad_enabled() or has_saved_tensor_hooks())
        if failure is not None and needs_no_graph and self._set_ups_left > 0 and dynamo.sets_up(failure):
            self._set_ups_left -= 1
            self._has_tried_again |= not self._set_ups_left
            raise SetsUp(dynamo.cause(failure))
        if failure is not None:
            call.broken |= {place} | dynamo.places(failure)
            return dynamo.PASS if dynamo.is_graph_break(failure, LeaveAlone) else dynamo.PLAIN
        if not (is_first or call.operators) and (call.broken or call.training in self.closed):
            self._useless.add(place)
            return dynamo.PLAIN
        self._has_graphs = self._has_graphs or bool(call.operators) or not is_first
        return None
