"""A lane is a capture stream, and the order in which the graphs that were captured on it run.

Those graphs share cuBLAS's workspace, and may share memory pools, so no two of them may run at once.
"""

import contextlib
import functools
import itertools
import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch

from normfuse.runtime.compat.cuda import begin_pool, cuda_accessors, end_pool
from normfuse.runtime.cuda_driver import private_stream

SHARED_LANES = 4
"""This many streams' replays can overlap on a device. Each lane takes a pool for each region."""

T = TypeVar("T")

_, _current_stream = cuda_accessors()


class Lane:
    """The main thread's lane. Its graphs are replayed on the default stream, which orders them."""

    has_backward = True
    """Whether its captures may need autograd's thread."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.users: list[None] = []
        """An item for each `on_capture_stream` under way."""

    @functools.cached_property
    def _stream(self) -> torch.cuda.Stream:
        return private_stream(self.device)

    @functools.cached_property
    def _workspaces(self) -> Any:
        """Graphs point into cuBLAS's workspace, which PyTorch frees at various times.

        So it is allocated in this pool, which lives for good, and where nothing else that matters can take its place.
        """
        return torch.cuda.graph_pool_handle()

    def is_capturing(self) -> bool:
        return _current_stream(self.device.index) == self._stream.cuda_stream

    def wait_for_replays(self) -> None:
        """The allocator waits only for a pool's own stream before it unmaps the pool's memory."""
        self._stream.wait_stream(torch.cuda.default_stream(self.device))

    @contextlib.contextmanager
    def on_capture_stream(self) -> Iterator[None]:
        """Work inside follows, and is followed by, that of the current stream."""
        self.users.append(None)
        try:
            self._allocate_workspaces()
            with self._switched():
                yield
        finally:
            self.users.pop()

    def _allocate_workspaces(self) -> None:
        with self._switched():
            begin_pool(self.device, self._workspaces)
            try:
                _multiply(self.device, self.has_backward)
            finally:
                end_pool(self.device, self._workspaces)

    @contextlib.contextmanager
    def _switched(self) -> Iterator[None]:
        outer = torch.cuda.current_stream(self.device)
        self._stream.wait_stream(outer)
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            outer.wait_stream(self._stream)


class SharedLane(Lane):
    """For calls without gradients, from any thread and stream. A lock orders them on the CPU, an event on the GPU."""

    has_backward = False

    def __init__(self, device: torch.device, event: torch.cuda.Event) -> None:
        super().__init__(device)
        self.chosen_by: int | None = None
        self.chosen_at = 0
        self._lock, self._done = threading.Lock(), event
        self._handle: int | None = None
        self._caller: Any = None

    def in_turn(self, work: Callable[..., T], *arguments: Any) -> T:
        """What `work` issues on the current stream runs after all the lane's earlier work, and before any later."""
        with self._lock:
            stream = self._callers_stream()
            self._done.wait(stream)  # Even for the same handle, which CUDA's per-thread streams all have.
            try:
                return work(*arguments)
            finally:
                self._done.record(stream)

    def wait_for_replays(self) -> None:
        self._done.wait(self._stream)

    def _allocate_workspaces(self) -> None:
        """That product may write to a workspace which a replay is using."""
        self.in_turn(super()._allocate_workspaces)

    def _callers_stream(self) -> torch.cuda.Stream:
        if (handle := _current_stream(self.device.index)) != self._handle:
            self._caller, self._handle = torch.cuda.current_stream(self.device), handle
        return self._caller


class SharedLanes:
    """A stream keeps its lane until another takes it, which takes the one that has gone unused the longest.

    Threads may race here. The choice decides only which calls can overlap.
    """

    def __init__(self, lanes: Sequence[SharedLane]) -> None:
        self._lanes, self._clock = lanes, itertools.count(1)

    def choose(self, stream: int) -> SharedLane:
        for lane in self._lanes:
            if lane.chosen_by == stream:
                break
        else:
            lane = min(self._lanes, key=operator.attrgetter("chosen_at"))
        lane.chosen_by, lane.chosen_at = stream, next(self._clock)
        return lane


def _multiply(device: torch.device, backward: bool) -> None:
    """Makes cuBLAS and cuBLASLt allocate their workspaces, in this thread, and with `backward` in autograd's."""
    with torch.set_grad_enabled(backward), torch.autocast("cuda", enabled=False):
        matrix = torch.ones(16, 16, dtype=torch.float16, device=device, requires_grad=backward)
        product = torch.addmm(matrix[0], matrix, matrix) @ matrix
        if backward:
            torch.autograd.grad(product.sum(), matrix)
