"""Runs the graph that Dynamo would choose without going through Dynamo, while the model is as it was."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from normfuse.graph.capture.tracer import Tracer
from normfuse.runtime.compat import dynamo
from normfuse.runtime.compat.guards import Snapshot

PATIENCE = 6
"""Replayed calls through Dynamo before a snapshot is taken. It doubles with each one that does not pay."""
PAYS_AFTER = 512
"""A snapshot costs about what this many calls save."""


class Way(NamedTuple):
    captured: dynamo.Captured
    guards: Any
    snapshot: Snapshot
    run: Callable[..., Any]
    """For `dynamo.run_untraced`."""
    voucher: object
    """Stands for the snapshot's check of the parameters and buffers, which replay then need not repeat."""


class Shortcut:
    """For one region. Dynamo's caches outlive the model, so they cannot keep this."""

    def __init__(self) -> None:
        self._way: Way | None = None
        self._hits, self._misses, self._patience = 0, 0, PATIENCE

    def take(
        self, tracer: Tracer, model: nn.Module, args: tuple, kwargs: dict[str, Any], was_replayed: bool
    ) -> Way | None:
        """The way past Dynamo, if this call has one.

        Only if the previous call `was_replayed` are the guards a large part of the time.
        """
        variables, way = {"model": model, "args": args, "kwargs": kwargs}, self._way
        if way is None and self._misses >= self._patience:
            way = self._way = self._find(tracer.captured, variables)
        if way is not None and way.captured.first_guards() is way.guards and way.snapshot.rest.check(variables):
            if way.snapshot.holds(model):
                self._hits, self._misses = self._hits + 1, 0
                return way
            self._way = None
        self._misses += was_replayed
        if self._misses > self._patience:
            self._way = None
        return None

    def _find(self, captured: dynamo.Captured, variables: dict[str, Any]) -> Way | None:
        self._patience = PATIENCE if self._hits >= PAYS_AFTER else 2 * self._patience
        self._hits = self._misses = 0
        if (whole := captured.first_whole()) is None or not whole[0].root.check(variables):
            return None
        guards, run = whole
        forget = functools.partial(_forget, weakref.ref(self))
        snapshot = Snapshot(guards.root, variables["model"], "L['model']", forget)
        # Another thread may have changed the model meanwhile.
        return Way(captured, guards, snapshot, run, object()) if guards.root.check(variables) else None


def _forget(reference: "weakref.ref[Shortcut]", _: Any) -> None:
    """A part has been deleted, and its parameters must go with it."""
    if (shortcut := reference()) is not None:
        shortcut._way = None
