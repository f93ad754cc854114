"""Decides which calls of a model's graphs are recorded and replayed, so that the host no longer sets the pace."""

import functools
import sys
import threading
import traceback
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph

from normfuse.graph import effects, replayable
from normfuse.graph.recording import Declined, Recording, is_plain_backward
from normfuse.runtime import backend, cuda_graphs, torch_private
from normfuse.runtime.torch_private import example_value

ORDINARY_CALLS = 2
"""Calls of one kind that run before the next is recorded. Each recording adds one, lest new kinds cost too much."""
MOST_ORDINARY_CALLS = 32
IDLE_CALLS = 32
"""A recording is dropped when the model has been called this often without it."""
MOST_RECORDINGS = 4
"""For one graph. Models that call the same code for many blocks leave the rest to the host."""
_MOST_KINDS = 16

_other_threads = False
"""Whether a fused model has been called outside the main thread."""


def _is_alone() -> bool:
    """Whether no other thread seems to use PyTorch. During a recording it could not synchronise, or draw numbers."""
    for thread, top in sys._current_frames().items():
        for frame, _ in traceback.walk_stack(top) if thread != threading.get_ident() else ():
            if "torch" in frame.f_globals and not frame.f_globals.get("__name__", "").startswith("torch."):
                return False
    return not _other_threads


def why_not_now() -> str | None:
    """What, outside the graph, rules a replay out."""
    if not backend.replays():
        return "NORMFUSE_REPLAY is 0"
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return "in distributed training, gradients should leave one by one"
    if torch_private.has_saved_tensor_hooks() or torch.is_anomaly_enabled():
        return "saved-tensor hooks or anomaly detection must see each operator"
    return None


class Replays:
    """One model's recordings. Dynamo's caches outlive the model, so they get only weak references."""

    def __init__(self) -> None:
        self._replayers: list[_Replayer] = []
        self._calls = [0]

    def replayer(self, graph: Graph) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
        """A decorator for the function that runs `graph`. It reads the graph now, before a compiler changes it."""
        if replayable.obstacle(graph):
            return lambda run: run
        roles = [replayable.role(node) for node in graph.nodes if node.op == "placeholder"]
        size = sum(map(effects.is_call, graph.nodes))
        recorder = cuda_graphs.recorder(example_value(graph.output_node().all_input_nodes[0]).device)

        def decorate(run: Callable[..., Any]) -> Callable[..., Any]:
            if recorder is None:
                return run
            self._replayers.append(_Replayer(run, roles, size, recorder, self._calls))
            reference = weakref.ref(self._replayers[-1])

            def call(*arguments: Any) -> Any:
                replayer = reference()
                return run(*arguments) if replayer is None else replayer(arguments)

            return call

        return decorate

    def count_call(self) -> None:
        self._calls[0] += 1
        if self._calls[0] % 8 == 0:
            for replayer in self._replayers:
                replayer.drop_idle()

    def clear(self) -> None:
        self._replayers.clear()

    def outcomes(self) -> list[Recording | str]:
        """Each live recording, and the reason for each that was declined."""
        return [outcome for replayer in self._replayers for outcome, _ in replayer.outcomes.values()]


class _Replayer:
    def __init__(
        self, run: Callable[..., Any], roles: list[str], size: int, recorder: cuda_graphs.Recorder, calls: list[int]
    ) -> None:
        self.outcomes: dict[tuple, tuple[Recording | str, int]] = {}
        """For each kind of call: its recording or the reason for none, and when it was last made."""
        self._run, self._roles, self._size, self._recorder, self._calls = run, roles, size, recorder, calls
        self._numbers, self._inputs, self._state = (
            [index for index, role in enumerate(roles) if role in kinds]
            for kinds in (["number"], ["input"], ["parameter", "buffer"])
        )
        self._seen: dict[tuple, int] = {}
        self._patience = self._watching = ORDINARY_CALLS
        self._retired = False

    def drop_idle(self) -> None:
        for kind, (_, last) in list(self.outcomes.items()):
            if self._calls[0] - last > IDLE_CALLS:
                self.outcomes.pop(kind, None)

    def __call__(self, arguments: tuple) -> Any:
        if outputs := self._replay(arguments):
            return outputs
        # A recording cannot use autocast's cache, which changes how a shared weight's gradients are added up.
        caches = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)
        try:
            outputs = self._run(*arguments)
        finally:
            torch.set_autocast_cache_enabled(caches)
        if self._watching and torch.is_grad_enabled():
            self._watching -= 1
            for output in filter(lambda output: output.requires_grad, outputs):
                output.register_hook(functools.partial(_watch, weakref.ref(self), torch_private.library_settings()))
        return outputs

    def retire(self) -> None:
        self._retired = True
        self.outcomes.clear()

    def _replay(self, arguments: tuple) -> tuple[torch.Tensor, ...] | None:
        global _other_threads
        if threading.current_thread() is not threading.main_thread():
            _other_threads = True
            return None
        if self._retired or not self._recorder.is_current() or why_not_now() or torch_private.in_backward():
            return None
        kind = self._kind(arguments)
        outcome = self.outcomes[kind][0] if kind in self.outcomes else self._record(kind, arguments)
        if outcome is None:
            return None
        self.outcomes[kind] = outcome, self._calls[0]
        if isinstance(outcome, str):
            return None
        if outcome.retired:
            self.retire()
            return None
        return outcome(arguments)

    def _kind(self, arguments: tuple) -> tuple:
        """All that a recording depends on, beyond what Dynamo has checked to choose this graph."""
        kind = self._recorder.device.type
        return (
            tuple([arguments[index].data_ptr() for index in self._state]),
            *[arguments[index] for index in self._numbers],
            *[(arguments[index].shape, arguments[index].stride()) for index in self._inputs],
            torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind), backend.settings(),
            torch_private.library_settings(),
        )  # fmt: skip

    def _record(self, kind: tuple, arguments: tuple) -> Recording | str | None:
        count = self._seen[kind] = self._seen.pop(kind, 0) + 1
        if len(self._seen) > _MOST_KINDS:
            del self._seen[next(iter(self._seen))]
        if count <= self._patience or len(self.outcomes) >= MOST_RECORDINGS or not _is_alone():
            return None
        del self._seen[kind]
        self._patience = min(self._patience + 1, MOST_ORDINARY_CALLS)
        if self._state:  # When the model is deleted, or moved off the device.
            weakref.finalize(arguments[self._state[0]].untyped_storage(), _forget, weakref.ref(self), kind)
        try:
            return Recording(self._run, self._roles, self._size, arguments, self._recorder)
        except (Declined, torch.OutOfMemoryError) as declined:
            return str(declined)
        except RuntimeError as error:
            self._retired, reason = True, str(error).strip().partition("\n")[0]
            warnings.warn(f"normfuse: a graph could not be recorded and is not replayed: {reason}", RuntimeWarning, 2)
            return reason


def _forget(reference: "weakref.ref[_Replayer]", kind: tuple) -> None:
    if replayer := reference():
        replayer.outcomes.pop(kind, None)


def _watch(reference: "weakref.ref[_Replayer]", settings: tuple[Any, ...], grad: torch.Tensor) -> None:
    """A script whose first backward passes need more than a replay is never recorded."""
    if not is_plain_backward(grad, settings) and (replayer := reference()):
        replayer.retire()
