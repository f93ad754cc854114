"""Times a region that is not replayed against eager, and leaves its calls to the faster way."""

import collections
from typing import Any

from torch import Tensor

from normfuse.runtime import backend, cuda_graphs
from normfuse.runtime.progress import log

PATIENCE = 6
"""Fused calls in a row that are neither traced nor replayed, before a trial."""
GLANCE = 3
"""Eager calls after which the answer may be clear. The first is not counted, since cuDNN plans in it."""
CLEAR = 1.15
BLOCK = 12
"""Calls that are timed together. Whole steps fit into it, if a step calls the region 1, 2, 3, 4 or 6 times."""
BLOCKS = 4
MARGIN = 0.97
"""Eager takes over if it needs less than this share of the fused time."""
FIRST_PAUSE = 1000
"""Calls for which a verdict stands. Each later one stands twice as long."""
HOPES = 8
"""Calls with the same shapes that run fused in any case, while they may lead to a replay."""
REST = 15
"""Calls with new shapes that a region of plain Python runs whole in eager, once all regions in it have chosen eager.
Asking each of those would cost a small model a tenth of its time."""
_MOST_SHAPES = 64
_TIMED = "it is being timed both ways"
_RESTS = "eager is faster for all of its parts"
stepped_aside = [0]
"""The calls that a verdict has left to eager, of all regions."""


class Trial:
    """Blocks of eager and of fused calls take turns.

    A call's time lasts until the next call, so it includes backward and the rest of the script.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._calls, self._until, self._pause = 0, 0, FIRST_PAUSE
        self._verdict: str | None = None
        self._rest = 0
        self._recorder: Any = None
        self._hopes: dict[tuple, tuple[int, int]] = {}
        """For the latest shapes: their calls, and how many more run fused in any case."""
        self._shapes: tuple = ()
        self._running: Any = None
        self._before: collections.deque[Any] = collections.deque(maxlen=PATIENCE)
        self._during: list[Any] = []

    def begin_call(self, args: tuple, kwargs: dict[str, Any]) -> str | None:
        """Why this call should run in eager, if it should."""
        running, self._running = self._running, None
        if self._recorder is not None and not self._recorder.is_current():  # The caller may be capturing a CUDA graph.
            self._forget()
            return None
        if running is not None:
            running.stop()
        is_hopeful = self._may_be_replayed(args, kwargs)
        if self._rest and self._hopes[self._shapes][0] == 1:
            self._rest -= 1
            return _RESTS
        self._rest = 0
        if is_hopeful or self._recorder is None:
            return None
        self._calls += 1
        if self._calls < self._until:
            stepped_aside[0] += self._verdict is not None
            return self._verdict
        if len(self._before) < PATIENCE:
            return self._timed(self._before, None)
        if not self._during:
            if backend.is_deterministic() or backend.backend() != "auto" or not self._recorder.has_memory_to_spare():
                return self._decide(None)
            cuda_graphs.release_cache()  # Eager's tensors have other sizes, so the two caches would add up.
        elif (share := self._share()) is not None:
            log.info("%s: timed both ways, eager took %.0f%% of the fused time", self._name, 100 * share)
            cuda_graphs.release_cache()
            return self._decide(f"eager took {share:.0%} of the fused time" if share < MARGIN else None)
        return self._timed(self._during, None if len(self._during) // BLOCK % 2 else _TIMED)

    def end_call(self, recorder: Any, is_hopeful: bool, was_replayed: bool) -> None:
        """After a fused call. There is a `recorder`, for its device, if the call was neither traced nor replayed."""
        self._recorder = recorder or self._recorder
        if was_replayed or not is_hopeful:
            self._hopes[self._shapes] = 2, HOPES * was_replayed
        if recorder is None and self._running is not None:
            self._forget()

    def rest(self) -> None:
        self._rest = REST

    def _may_be_replayed(self, args: tuple, kwargs: dict[str, Any]) -> bool:
        """A trial is for the shapes that never come again, and for those that cannot be replayed."""
        given = (*args, *kwargs.values())
        shapes = self._shapes = tuple([v.shape for v in given if isinstance(v, Tensor) and not v.is_nested])
        visits, hopes = self._hopes.pop(shapes, (0, HOPES // 2 if shapes else 8 * HOPES))  # Or they are in a dict.
        if len(self._hopes) >= _MOST_SHAPES:
            del self._hopes[next(iter(self._hopes))]
        # Where eager is faster, a single return may be chance.
        is_hopeful = hopes > 0 and (visits > 1 or (visits == 1 and self._verdict is None))
        self._hopes[shapes] = visits + 1, hopes - is_hopeful
        return is_hopeful

    def _timed(self, watches: Any, reason: str | None) -> str | None:
        watches.append(watch := self._recorder.stopwatch())
        self._running = watch
        return reason

    def _share(self) -> float | None:
        """Eager's time over the fused time, once that is known."""
        if len(self._during) == BLOCK * BLOCKS:
            seconds = [watch.gpu_seconds() for watch in self._during]
            sums = [sum(seconds[start : start + BLOCK]) for start in range(0, len(seconds), BLOCK)]
            return min(sums[::2]) / min(sums[1::2])
        if len(self._during) == GLANCE:
            eager, fused = ([watch.gpu_seconds() for watch in some] for some in (self._during[1:], self._before))
            # Where a step calls the region several times, the calls' times differ too much for this.
            if min(eager) > CLEAR * max(fused) or (max(eager) * CLEAR < min(fused) and max(fused) < 2 * min(fused)):
                return min(eager) / min(fused)
        return None

    def _forget(self) -> None:
        self._running, self._during = None, []
        self._before.clear()

    def _decide(self, verdict: str | None) -> str | None:
        self._verdict, self._until, self._pause = verdict, self._calls + self._pause, 2 * self._pause
        self._forget()
        return verdict
