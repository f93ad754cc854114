"""Decides which calls of a model's graphs are recorded and replayed, so that the host no longer sets the pace."""

import threading
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph

from normfuse.graph import replayable
from normfuse.graph.recording import Declined, Recording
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
        recorder = cuda_graphs.recorder(example_value(graph.output_node().all_input_nodes[0]).device)

        def decorate(run: Callable[..., Any]) -> Callable[..., Any]:
            if recorder is None:
                return run
            self._replayers.append(_Replayer(run, roles, recorder, self._calls))
            reference = weakref.ref(self._replayers[-1])

            def call(*arguments: Any) -> Any:
                replayer = reference()
                return (replayer and replayer(arguments)) or run(*arguments)

            return call

        return decorate

    def count_call(self) -> None:
        self._calls[0] += 1
        if self._calls[0] % 8 == 0:
            for replayer in self._replayers:
                replayer.drop_idle()

    def outcomes(self) -> list[Recording | str]:
        """Each live recording, and the reason for each that was declined."""
        return [outcome for replayer in self._replayers for outcome, _ in replayer.outcomes.values()]


class _Replayer:
    def __init__(
        self, run: Callable[..., Any], roles: list[str], recorder: cuda_graphs.Recorder, calls: list[int]
    ) -> None:
        self.outcomes: dict[tuple, tuple[Recording | str, int]] = {}
        """For each kind of call: its recording or the reason for none, and when it was last made."""
        self._run, self._roles, self._recorder, self._calls = run, roles, recorder, calls
        self._numbers, self._inputs, self._state = (
            [index for index, role in enumerate(roles) if role in kinds]
            for kinds in (["number"], ["input"], ["parameter", "buffer"])
        )
        self._seen: dict[tuple, int] = {}
        self._patience = ORDINARY_CALLS
        self._retired = False

    def drop_idle(self) -> None:
        for kind, (_, last) in list(self.outcomes.items()):
            if self._calls[0] - last > IDLE_CALLS:
                self.outcomes.pop(kind, None)

    def __call__(self, arguments: tuple) -> tuple[torch.Tensor, ...] | None:
        global _other_threads
        if threading.current_thread() is not threading.main_thread():
            _other_threads = True  # While one thread records, others may neither synchronise nor draw random numbers.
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
            self._retired = True
            self.outcomes.clear()
            return None
        return outcome(arguments)

    def _kind(self, arguments: tuple) -> tuple:
        """All that a recording depends on, beyond what Dynamo has checked to choose this graph."""
        cudnn, cuda, kind = torch.backends.cudnn, torch.backends.cuda, self._recorder.device.type
        return (
            tuple([arguments[index].data_ptr() for index in self._state]),
            *[arguments[index] for index in self._numbers],
            *[(arguments[index].shape, arguments[index].stride()) for index in self._inputs],
            torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind), backend.settings(),
            cudnn.enabled, cudnn.benchmark, cudnn.deterministic, torch_private.float32_precisions(),
            cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled(),
        )  # fmt: skip

    def _record(self, kind: tuple, arguments: tuple) -> Recording | str | None:
        count = self._seen[kind] = self._seen.pop(kind, 0) + 1
        if len(self._seen) > _MOST_KINDS:
            del self._seen[next(iter(self._seen))]
        if count <= self._patience or len(self.outcomes) >= MOST_RECORDINGS or _other_threads:
            return None
        del self._seen[kind]
        self._patience = min(self._patience + 1, MOST_ORDINARY_CALLS)
        if self._state:  # A compiled graph outlives its model, but need not hold memory for it.
            weakref.finalize(arguments[self._state[0]], _forget, weakref.ref(self), kind)
        try:
            return Recording(self._run, self._roles, arguments, self._recorder)
        except (Declined, torch.OutOfMemoryError) as declined:
            return str(declined)
        except RuntimeError as error:
            self._retired, reason = True, str(error).strip().partition("\n")[0]
            warnings.warn(f"normfuse: a graph could not be recorded and is not replayed: {reason}", RuntimeWarning, 2)
            return reason


def _forget(reference: "weakref.ref[_Replayer]", kind: tuple) -> None:
    if replayer := reference():
        replayer.outcomes.pop(kind, None)
