"""Decides which of the calls that are not replayed get a launch list."""

import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch

from normfuse.graph.replay import budget, call
from normfuse.graph.replay.eligibility import Traits
from normfuse.graph.replay.kinds import SAMPLES, Kind, Kinds, Sample, made_by
from normfuse.graph.replay.lists.launch_list import LaunchList
from normfuse.graph.replay.operators import Declined
from normfuse.runtime import backend, cuda_graphs
from normfuse.runtime.compat.autograd import has_tensor_hooks
from normfuse.runtime.compat.cuda import cuda_accessors
from normfuse.runtime.progress import log
from normfuse.runtime.python import first_line, without_collections

MOST_LISTS = 64
"""For one graph."""
LISTS_A_CALL = 2
"""A list costs about as much as a dozen calls save. So new kinds wait one more call for each time this many exist."""
LISTED = "it runs from a launch list"

_, _current_stream = cuda_accessors()


class Lists:
    """One graph's."""

    def __init__(self, run: Callable[..., Any], traits: Traits, name: str) -> None:
        self._run, self._traits, self._name = run, traits, name
        self._kinds, self._made = Kinds(traits), 0
        is_whole = not (traits.obstacle or traits.compiled or traits.recomputes or traits.communicates)
        self._is_possible = is_whole and traits.device.type in ("cuda", "cpu")

    def __call__(self, arguments: tuple, why_not_replayed: str) -> tuple[Any, str]:
        """The outputs, and what `status` says."""
        if not (self._is_possible and backend.lists() and self._may_run_here()):
            return self._run(*arguments), why_not_replayed
        kind = self._kinds.find(arguments)
        kind.calls += 1
        if any(template.credit < -1 for template in kind.templates):
            kind.templates = []
            kind.postpone("its backward passes differ from the listed one", costly=True)
        due = kind.due or budget.ORDINARY_CALLS + self._made // LISTS_A_CALL
        if not kind.templates and kind.calls > due:
            with cuda_graphs.alone() as is_alone:  # Dispatch modes keep some state for the whole process.
                if is_alone and not kind.templates:
                    self._make(kind, arguments)
        for template in kind.templates:
            is_hooked = any(has_tensor_hooks(arguments[index]) for index in template.optional)
            if not is_hooked and (outputs := call.follow(template, arguments)) is not None:
                return outputs, f"{why_not_replayed}; {LISTED}"
            return self._run(*arguments), why_not_replayed
        outputs = self._run(*arguments)
        if kind.calls > due - SAMPLES:
            nodes = {index: out.grad_fn for index, out in made_by(outputs, arguments).items() if out.grad_fn}
            kind.note(sample := Sample(bool(nodes)))
            sample.watch(nodes)
        return outputs, f"{why_not_replayed}; no launch list: {kind.reason}"

    def _may_run_here(self) -> bool:
        """A template's autograd graph belongs to one stream, and serves one backward pass at a time."""
        index = self._traits.device.index
        is_default = index is None or _current_stream(index) == 0
        if torch.is_grad_enabled():
            return is_default and threading.current_thread() is threading.main_thread()
        return is_default or not torch.cuda.is_current_stream_capturing()

    def _make(self, kind: Kind, arguments: tuple) -> None:
        if (reached := kind.reached()) is None:
            kind.reason = "no backward pass has followed it yet" if kind.samples else kind.reason
        elif not all(sample.plain for sample in kind.samples):
            kind.postpone(call.UNUSUAL, costly=False)
        elif sum(len(other.templates) for other in self._kinds) >= MOST_LISTS:
            kind.postpone(f"the graph has {MOST_LISTS} already", costly=True)
        else:
            self._trace(kind, arguments, reached)

    def _trace(self, kind: Kind, arguments: tuple, reached: frozenset[int]) -> None:
        try:
            with without_collections():
                kind.templates = [LaunchList(self._run, self._traits, arguments, reached)]
        except Declined as declined:
            kind.postpone(str(declined), costly=True)
        except torch.OutOfMemoryError:
            kind.postpone("memory ran out while it was traced", costly=True)
        except RuntimeError as error:
            kind.reason, self._is_possible = "tracing it failed: " + first_line(error), False
            if not self._traits.has_unlisted:  # Of other operators, only a trace can tell.
                warnings.warn(f"normfuse: a graph has no launch list, because {kind.reason}", RuntimeWarning, 2)
        else:
            self._made += 1
            self._kinds.forget_with(arguments)
        log.info("%s: %s", self._name, "made a launch list" if kind.templates else f"no launch list: {kind.reason}")
