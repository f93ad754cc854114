"""Captures work as a series of CUDA graphs and ordinary calls, to be replayed later."""

import contextlib
import functools
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from normfuse.runtime.compat.cuda import cuda_accessors, holding_device_synchronization
from normfuse.runtime.cuda_driver import Graph, begin_graph
from normfuse.runtime.cuda_lanes import SHARED_LANES, Lane, SharedLane, SharedLanes
from normfuse.runtime.python import without_collections

MEMORY_SHARE = 0.25
"""Of the memory that the process may use, all graphs together hold at most this."""

Step = Callable[[], Any]

_current_device, _current_stream = cuda_accessors()
_alone = threading.Lock()
_parked: list[tuple[Lane, list[Graph]]] = []
"""Graphs that wait to be destroyed."""
_active: "Capture | None" = None


class Pool:
    """Memory for captures of one lane that are never in use together. It lives as long as any of them does."""

    def __init__(self, handle: Any, lane: Lane) -> None:
        self.handle, self.lane, self.nbytes, self.most_kept_bytes = handle, lane, 0, 0
        self.lock = threading.Lock()
        """In the main thread's lane, it is held by the call whose values lie in the pool."""
        self.first: Capture | None = None
        """The allocator refuses a handle whose last graph is gone, and other threads drop graphs at any time."""


class Capture:
    """Graphs that must be replayed in their order."""

    def __init__(self, begin: Callable[[], Graph], lane: Lane) -> None:
        self.lane = lane
        self.before_insert: Step | None = None
        self._begin = begin
        self._graphs: list[Graph] = []
        self._steps: list[Step] = []
        self._open: Graph | None = None

    def cut(self) -> list[Step]:
        """The steps that replay what was captured since the last cut. Capturing goes on."""
        self._end()
        steps, self._steps = self._steps, []
        self._open = self._begin()
        return steps

    def insert(self, step: Step) -> None:
        """Makes each replay call `step` at this point, between two graphs."""
        if self.before_insert is not None:
            self.before_insert()
        self._steps = [*self.cut(), step]

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Work inside runs at once, on memory that holds nothing yet, and is not replayed."""
        self._end()
        yield
        self._open = self._begin()

    def _end(self) -> None:
        graph, self._open = self._open, None
        if graph is not None:
            self._graphs.append(graph)
            graph.end()
            self._steps.append(graph.replay)

    @contextlib.contextmanager
    def running(self) -> Iterator["Capture"]:
        global _active
        self._open, _active = self._begin(), self
        try:
            yield self
        except BaseException:
            with contextlib.suppress(RuntimeError):  # The first error is the cause.
                self._end()
            raise
        finally:
            _active = None
        self._end()

    def __del__(self, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if not exiting():
            _parked.append((self.lane, self._graphs))
            with alone():  # It destroys them as it ends, or else the thread that is alone does.
                pass


@contextlib.contextmanager
def alone() -> Iterator[bool]:
    """One thread at a time may capture, trace a call, destroy graphs or empty the cache. Any other gets False.

    None waits for its turn, since the thread that has it may need a lock that the other holds.
    """
    if not _alone.acquire(blocking=False):
        yield False
        return
    try:
        yield True
    finally:
        try:
            _destroy_parked()
        finally:
            _alone.release()


def _destroy_parked() -> None:
    """Destroying a graph would break a capture. It also frees cuBLAS's workspaces for the graph's capture stream."""
    if not _parked or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
        return
    for lane, graphs in [_parked.pop() for _ in range(len(_parked))]:
        if lane.users:
            _parked.append((lane, graphs))
            continue
        lane.wait_for_replays()
        for graph in graphs:
            graph.destroy()


def current_capture() -> Capture | None:
    """The capture that the work issued here would become part of."""
    active = _active
    return active if active is not None and active.lane.is_capturing() else None


def release_cache() -> None:
    """Gives the device back what the allocator has cached, after work whose sizes will not come again."""
    if torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing():
        with alone() as is_alone:
            if is_alone:
                _empty_cache()


def _empty_cache() -> None:
    _destroy_parked()
    torch.cuda.empty_cache()


def outside_graphs(step: Step) -> None:
    """Calls `step`, which writes to tensors that exist already. A capture leaves that call to each replay."""
    if capture := current_capture():
        capture.insert(step)
    else:
        step()


class Stopwatch:
    """Times the work issued between its creation and `stop`, without waiting for the device."""

    def __init__(self, stream: torch.cuda.Stream) -> None:
        self._stream, self._events = stream, [torch.cuda.Event(enable_timing=True) for _ in range(2)]
        self._events[0].record(stream)
        self.cpu_seconds = -time.perf_counter()

    def stop(self) -> None:
        self.cpu_seconds += time.perf_counter()
        self._events[1].record(self._stream)

    def gpu_seconds(self) -> float:
        """It includes the gaps in which the device waited for the CPU."""
        self._events[1].synchronize()
        return self._events[0].elapsed_time(self._events[1]) / 1e3


class Recorder:
    """One device's graphs, and what deciding on them needs to know of it."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.main_lane = device, Lane(device)
        self._shared = SharedLanes([SharedLane(device, torch.cuda.Event()) for _ in range(SHARED_LANES)])
        self._live: weakref.WeakSet[Pool] = weakref.WeakSet()
        self._live_lock = threading.RLock()

    def new_pool(self, lane: Lane) -> Pool:
        with self._live_lock:
            self._live.add(pool := Pool(torch.cuda.graph_pool_handle(), lane))
        return pool

    def stopwatch(self) -> Stopwatch:
        return Stopwatch(torch.cuda.current_stream(self.device))

    def is_current(self) -> bool:
        """Whether the current stream is the default one, which is never being captured."""
        return _current_stream(self.device.index) == 0

    def shared_lane(self) -> SharedLane | None:
        """The current stream's. None if that is being captured."""
        stream = _current_stream(self.device.index)
        return None if stream and self._is_captured() else self._shared.choose(stream)

    def _is_captured(self) -> bool:
        if _current_device() == self.device.index:
            return torch.cuda.is_current_stream_capturing()
        with torch.cuda.device(self.device):
            return torch.cuda.is_current_stream_capturing()

    def allocated(self) -> int:
        return torch.cuda.memory_stats_as_nested_dict(self.device)["allocated_bytes"]["all"]["current"]

    def held(self) -> int:
        """The bytes that live graphs keep to themselves. `memory_allocated` counts few of them."""
        with self._live_lock:
            return sum(pool.nbytes for pool in self._live)

    def limit(self) -> int:
        """The bytes that this process could reserve, beside other processes and under any cap."""
        free, total = torch.cuda.mem_get_info(self.device)
        cap = int(total * torch.cuda.get_per_process_memory_fraction(self.device))
        return min(free + torch.cuda.memory_reserved(self.device), cap)

    def room(self) -> int:
        """The bytes that new graphs may hold. As many again stay free, for calls that cannot be replayed."""
        limit, held = self.limit(), self.held()
        return min(int(limit * MEMORY_SHARE) - held, (limit - self.allocated() - held) // 2)

    def has_memory_to_spare(self) -> bool:
        """Whether a step that needed three times the memory would still fit, as eager's may."""
        return 3 * torch.cuda.max_memory_allocated(self.device) + self.held() < self.limit()

    @contextlib.contextmanager
    def capture(self, pool: Pool) -> Iterator[Capture]:
        """For a thread that is `alone`. Nothing inside runs.

        It must have run before in this thread, so that its libraries have made their choices.
        """
        lane = pool.lane
        with without_collections(), holding_device_synchronization(lane.has_backward):
            _empty_cache()  # The pool takes the place of the memory that ordinary steps left cached.
            with lane.on_capture_stream():
                capture = Capture(functools.partial(begin_graph, self.device, pool.handle), lane)
                try:
                    with capture.running():
                        yield capture
                finally:
                    pool.nbytes = _reserved_by(pool)
        pool.first = pool.first or capture


def _reserved_by(pool: Pool) -> int:
    """The growth of `memory_reserved` would include what other threads allocate."""
    segments = torch.cuda.memory_snapshot(pool.handle, include_traces=False)
    return sum(one["total_size"] for one in segments if tuple(one["segment_pool_id"]) == tuple(pool.handle))


@functools.cache
def recorder(device: torch.device) -> Recorder | None:
    """None where graphs are untested, or where the allocator or a debugging setting rules them out."""
    if device.type != "cuda" or torch.version.hip or torch.cuda.get_allocator_backend() != "native":
        return None
    debugging = any(
        os.environ.get(name, "0") != "0" for name in ("CUDA_LAUNCH_BLOCKING", "PYTORCH_NO_CUDA_MEMORY_CACHING")
    )
    return None if debugging else Recorder(device)
