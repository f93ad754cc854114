"""Times a region both ways where it may lose to eager: when it is CPU-bound and cannot be replayed."""

from typing import Any

from normfuse.graph.replay.clock import is_cpu_bound
from normfuse.runtime import backend
from normfuse.runtime.progress import log

PATIENCE = 6
"""Fused calls in a row that are neither traced nor replayed, before a trial."""
BLOCK = 12
"""Calls that are timed together. Whole steps fit into it, if a step calls the region 1, 2, 3, 4 or 6 times."""
BLOCKS = 4
MARGIN = 0.97
"""Eager takes over if it needs less than this share of the fused time."""
FIRST_PAUSE = 1000
"""Calls for which a verdict stands. Each later one stands twice as long."""


class Trial:
    """Blocks of eager and of fused calls take turns. A block's time includes backward and the rest of the script."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._calls, self._until, self._pause = 0, 0, FIRST_PAUSE
        self._verdict: str | None = None
        self._recorder: Any = None
        self._reset()

    def _reset(self) -> None:
        self._streak, self._start = 0, 0
        self._running: Any = None
        self._samples: list[Any] = []
        self._blocks: list[Any] = []

    def begin_call(self) -> str | None:
        """Why this call should run in eager, if it should."""
        if self._recorder is None or not self._recorder.is_current():  # The caller may be capturing a CUDA graph.
            return None
        self._calls += 1
        if self._calls < self._until:
            return self._verdict
        if not self._blocks and len(self._samples) < 2:
            self._running = self._recorder.stopwatch() if self._streak >= PATIENCE else None
            return None
        if not self._blocks:
            worth_it = is_cpu_bound(self._samples) and self._recorder.has_memory_to_spare()
            if not (worth_it and not backend.is_deterministic() and backend.backend() == "auto"):
                return self._decide(None)
            self._start, self._blocks = self._calls, [self._recorder.stopwatch()]
        elif self._calls == self._start + BLOCK * len(self._blocks):
            self._blocks[-1].stop()
            if len(self._blocks) == BLOCKS:
                eager, fused = (min(block.gpu_seconds() for block in self._blocks[first::2]) for first in range(2))
                faster = f"it is CPU-bound and not replayed, and eager took {eager / fused:.0%} of the fused time"
                log.info("%s: timed both ways, eager took %.0f%% of the fused time", self._name, 100 * eager / fused)
                return self._decide(faster if eager < MARGIN * fused else None)
            self._blocks.append(self._recorder.stopwatch())
        return "it is being timed both ways" if len(self._blocks) % 2 else None

    def end_call(self, recorder: Any) -> None:
        """After a fused call. There is a `recorder`, for its device, if the call was neither traced nor replayed."""
        if recorder is None:
            return self._reset()
        running, self._running, self._recorder, self._streak = self._running, None, recorder, self._streak + 1
        if running is not None:
            running.stop()
            self._samples.append(running)

    def _decide(self, verdict: str | None) -> str | None:
        self._verdict, self._until, self._pause = verdict, self._calls + self._pause, 2 * self._pause
        self._reset()
        return verdict
