"""Decides which calls of a graph may be replayed, and in which lane."""

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch

from normfuse.graph.replay.budget import Budget
from normfuse.graph.replay.eligibility import Traits
from normfuse.graph.replay.lists.policy import Lists
from normfuse.graph.replay.recording import Recording
from normfuse.graph.replay.replayers import GRADIENTS, MainReplayer, SharedReplayer, Subject
from normfuse.graph.replay.replayers import REPLAYED as REPLAYED
from normfuse.runtime import backend, cuda_graphs
from normfuse.runtime.compat.autograd import has_saved_tensor_hooks, in_backward
from normfuse.runtime.progress import log

SHARED_SLOWNESS = 32
"""Among many threads, this many calls age a recording as much as one call of the main thread ages its own."""

_OBSERVED = "checkpointing, saved-tensor hooks or anomaly detection must see each operator"


def why_never(wanted: bool | None) -> str | None:
    """`wanted` is the option."""
    if wanted is False:
        return "it was fused with replay=False"
    return None if wanted or backend.replays() else "NORMFUSE_REPLAY is 0"


def _sees_each_operator() -> bool:
    return has_saved_tensor_hooks() or torch.is_anomaly_enabled() or in_backward()


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def why_not_now(wanted: bool | None) -> str | None:
    """What, outside the graph, rules a replay out."""
    if reason := why_never(wanted):
        return reason
    if _sees_each_operator():
        return _OBSERVED
    return GRADIENTS if torch.is_grad_enabled() and not _is_main_thread() else None


class _Outcomes(threading.local):
    def __init__(self) -> None:
        self.latest: list[str] = []


class Replays:
    """One region's recordings. Dynamo's caches outlive the model, so they get only weak references."""

    def __init__(self, name: str, wanted: bool | None = None) -> None:
        self.calls, self._name, self._wanted = 0, name, wanted
        self._outcomes = _Outcomes()
        self._graphs: list[_Graph] = []
        self._budgets = Budget(name), Budget(name)
        """For the main thread's lane, and for the shared lanes."""

    @property
    def latest(self) -> list[str]:
        """For each graph that this thread's latest call ran: `REPLAYED`, or why not."""
        return self._outcomes.latest

    def wrap(self, run: Callable[..., Any], traits: Traits) -> Callable[..., Any]:
        """`run`, replayed where that is right and pays."""
        self._graphs.append(graph := _Graph(run, traits, self._name, self._wanted, self._budgets))
        reference, outcomes = weakref.ref(graph), self._outcomes

        def replayed(*arguments: Any) -> Any:
            if (graph := reference()) is None:
                return run(*arguments)
            outputs, outcome = graph.call(arguments)
            outcomes.latest.append(outcome)
            return outputs

        return replayed

    def count_call(self) -> None:
        calls = self.calls = self.calls + 1
        self._outcomes.latest = []
        if calls % SHARED_SLOWNESS == 0:
            for budget in self._budgets:
                budget.count_call()
        elif _is_main_thread():
            self._budgets[0].count_call()

    def held(self) -> int:
        return sum(pool.nbytes for budget in self._budgets for pool in budget.pools())

    def recordings(self) -> list[Recording]:
        return [recording for budget in self._budgets for recording in budget.recordings()]


def _without_autocast_cache(run: Callable[..., Any], *arguments: Any) -> Any:
    """A template cannot use that cache, which changes how a shared weight's gradients are added up."""
    caches = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        return run(*arguments)
    finally:
        torch.set_autocast_cache_enabled(caches)


class _Graph:
    """Sends each call of one graph to its lane, or else to a launch list."""

    def __init__(
        self, run: Callable[..., Any], traits: Traits, name: str, wanted: bool | None, budgets: tuple[Budget, Budget]
    ) -> None:
        self._run, self._traits, self._wanted, self._obstacle = run, traits, wanted, traits.obstacle
        self._recorder: Any = None if traits.obstacle else cuda_graphs.recorder(traits.device)
        if self._recorder is None:
            self._obstacle = traits.obstacle or "the device or its allocator has no CUDA graphs"
            log.info("%s: a graph is not replayed: %s", name, self._obstacle)
        self._run_ordinarily = functools.partial(_without_autocast_cache, run)
        self._lists = Lists(self._run_ordinarily, traits, name)
        graph = Subject(name, wanted, traits, self._recorder, run, self._run_ordinarily, self._lists)
        self._main, self._shared = MainReplayer(graph, budgets[0]), SharedReplayer(graph, budgets[1])

    def call(self, arguments: tuple) -> tuple[Any, str]:
        """The outputs, and `REPLAYED` or why not."""
        if self._traits.obstacle:
            return self._run(*arguments), self._traits.obstacle
        reason = self._obstacle or why_never(self._wanted)
        if _sees_each_operator():
            return self._run_ordinarily(*arguments), reason or _OBSERVED
        if reason:
            return self._lists(arguments, reason)
        if _is_main_thread() and self._recorder.is_current():
            return self._main.call(arguments)
        if torch.is_grad_enabled():
            return self._lists(arguments, GRADIENTS)
        if self._traits.communicates:  # A lane would put them in an order, and each rank in another.
            return self._lists(arguments, "it has collectives, outside the main thread or the default stream")
        if (lane := self._recorder.shared_lane()) is None:
            return self._run_ordinarily(*arguments), "the current stream is being captured"
        return self._shared.call(arguments, lane)
