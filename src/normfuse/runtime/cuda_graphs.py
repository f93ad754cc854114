"""Captures work as a series of CUDA graphs and ordinary calls, to be replayed on the device's default stream."""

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

from normfuse.runtime.compat.cuda import begin_pool, cuda_accessors, end_pool, holding_device_synchronization
from normfuse.runtime.cuda_driver import Graph, begin_graph, private_stream
from normfuse.runtime.python import without_collections

MEMORY_SHARE = 0.25
"""Of the memory that the process may use, all graphs together hold at most this."""

Step = Callable[[], Any]

_, _current_stream = cuda_accessors()
_parked: list[list[Graph]] = []
_active: "tuple[Recorder, Capture] | None" = None


class Pool:
    """Memory for captures that are never in use together. It lives as long as any of them does."""

    def __init__(self, handle: Any) -> None:
        self.handle, self.nbytes, self.most_kept_bytes = handle, 0, 0
        self.lock = threading.Lock()
        """Held by the call whose values lie in it."""


class Capture:
    """Graphs that must be replayed in their order."""

    def __init__(self, begin: Callable[[], Graph]) -> None:
        self.before_insert: Step | None = None
        self.before_release: Step | None = None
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
    def running(self, recorder: "Recorder") -> Iterator["Capture"]:
        global _active
        self._open, _active = self._begin(), (recorder, self)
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
        if exiting() or self.before_release is None:
            return
        if _active or torch.cuda.is_current_stream_capturing():  # Destroying a graph now would break that capture.
            _parked.append(self._graphs)
        else:
            self.before_release()


def current_capture() -> Capture | None:
    """The capture that the work issued here would become part of."""
    active = _active
    return active[1] if active is not None and active[0].is_capturing() else None


def release_cache() -> None:
    """Gives the device back what the allocator has cached, after work whose sizes will not come again."""
    if torch.cuda.is_initialized() and not (_active or torch.cuda.is_current_stream_capturing()):
        _parked.clear()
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
        self.device = device
        self._stream = private_stream(device)
        self._workspaces = torch.cuda.graph_pool_handle()
        self._live: weakref.WeakSet[Pool] = weakref.WeakSet()
        self.stopwatch = functools.partial(Stopwatch, torch.cuda.default_stream(device))

    def new_pool(self) -> Pool:
        self._live.add(pool := Pool(torch.cuda.graph_pool_handle()))
        return pool

    def is_current(self) -> bool:
        """Replays on one stream cannot race for their memory. And the default stream is never being captured."""
        return _current_stream(self.device.index) == 0

    def is_capturing(self) -> bool:
        return _current_stream(self.device.index) == self._stream.cuda_stream

    def allocated(self) -> int:
        return torch.cuda.memory_stats_as_nested_dict(self.device)["allocated_bytes"]["all"]["current"]

    def held(self) -> int:
        """The bytes that live graphs keep to themselves. `memory_allocated` counts few of them."""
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
    def on_capture_stream(self) -> Iterator[None]:
        """Work inside follows, and is followed by, that of the current stream."""
        outer = torch.cuda.current_stream(self.device)
        self._stream.wait_stream(outer)
        try:
            with torch.cuda.stream(self._stream):
                # Graphs point into cuBLAS's workspace, which PyTorch frees at various times. So it is allocated in a
                # pool that lives for good, where nothing else that matters can take its place.
                begin_pool(self.device, self._workspaces)
                try:
                    _multiply(self.device)
                finally:
                    end_pool(self.device, self._workspaces)
                yield
        finally:
            outer.wait_stream(self._stream)

    @contextlib.contextmanager
    def capture(self, pool: Pool) -> Iterator[Capture]:
        """Nothing inside runs. It must have run before, so that its libraries have made their choices."""
        capture = Capture(functools.partial(begin_graph, self.device, pool.handle))
        with without_collections(), holding_device_synchronization(), self.on_capture_stream():
            release_cache()  # The pool takes the place of the memory that ordinary steps left cached.
            before = torch.cuda.memory_reserved(self.device)
            try:
                with capture.running(self):
                    yield capture
            finally:
                pool.nbytes += torch.cuda.memory_reserved(self.device) - before
        # The allocator waits only for the pool's own stream before it unmaps the pool's memory.
        capture.before_release = lambda: self._stream.wait_stream(torch.cuda.default_stream(self.device))


def _multiply(device: torch.device) -> None:
    """Makes cuBLAS and cuBLASLt allocate their workspaces, in this thread and in autograd's."""
    with torch.enable_grad(), torch.autocast("cuda", enabled=False):
        matrix = torch.ones(16, 16, dtype=torch.float16, device=device, requires_grad=True)
        torch.autograd.grad(torch.addmm(matrix[0], matrix, matrix).sum(), matrix)


@functools.cache
def recorder(device: torch.device) -> Recorder | None:
    """None where graphs are untested, or where the allocator or a debugging setting rules them out."""
    if device.type != "cuda" or torch.version.hip or torch.cuda.get_allocator_backend() != "native":
        return None
    debugging = any(
        os.environ.get(name, "0") != "0" for name in ("CUDA_LAUNCH_BLOCKING", "PYTORCH_NO_CUDA_MEMORY_CACHING")
    )
    return None if debugging else Recorder(device)
