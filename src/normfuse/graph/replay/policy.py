"""Decides which calls of a graph are recorded and replayed."""

import functools
import threading
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch

from normfuse.graph.replay import call
from normfuse.graph.replay.budget import Budget
from normfuse.graph.replay.clock import is_cpu_bound
from normfuse.graph.replay.eligibility import Traits
from normfuse.graph.replay.kinds import SAMPLES, Kind, Kinds, Sample, made_by
from normfuse.graph.replay.lists.policy import Lists
from normfuse.graph.replay.operators import Declined
from normfuse.graph.replay.recording import Recording
from normfuse.runtime import backend, cuda_graphs
from normfuse.runtime.compat.autograd import has_saved_tensor_hooks, has_tensor_hooks, in_backward
from normfuse.runtime.progress import log
from normfuse.runtime.python import first_line

MOST_AT_ONCE = 8
"""Recordings of one kind, for forward passes that wait for their backward passes."""
MOST_RECORDINGS = 64
"""For one graph."""
COPIED_BYTES_PER_SECOND = 2.5e11
"""A replay may copy this much for each second that the CPU needs for forward. That costs a tenth of what it saves."""
NOMINAL_SECONDS = 4e-5
"""The CPU's time for one node of a graph, where the user wants the same choices in every run."""
_MOST_STRANGERS = 32

REPLAYED = "replayed"
_MEMORY = "it would hold too much memory"
_COPIES = "copying its inputs and results would take too long"
_MANY = f"the graph has {MOST_RECORDINGS} recordings already"


def why_never(wanted: bool | None) -> str | None:
    """`wanted` is the option."""
    if wanted is False:
        return "it was fused with replay=False"
    return None if wanted or backend.replays() else "NORMFUSE_REPLAY is 0"


def _sees_each_operator() -> bool:
    return has_saved_tensor_hooks() or torch.is_anomaly_enabled() or in_backward()


def why_not_now(wanted: bool | None) -> str | None:
    """What, outside the graph, rules a replay out."""
    if reason := why_never(wanted):
        return reason
    if _sees_each_operator():
        return "checkpointing, saved-tensor hooks or anomaly detection must see each operator"
    if threading.current_thread() is not threading.main_thread():
        return "it was called outside the main thread"
    return None


class _Outcomes(threading.local):
    def __init__(self) -> None:
        self.latest: list[str] = []


class Replays:
    """One region's recordings. Dynamo's caches outlive the model, so they get only weak references."""

    def __init__(self, name: str, wanted: bool | None = None) -> None:
        self.calls, self._name, self._wanted = 0, name, wanted
        self._outcomes = _Outcomes()
        self._replayers: list[_Replayer] = []
        self._budget = Budget(name)

    @property
    def latest(self) -> list[str]:
        """For each graph that this thread's latest call ran: `REPLAYED`, or why not."""
        return self._outcomes.latest

    def wrap(self, run: Callable[..., Any], traits: Traits) -> Callable[..., Any]:
        """`run`, replayed where that is right and pays."""
        self._replayers.append(_Replayer(run, traits, self._name, self._wanted, self._budget))
        references = weakref.ref(self), weakref.ref(self._replayers[-1])

        def replayed(*arguments: Any) -> Any:
            owner, replayer = references[0](), references[1]()
            if owner is None or replayer is None:
                return run(*arguments)
            outputs, outcome = replayer(arguments, owner.calls)
            owner.latest.append(outcome)
            return outputs

        return replayed

    def count_call(self) -> None:
        self.calls, self._outcomes.latest = self.calls + 1, []
        if self.calls % 16 == 0 and self._budget.has_paid:
            self._budget.drop_idle(self.calls)

    def held(self) -> int:
        return sum(pool.nbytes for pool in self._budget.pools())

    def recordings(self) -> list[Recording]:
        return self._budget.recordings()


def _without_autocast_cache(run: Callable[..., Any], *arguments: Any) -> Any:
    """A template cannot use that cache, which changes how a shared weight's gradients are added up."""
    caches = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        return run(*arguments)
    finally:
        torch.set_autocast_cache_enabled(caches)


class _Replayer:
    def __init__(self, run: Callable[..., Any], traits: Traits, name: str, wanted: bool | None, budget: Budget) -> None:
        self._name, self._wanted, self._budget, self._kinds = name, wanted, budget, Kinds(traits)
        self._run, self._traits, self._obstacle = run, traits, traits.obstacle
        self._recorder: Any = None if traits.obstacle else cuda_graphs.recorder(traits.device)
        if self._recorder is None:
            self._obstacle = traits.obstacle or "the device or its allocator has no CUDA graphs"
            log.info("%s: a graph is not replayed: %s", name, self._obstacle)
        self._run_ordinarily = functools.partial(_without_autocast_cache, run)
        self._lists = Lists(self._run_ordinarily, traits, name)
        self._strangers = 0
        """Calls in a row that were each the first of their kind."""
        budget.graphs.append(self._kinds)

    def __call__(self, arguments: tuple, now: int) -> tuple[Any, str]:
        """The outputs, and `REPLAYED` or why not."""
        if self._traits.obstacle:
            return self._run(*arguments), self._traits.obstacle
        if reason := self._obstacle or why_not_now(self._wanted) or self._why_not_on_this_stream():
            return (
                (self._run_ordinarily(*arguments), reason) if _sees_each_operator() else self._lists(arguments, reason)
            )
        kind = self._kinds.find(arguments)
        if any(kind.may_write_to(arguments[index]) for index in self._traits.inputs):
            return self._lists(arguments, "an input is part of a buffer, and a copy would not see the buffer change")
        kind.calls, self._strangers = kind.calls + 1, 0 if kind.calls else self._strangers + 1
        if any(recording.credit < -1 for recording in kind.templates):
            kind.templates = []
            kind.postpone("its backward passes differ from the recorded one", costly=True)
        due = kind.due or self._budget.patience()
        if kind.calls > due and all(recording.pool.lock.locked() for recording in kind.templates):
            reason, count = kind.reason, len(kind.templates)
            self._record(kind, arguments)
            if len(kind.templates) > count:
                size = kind.templates[-1].pool.nbytes >> 20
                log.info("%s: recorded CUDA graphs, in a pool of %d MiB", self._name, size)
            elif kind.reason != reason:
                log.info("%s: a graph is not replayed: %s", self._name, kind.reason)
        for recording in kind.templates:
            if any(has_tensor_hooks(arguments[index]) for index in recording.optional):
                return self._run_ordinarily(*arguments), "a parameter that only some outputs depend on has a hook"
            if (outputs := call.follow(recording, arguments)) is not None:
                recording.last_used = now
                self._budget.note_call(was_replayed=True)
                return outputs, REPLAYED
        self._budget.note_call(was_replayed=False)
        if kind.calls == 1:
            self._budget.make_way(self._input_bytes(arguments), torch.is_grad_enabled(), self._recorder)
        sampled = self._strangers < _MOST_STRANGERS and kind.calls > kind.due - SAMPLES
        if not sampled and kind.reason in (_MEMORY, _COPIES, _MANY):
            return self._lists(arguments, kind.reason)
        return self._sample(kind, arguments) if sampled else self._run_ordinarily(*arguments), kind.reason

    def _input_bytes(self, arguments: tuple) -> int:
        return sum(arguments[index].nbytes for index in self._traits.inputs)

    def _why_not_on_this_stream(self) -> str | None:
        return None if self._recorder.is_current() else "it was not called on the device's default stream"

    def _sample(self, kind: Kind, arguments: tuple) -> Any:
        before, stopwatch = self._recorder.allocated(), self._recorder.stopwatch()
        outputs = self._run_ordinarily(*arguments)
        stopwatch.stop()
        kept, made = self._recorder.allocated() - before, made_by(outputs, arguments)
        nodes = {index: out.grad_fn for index, out in made.items() if out.grad_fn}
        copied = self._input_bytes(arguments) + sum(out.nbytes for out in made.values())
        if nodes:
            copied += sum(t.nbytes for t in (*made.values(), *arguments) if getattr(t, "requires_grad", False))
            self._budget.note_memory(self._input_bytes(arguments), kept)
        sample = Sample(bool(nodes), stopwatch, kept, copied)
        sample.watch(nodes)
        kind.samples.append(sample)
        return outputs

    def _record(self, kind: Kind, arguments: tuple) -> None:
        if (reached := kind.reached()) is None:
            kind.reason = "no backward pass has followed it yet" if kind.samples else kind.reason
            return
        if reason := self._why_not_worth_it(kind):
            return kind.postpone(reason, costly=False)
        kept = kind.samples[-1].kept_bytes * kind.samples[-1].differentiable
        pool = self._budget.free_pool(self._kinds, kept)
        if pool is None and not self._budget.may_add_pool():
            return kind.postpone(_MEMORY, costly=False)
        pool = pool or self._recorder.new_pool()
        room = pool.nbytes + self._recorder.room()
        if kept > room:
            return kind.postpone(_MEMORY, costly=False)
        self._budget.note_recording()
        try:
            recording = Recording(self._run, self._traits, arguments, self._recorder, pool, reached)
        except Declined as declined:
            kind.postpone(str(declined), costly=True)
        except torch.OutOfMemoryError:
            self._budget.drop_pool(pool, "memory ran out")
            kind.postpone("memory ran out while it was recorded", costly=True)
        except RuntimeError as error:
            kind.reason = self._obstacle = "recording it failed: " + first_line(error)
            if not self._traits.has_unlisted:  # Of other operators, only a capture can tell.
                warnings.warn(f"normfuse: a graph is not replayed, because {kind.reason}", RuntimeWarning, 2)
        else:
            pool.most_kept_bytes = max(pool.most_kept_bytes, kept)
            self._kinds.forget_with(arguments)
            kind.templates.append(recording)
        if pool.nbytes > room:
            self._budget.drop_pool(pool, "their pool has grown too large")
            kind.postpone(_MEMORY, costly=True)

    def _why_not_worth_it(self, kind: Kind) -> str | None:
        samples = kind.samples
        if len(kind.templates) >= MOST_AT_ONCE:
            return f"{MOST_AT_ONCE} calls wait for their backward passes"
        if sum(len(other.templates) for other in self._kinds) >= MOST_RECORDINGS:
            return _MANY
        if not all(sample.plain for sample in samples):
            return call.UNUSUAL
        if self._wanted:
            return None
        # A kind's first call is slow, but no shape changes the CPU's time much.
        seconds = min(sample.stopwatch.cpu_seconds for other in self._kinds for sample in other.samples)
        if backend.is_deterministic():  # A replay may add gradients up in another order.
            seconds = self._traits.size * NOMINAL_SECONDS
        # Ordinary calls beside a pool would need as much memory again.
        elif not (self._budget.has_paid or is_cpu_bound([sample.stopwatch for sample in samples])):
            return "the step is GPU-bound"
        if samples[-1].copied_bytes > COPIED_BYTES_PER_SECOND * seconds:
            return _COPIES
        return None
