"""Decides which calls of a graph are recorded and replayed."""

import bisect
import collections
import dataclasses
import functools
import threading
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from normfuse.graph.replay import call
from normfuse.graph.replay.clock import is_cpu_bound
from normfuse.graph.replay.eligibility import Traits
from normfuse.graph.replay.recording import Declined, Recording, is_distributed, modes
from normfuse.runtime import backend, cuda_graphs
from normfuse.runtime.compat.autograd import has_saved_tensor_hooks, has_tensor_hooks, in_backward
from normfuse.runtime.compat.cuda import library_settings
from normfuse.runtime.compat.tensors import tensor_guard
from normfuse.runtime.plans import signature
from normfuse.runtime.progress import log
from normfuse.runtime.python import first_line

ORDINARY_CALLS = 3
"""Calls of one kind that run before the next is recorded. Each recorded kind adds one, lest new kinds cost too much."""
MOST_ORDINARY_CALLS = 32
IDLE_CALLS = 32
"""A recording is dropped when its region has been called this often without it."""
RETRY_CALLS = 16
"""Calls after which a kind that was not recorded is considered again."""
MOST_RECORDINGS = 8
"""For one graph."""
COPIED_BYTES_PER_SECOND = 2.5e11
"""A replay may copy this much for each second that the CPU needs for forward. That costs a tenth of what it saves."""
NOMINAL_SECONDS = 4e-5
"""The CPU's time for one node of a graph, where the user wants the same choices in every run."""
_MOST_KINDS = 16
_SAMPLES = 2

REPLAYED = "replayed"
WARMING_UP = "it has not been called often enough with these shapes and settings"
GPU_BOUND = "the step is GPU-bound"


def why_not_now(wanted: bool | None) -> str | None:
    """What, outside the graph, rules a replay out. `wanted` is the option."""
    if wanted is False:
        return "it was fused with replay=False"
    if not (wanted or backend.replays()):
        return "NORMFUSE_REPLAY is 0"
    if has_saved_tensor_hooks() or torch.is_anomaly_enabled() or in_backward():
        return "checkpointing, saved-tensor hooks or anomaly detection must see each operator"
    if threading.current_thread() is not threading.main_thread():
        return "it was called outside the main thread"
    return None


class Replays:
    """One region's recordings. Dynamo's caches outlive the model, so they get only weak references."""

    def __init__(self, name: str, wanted: bool | None = None) -> None:
        self.calls, self._name, self._wanted = 0, name, wanted
        self.latest: list[str] = []
        """For each graph that the latest call ran: `REPLAYED`, or why not."""
        self._replayers: list[_Replayer] = []

    def wrap(self, run: Callable[..., Any], traits: Traits) -> Callable[..., Any]:
        """`run`, replayed where that is right and pays."""
        self._replayers.append(_Replayer(run, traits, self._name, self._wanted))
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
        self.calls, self.latest = self.calls + 1, []
        if self.calls % 8 == 0:
            for replayer in self._replayers:
                replayer.drop_idle(self.calls)

    def held(self) -> int:
        return sum(recording.capture.nbytes for recording in self.recordings())

    def recordings(self) -> list[Recording]:
        return [recording for replayer in self._replayers for recording in replayer.recordings()]


@dataclasses.dataclass
class _Sample:
    """What one ordinary call showed."""

    stopwatch: cuda_graphs.Stopwatch
    kept_bytes: int
    copied_bytes: int
    differentiable: bool
    reached: set[int] = dataclasses.field(default_factory=set)
    """The outputs that its backward pass reached."""
    plain: bool = True

    def note(self, index: int, settings: tuple[Any, ...], grads: Sequence[Tensor | None]) -> None:
        if any(grad is not None for grad in grads):
            self.reached.add(index)
            self.plain &= call.is_plain_backward(grads, settings)


class _Kind:
    """Calls that can share a recording."""

    def __init__(self, state: list[Tensor], due: int) -> None:
        self.calls, self.due = 0, due
        """It is not recorded until it has had `due` calls."""
        self.reason = WARMING_UP
        self.recordings: list[Recording] = []
        self.samples: collections.deque[_Sample] = collections.deque(maxlen=_SAMPLES)
        self._signatures = list(map(signature, state))
        self._guard = tensor_guard(state) if state else None

    def suits(self, state: list[Tensor]) -> bool:
        """Whether these have the dtypes, shapes, strides and `requires_grad` that a recording bakes in."""
        return bool(self._guard and self._guard(*state)) or list(map(signature, state)) == self._signatures

    def postpone(self, reason: str, costly: bool) -> None:
        self.reason, self.due = reason, self.calls * (2 if costly else 1) + RETRY_CALLS


class _Replayer:
    def __init__(self, run: Callable[..., Any], traits: Traits, name: str, wanted: bool | None) -> None:
        self._name, self._wanted = name, wanted
        self.kinds: dict[tuple, _Kind] = {}
        self._run, self._traits, self._obstacle = run, traits, traits.obstacle
        self._recorder: Any = None if traits.obstacle else cuda_graphs.recorder(traits.device)
        if self._recorder is None:
            self._obstacle = traits.obstacle or "the device or its allocator has no CUDA graphs"
            log.info("%s: a graph is not replayed: %s", name, self._obstacle)
        self._patience = ORDINARY_CALLS

    def recordings(self) -> list[Recording]:
        return [recording for kind in list(self.kinds.values()) for recording in kind.recordings]

    def drop_idle(self, now: int) -> None:
        for kind in list(self.kinds.values()):
            recent = [recording for recording in kind.recordings if now - recording.last_used <= IDLE_CALLS]
            if kind.recordings and not recent:
                log.info("%s: dropped a recording that was not used in %d calls", self._name, IDLE_CALLS)
                kind.reason, kind.due = WARMING_UP, kind.calls + self._patience
            kind.recordings = recent

    def __call__(self, arguments: tuple, now: int) -> tuple[Any, str]:
        """The outputs, and `REPLAYED` or why not."""
        if self._obstacle:
            return self._run(*arguments), self._obstacle
        if reason := why_not_now(self._wanted) or self._why_not_these(arguments):
            return self._run_ordinarily(arguments), reason
        key, kind = self._kind(arguments)
        kind.calls += 1
        if any(recording.credit < -1 for recording in kind.recordings):
            kind.recordings = []
            kind.postpone("its backward passes differ from the recorded one", costly=True)
        if kind.calls > kind.due and all(recording.lock.locked() for recording in kind.recordings):
            reason, count = kind.reason, len(kind.recordings)
            self._record(key, kind, arguments)
            if len(kind.recordings) > count:
                log.info("%s: recorded CUDA graphs, of %d MiB", self._name, kind.recordings[-1].capture.nbytes >> 20)
            elif kind.reason != reason:
                log.info("%s: a graph is not replayed: %s", self._name, kind.reason)
        for recording in kind.recordings:
            if any(has_tensor_hooks(arguments[index]) for index in recording.optional):
                return self._run_ordinarily(arguments), "a parameter that only some outputs depend on has a hook"
            if (outputs := call.replay(recording, arguments)) is not None:
                recording.last_used = now
                return outputs, REPLAYED
        sampled = kind.calls > kind.due - _SAMPLES
        return self._sample(kind, arguments) if sampled else self._run_ordinarily(arguments), kind.reason

    def _why_not_these(self, arguments: tuple) -> str | None:
        if not self._recorder.is_current():
            return "it was not called on the current device's default stream"
        buffers = sorted(map(Tensor.data_ptr, map(arguments.__getitem__, self._traits.buffers)))
        for memory in (arguments[index].untyped_storage() for index in self._traits.inputs):
            start = memory.data_ptr()
            if bisect.bisect_left(buffers, start) < bisect.bisect_left(buffers, start + memory.nbytes()):
                return "an input is part of a buffer, and a copy would not see the buffer change"
        return None

    def _kind(self, arguments: tuple) -> tuple[tuple, _Kind]:
        """Checks all that a recording bakes in. Dynamo's guards skip some of it."""
        traits = self._traits
        state = list(map(arguments.__getitem__, traits.state))
        key = (
            tuple(map(Tensor.data_ptr, state)),
            *[float(arguments[index]) for index in traits.numbers],
            *[signature(arguments[index]) for index in traits.inputs],
            modes(traits.device.type), backend.settings(), library_settings(), is_distributed(),
        )  # fmt: skip
        kind = self.kinds.pop(key, None)
        if kind is None or not kind.suits(state):
            kind = _Kind(state, self._patience)
            if len(self.kinds) >= _MOST_KINDS:
                del self.kinds[min(self.kinds, key=lambda other: len(self.kinds[other].recordings))]
        self.kinds[key] = kind
        return key, kind

    def _run_ordinarily(self, arguments: tuple) -> Any:
        # A recording cannot use autocast's cache, which changes how a shared weight's gradients are added up.
        caches = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)
        try:
            return self._run(*arguments)
        finally:
            torch.set_autocast_cache_enabled(caches)

    def _sample(self, kind: _Kind, arguments: tuple) -> Any:
        before, stopwatch = self._recorder.allocated(), self._recorder.stopwatch()
        outputs = self._run_ordinarily(arguments)
        stopwatch.stop()
        nodes = {index: out.grad_fn for index, out in enumerate(outputs) if getattr(out, "grad_fn", None)}
        copied = [out for out in (*outputs, *(arguments[i] for i in self._traits.inputs)) if isinstance(out, Tensor)]
        if nodes:
            copied += [value for value in (*outputs, *arguments) if getattr(value, "requires_grad", False)]
        sample = _Sample(stopwatch, self._recorder.allocated() - before, sum(t.nbytes for t in copied), bool(nodes))
        for index, node in nodes.items():
            node.register_prehook(functools.partial(sample.note, index, library_settings()))
        kind.samples.append(sample)
        return outputs

    def _record(self, key: tuple, kind: _Kind, arguments: tuple) -> None:
        finished = [sample for sample in kind.samples if sample.reached or not sample.differentiable]
        if not finished:
            kind.reason = "no backward pass has followed it yet"
            return
        room = self._recorder.room()
        if reason := self._why_not_worth_it(kind.samples, room):
            return kind.postpone(reason, costly=False)
        try:
            reached = frozenset(finished[-1].reached)
            recording = Recording(self._run, self._traits, arguments, self._recorder, reached)
        except Declined as declined:
            return kind.postpone(str(declined), costly=True)
        except torch.OutOfMemoryError:
            return kind.postpone("memory ran out while it was recorded", costly=True)
        except RuntimeError as error:
            kind.reason = self._obstacle = "recording it failed: " + first_line(error)
            return warnings.warn(f"normfuse: a graph is not replayed, because {kind.reason}", RuntimeWarning, 2)
        if recording.capture.nbytes > room:
            return kind.postpone("it would hold too much memory", costly=True)
        if not kind.recordings:
            self._patience = min(self._patience + 1, MOST_ORDINARY_CALLS)
            for index in self._traits.state[:1]:  # When the model is deleted, or moved off the device.
                weakref.finalize(arguments[index].untyped_storage(), _forget, weakref.ref(self), key)
        kind.recordings.append(recording)

    def _why_not_worth_it(self, samples: Sequence[_Sample], room: int) -> str | None:
        if len(self.recordings()) >= MOST_RECORDINGS:
            return f"the graph has {MOST_RECORDINGS} recordings already"
        if not all(sample.plain for sample in samples):
            return "its backward pass keeps the graph, is differentiated or batched, or runs under other settings"
        if samples[-1].kept_bytes > room:
            return "it would hold too much memory"
        if self._wanted:
            return None
        seconds = min(sample.stopwatch.cpu_seconds for sample in samples)
        if backend.is_deterministic():  # A replay may add gradients up in another order.
            seconds = self._traits.size * NOMINAL_SECONDS
        elif not is_cpu_bound([sample.stopwatch for sample in samples]):
            return GPU_BOUND
        if samples[-1].copied_bytes > COPIED_BYTES_PER_SECOND * seconds:
            return "copying its inputs and results would take too long"
        return None


def _forget(reference: "weakref.ref[_Replayer]", key: tuple) -> None:
    if replayer := reference():
        replayer.kinds.pop(key, None)
