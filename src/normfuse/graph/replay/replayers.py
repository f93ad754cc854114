"""Watches the ordinary calls of a graph, decides which to record, and replays those."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from normfuse.graph.replay import call
from normfuse.graph.replay.budget import Budget
from normfuse.graph.replay.clock import is_cpu_bound
from normfuse.graph.replay.eligibility import Traits
from normfuse.graph.replay.kinds import SAMPLES, WARMING_UP, Kind, Kinds, Sample, made_by
from normfuse.graph.replay.lists.policy import Lists
from normfuse.graph.replay.operators import Declined
from normfuse.graph.replay.recording import Recording, SharedRecording
from normfuse.runtime import backend, cuda_graphs
from normfuse.runtime.compat.autograd import has_tensor_hooks
from normfuse.runtime.cuda_graphs import Pool
from normfuse.runtime.cuda_lanes import Lane
from normfuse.runtime.progress import log
from normfuse.runtime.python import first_line

MOST_AT_ONCE = 8
"""Recordings of one kind, for forward passes that wait for their backward passes."""
MOST_RECORDINGS = 64
"""For one graph, in one lane."""
COPIED_BYTES_PER_SECOND = 2.5e11
"""A replay may copy this much for each second that the CPU needs for forward. That costs a tenth of what it saves."""
NOMINAL_SECONDS = 4e-5
"""The CPU's time for one node of a graph, where the user wants the same choices in every run."""
_MOST_STRANGERS = 32

REPLAYED = "replayed"
_MEMORY = "it would hold too much memory"
_COPIES = "copying its inputs and results would take too long"
_MANY = f"the graph has {MOST_RECORDINGS} recordings already"
_WRITTEN = "an input is part of a buffer, and a copy would not see the buffer change"
GRADIENTS = "it was called with gradients, outside the main thread or the default stream"


class Subject(NamedTuple):
    """A graph, and the other ways to run it."""

    name: str
    wanted: bool | None
    traits: Traits
    recorder: Any
    run: Callable[..., Any]
    run_ordinarily: Callable[..., Any]
    lists: Lists


class _Replayer:
    """Watches ordinary calls of one graph, and records those that are worth it."""

    _recording = Recording

    def __init__(self, graph: Subject, budget: Budget) -> None:
        self._name, self._wanted, self._traits, self._recorder = graph.name, graph.wanted, graph.traits, graph.recorder
        self._run, self._run_ordinarily, self._lists = graph.run, graph.run_ordinarily, graph.lists
        self._budget, self._kinds = budget, Kinds(graph.traits)
        self._failure: str | None = None
        self._strangers = 0
        """Calls in a row that were each the first of their kind."""
        budget.graphs.append(self._kinds)

    def _count(self, arguments: tuple) -> Kind | None:
        """The call's kind, unless the call must not be replayed."""
        if self._failure:
            return None
        kind = self._kinds.find(arguments)
        for index in self._traits.inputs:
            if kind.may_write_to(arguments[index]):
                return None
        kind.calls, self._strangers = kind.calls + 1, 0 if kind.calls else self._strangers + 1
        return kind

    def _is_due(self, kind: Kind) -> bool:
        return kind.calls > (kind.due or self._budget.patience())

    def _follow(self, recording: Recording, arguments: tuple) -> tuple[Any, ...] | None:
        if (outputs := call.follow(recording, arguments)) is not None:
            recording.last_used = self._budget.calls
            self._budget.note_call(was_replayed=True)
        return outputs

    def _unreplayed(self, kind: Kind, arguments: tuple, may_be_listed: bool) -> tuple[Any, str]:
        self._budget.note_call(was_replayed=False)
        if kind.calls == 1:
            self._budget.make_way(self._input_bytes(arguments), torch.is_grad_enabled(), self._recorder)
        sampled = self._strangers < _MOST_STRANGERS and kind.calls > kind.due - SAMPLES
        if not sampled and may_be_listed:
            return self._lists(arguments, kind.reason)
        return self._sample(kind, arguments) if sampled else self._run_ordinarily(*arguments), kind.reason

    def _input_bytes(self, arguments: tuple) -> int:
        return sum(arguments[index].nbytes for index in self._traits.inputs)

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
        sample = Sample(bool(nodes), stopwatch, kept if nodes else 0, copied)
        sample.watch(nodes)
        kind.note(sample)
        return outputs

    def _pool_for(self, kind: Kind, lane: Lane, needed_bytes: int) -> Pool | None:
        """For a new recording, if there is to be one now."""
        if kind.reached() is None:
            kind.reason = "no backward pass has followed it yet" if kind.samples else kind.reason
            return None
        if reason := self._why_not_worth_it(kind, lane):
            self._postpone(kind, reason, costly=False)
            return None
        kept = kind.samples[-1].kept_bytes
        pool = self._budget.free_pool(self._kinds, lane, kept)
        if pool is None and self._budget.may_add_pool():
            pool = self._recorder.new_pool(lane)
        if pool is None or max(kept, needed_bytes) > pool.nbytes + self._recorder.room():
            self._postpone(kind, _MEMORY, costly=False)
            return None
        return pool

    def _record(self, kind: Kind, arguments: tuple, pool: Pool, reached: frozenset[int]) -> None:
        room = pool.nbytes + self._recorder.room()
        self._budget.note_recording()
        try:
            recording = self._recording(self._run, self._traits, arguments, self._recorder, pool, reached)
            if self._kinds.find(arguments) is not kind:
                raise Declined("its arguments or settings changed while it was recorded")
        except Declined as declined:
            self._postpone(kind, str(declined), costly=True)
        except torch.OutOfMemoryError:
            self._budget.drop_pool(pool, "memory ran out")
            self._postpone(kind, "memory ran out while it was recorded", costly=True)
        except RuntimeError as error:
            kind.reason = self._failure = "recording it failed: " + first_line(error)
            log.info("%s: a graph is not replayed: %s", self._name, kind.reason)
            if not self._traits.has_unlisted:  # Of other operators, only a capture can tell.
                warnings.warn(f"normfuse: a graph is not replayed, because {kind.reason}", RuntimeWarning, 2)
        else:
            pool.most_kept_bytes = max(pool.most_kept_bytes, kind.samples[-1].kept_bytes)
            recording.last_used = self._budget.calls
            self._kinds.forget_with(arguments)
            kind.templates = [*kind.templates, recording]
            if pool.nbytes <= room:
                log.info("%s: recorded CUDA graphs, in a pool of %d MiB", self._name, pool.nbytes >> 20)
        if pool.nbytes > room:
            self._budget.drop_pool(pool, "their pool has grown too large")
            self._postpone(kind, _MEMORY, costly=True)

    def _postpone(self, kind: Kind, reason: str, costly: bool) -> None:
        if reason != kind.reason:
            log.info("%s: a graph is not replayed: %s", self._name, reason)
        kind.postpone(reason, costly)

    def _why_not_worth_it(self, kind: Kind, lane: Lane) -> str | None:
        samples = kind.samples
        if len(kind.templates) >= MOST_AT_ONCE:
            return f"{MOST_AT_ONCE} calls wait for their backward passes"
        if sum(one.pool.lane is lane for other in self._kinds for one in other.templates) >= MOST_RECORDINGS:
            return _MANY
        if not all(sample.plain for sample in samples):
            return call.UNUSUAL
        if self._wanted:
            return None
        # A kind's first call is slow, but no shape changes the CPU's time much.
        seconds = min(sample.stopwatch.cpu_seconds for other in (kind, *self._kinds) for sample in other.samples)
        if backend.is_deterministic():  # A replay may add gradients up in another order.
            seconds = self._traits.size * NOMINAL_SECONDS
        # Ordinary calls beside a pool would need as much memory again.
        elif not (self._budget.has_paid or is_cpu_bound([sample.stopwatch for sample in samples])):
            return "the step is GPU-bound"
        if samples[-1].copied_bytes > COPIED_BYTES_PER_SECOND * seconds:
            return _COPIES
        return None


class MainReplayer(_Replayer):
    """For the main thread's calls on the default stream. A call that finds its pools in use takes another."""

    def call(self, arguments: tuple) -> tuple[Any, str]:
        if (kind := self._count(arguments)) is None:
            return self._lists(arguments, self._failure or _WRITTEN)
        if self._needs_recording(kind) and self._is_due(kind):
            with cuda_graphs.alone() as is_alone:
                if is_alone:
                    self._try_to_record(kind, arguments)
        for recording in kind.templates:
            if recording.optional and any(has_tensor_hooks(arguments[index]) for index in recording.optional):
                return self._run_ordinarily(*arguments), "a parameter that only some outputs depend on has a hook"
            if (outputs := self._follow(recording, arguments)) is not None:
                return outputs, REPLAYED
        return self._unreplayed(kind, arguments, kind.reason in (_MEMORY, _COPIES, _MANY))

    def _needs_recording(self, kind: Kind) -> bool:
        are_busy = True
        for recording in kind.templates:
            if recording.credit < -1:
                kind.templates = []
                kind.postpone("its backward passes differ from the recorded one", costly=True)
                return False
            are_busy = are_busy and recording.pool.lock.locked()
        return are_busy

    def _try_to_record(self, kind: Kind, arguments: tuple) -> None:
        if pool := self._pool_for(kind, self._recorder.main_lane, 0):
            self._record(kind, arguments, pool, kind.reached() or frozenset())


class SharedReplayer(_Replayer):
    """For all other calls without gradients. One whose lane has no recording of its kind borrows another lane's."""

    _recording = SharedRecording

    def call(self, arguments: tuple, lane: Lane) -> tuple[Any, str]:
        if (kind := self._count(arguments)) is None:
            return self._lists(arguments, self._failure or _WRITTEN)
        if recording := _of_lane(kind, lane):
            return self._follow(recording, arguments), REPLAYED
        if self._is_due(kind) and (outputs := self._run_and_record(kind, arguments, lane)) is not None:
            return outputs, kind.reason
        if others := kind.templates:
            return self._follow(others[kind.calls % len(others)], arguments), REPLAYED
        return self._unreplayed(kind, arguments, kind.reason != WARMING_UP)

    def _run_and_record(self, kind: Kind, arguments: tuple, lane: Lane) -> Any:
        """The outputs, or None if nothing has run.

        The call first runs ordinarily, because cuDNN plans in each thread, and this one may never call again.
        """
        with cuda_graphs.alone() as is_alone:
            if not is_alone or _of_lane(kind, lane):
                return None
            needed = max((recording.pool.nbytes for recording in kind.templates), default=0)
            if (pool := self._pool_for(kind, lane, needed)) is None:
                return None
            outputs, kind.reason = self._run_ordinarily(*arguments), WARMING_UP
            self._record(kind, arguments, pool, frozenset())
            return outputs

    def _why_not_worth_it(self, kind: Kind, lane: Lane) -> str | None:
        if any(sample.differentiable for sample in kind.samples):  # The graph turns gradients on.
            return GRADIENTS
        if torch.backends.cudnn.benchmark:  # It synchronizes the device in C++, which raises during a capture.
            return "cudnn.benchmark is on, and a search in another thread would fail during a recording"
        return super()._why_not_worth_it(kind, lane)


def _of_lane(kind: Kind, lane: Lane) -> Recording | None:
    for recording in kind.templates:
        if recording.pool.lane is lane:
            return recording
    return None
