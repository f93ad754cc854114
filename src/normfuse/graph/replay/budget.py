"""What a region's recordings cost in time and in memory, and which of them must go."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from normfuse.graph.replay.kinds import WARMING_UP, Kind, Kinds
from normfuse.graph.replay.recording import Recording
from normfuse.runtime.cuda_graphs import Pool, release_cache
from normfuse.runtime.cuda_lanes import Lane
from normfuse.runtime.progress import log

ORDINARY_CALLS = 3
"""Calls of one kind that run before the next is recorded. Once replay has paid for a region, one is enough."""
MOST_ORDINARY_CALLS = 16
RECORDING_COST = 4
"""In replays that repay it."""
DEBT_A_CALL = 96
"""New kinds wait one more call for each time this many replays are owed."""
IDLE_CALLS = 32
"""A pool is freed when its region has been called this often without it."""
STALE_CALLS = 1024
"""So is a single recording, which holds little but its graphs."""
SMALL_BYTES = 256 << 20
GROWTH = 1.1
"""A pool's blocks are too small for a call that keeps this much more than any before it."""


class Budget:
    """Recordings that are never in use together share a pool, so that many shapes cost the memory of the largest.

    It takes no lock. Threads that race here can lose a count or a recording, and a call keeps its own recording alive.
    """

    def __init__(self, name: str) -> None:
        self.graphs: list[Kinds] = []
        self.calls, self.has_paid = 0, False
        self._name, self._debt = name, 0.0
        self._kept_for_a_byte = 0.0
        """Of the inputs, by the latest call with gradients."""

    def recordings(self) -> list[Recording]:
        return [recording for kinds in self.graphs for kind in kinds for recording in kind.templates]

    def pools(self) -> list[Pool]:
        return _pools(self.recordings())

    def patience(self) -> int:
        calls = 1 if self.has_paid else ORDINARY_CALLS
        return min(calls + int(self._debt // DEBT_A_CALL), MOST_ORDINARY_CALLS)

    def note_call(self, was_replayed: bool) -> None:
        self.has_paid |= was_replayed
        if self._debt:
            self._debt = max(self._debt - (1 if was_replayed else 1 / 8), 0)

    def note_recording(self) -> None:
        self._debt += RECORDING_COST

    def note_memory(self, input_bytes: int, kept_bytes: int) -> None:
        self._kept_for_a_byte = kept_bytes / max(input_bytes, 1)

    def count_call(self) -> None:
        now = self.calls = self.calls + 1
        if now % 16 == 0:
            self._drop_idle(now)

    def _drop_idle(self, now: int) -> None:
        used = _pools(one for one in self.recordings() if now - one.last_used <= IDLE_CALLS)
        self._drop(lambda one: one.pool not in used or now - one.last_used > STALE_CALLS, "they were not used")

    def free_pool(self, own: Kinds, lane: Lane, kept_bytes: int) -> Pool | None:
        """For a new recording: one of its lane that no call is using, if possible the graph's own."""
        pools = _pools([*(one for kind in own for one in kind.templates), *self.recordings()])
        pool = next((pool for pool in pools if pool.lane is lane and not pool.lock.locked()), None)
        if pool is not None and pool.nbytes > SMALL_BYTES // 4 and kept_bytes > GROWTH * pool.most_kept_bytes:
            self.drop_pool(pool, "a larger call gets a new pool")
            return None
        return pool

    def may_add_pool(self) -> bool:
        """Calls that cannot be replayed, as for a gradient penalty, keep memory cached that others can use too."""
        samples = (sample for kinds in self.graphs for kind in kinds for sample in kind.samples)
        return not (self.pools() and any(not one.plain and one.kept_bytes > SMALL_BYTES // 4 for one in samples))

    def make_way(self, input_bytes: int, differentiable: bool, recorder: Any) -> None:
        """Before the first call of a kind, which is ordinary and cannot use the pools' memory."""
        free = [pool for pool in self.pools() if not pool.lock.locked()] if self.has_paid else []
        held, needed = sum(pool.nbytes for pool in free), differentiable * self._kept_for_a_byte * input_bytes
        is_large = needed > SMALL_BYTES + held / 4 or torch.backends.cudnn.benchmark  # Its search takes much.
        if held > SMALL_BYTES and (is_large or held > recorder.limit() / 16):
            self._drop(lambda one: one.pool in free, "a call with new shapes needs their memory")
            free.clear()
            release_cache()

    def drop_pool(self, pool: Pool, why: str) -> None:
        self._drop(lambda one: one.pool is pool, why)

    def _drop(self, goes: Callable[[Recording], bool], why: str) -> None:
        kinds: list[Kind] = [kind for kinds in self.graphs for kind in kinds if any(map(goes, kind.templates))]
        for kind in kinds:
            kind.templates = [recording for recording in kind.templates if not goes(recording)]
            kind.reason, kind.due = WARMING_UP, kind.calls + self.patience() - 1
        if kinds:
            log.info("%s: dropped the recordings of %d kinds of call: %s", self._name, len(kinds), why)


def _pools(recordings: Iterable[Recording]) -> list[Pool]:
    return list(dict.fromkeys(recording.pool for recording in recordings))
