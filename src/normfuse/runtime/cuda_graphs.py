"""Captures steps as CUDA graphs, to be replayed on the device's default stream."""

import contextlib
import functools
import gc
import os
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from normfuse.runtime import torch_private

MEMORY_SHARE = 0.25
"""Of the device's memory, all graphs together hold at most this."""

_current_device, _current_stream = torch_private.cuda_accessors()
_parked: list[Any] = []


class Graphs:
    """Steps that share one memory pool, and must be replayed in their order."""

    def __init__(self, graphs: list[Any], count: int, nbytes: int) -> None:
        self.steps: list[Callable[[], None]] = [graph.replay for graph in graphs[-count:]]
        self.nbytes = nbytes
        self._graphs = graphs

    def __del__(self, capturing: Callable[[], bool] = torch.cuda.is_current_stream_capturing) -> None:
        with contextlib.suppress(Exception):  # The interpreter may be shutting down.
            if capturing():  # Destroying a graph now would break the capture that the garbage collector interrupted.
                _parked.append(self._graphs)


class Recorder:
    """One device's graphs, and what deciding on them needs to know of it."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.generator = torch.cuda.default_generators[device.index]
        # Few programs use streams of high priority, so this one's cuBLAS workspace is ours alone.
        self._stream = torch.cuda.Stream(device, priority=-1)
        self._workspaces: tuple[Any, Any] | None = None
        self._live: weakref.WeakSet[Graphs] = weakref.WeakSet()

    def is_current(self) -> bool:
        """Replays on one stream cannot race for their memory. And the default stream is never being captured."""
        return _current_device() == self.device.index and _current_stream(self.device.index) == 0

    def synchronize(self) -> None:
        torch.cuda.current_stream(self.device).synchronize()

    def allocated(self) -> int:
        return torch.cuda.memory_allocated(self.device)

    def held(self) -> int:
        """The bytes that live graphs keep to themselves. `memory_allocated` counts few of them."""
        return sum(graphs.nbytes for graphs in self._live)

    def room(self) -> int:
        """The bytes that new graphs may hold. As many again stay free, for calls that cannot be replayed."""
        free, total = torch.cuda.mem_get_info(self.device)
        spare = free + torch.cuda.memory_reserved(self.device) - self.allocated() - self.held()
        return min(int(total * MEMORY_SHARE) - self.held(), spare // 2)

    def capture(self, steps: Sequence[Callable[[], None]]) -> Graphs:
        """Nothing runs. Each step must have run before, so that its libraries have made their choices."""
        _parked.clear()
        _multiply(self.device)
        torch.cuda.empty_cache()  # The graphs' pool takes the place of the memory that ordinary steps left cached.
        collects = gc.isenabled()
        gc.disable()
        try:
            with torch.cuda.stream(self._stream):
                # Graphs point into cuBLAS's workspace, which PyTorch frees at various times. So it is allocated in a
                # pool that lives for good, where nothing else that matters can take its place.
                pool = self._workspaces[0] if self._workspaces else torch.cuda.graph_pool_handle()
                first = self._capture(functools.partial(_multiply, self.device), pool)
                self._workspaces = self._workspaces or (pool, first)
                pool, before = torch.cuda.graph_pool_handle(), torch.cuda.memory_reserved(self.device)
                captured = [first, *(self._capture(step, pool) for step in steps)]
        finally:
            if collects:
                gc.enable()
        graphs = Graphs(captured, len(steps), torch.cuda.memory_reserved(self.device) - before)
        self._live.add(graphs)
        return graphs

    def _capture(self, step: Callable[[], None], pool: Any) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(pool, "thread_local")  # A data loader's thread may go on pinning memory.
        try:
            step()
        finally:
            try:
                graph.capture_end()
            except RuntimeError:
                # The allocator and the random number generator still believe that they are being captured.
                torch_private.stop_allocating_to(self.device, pool)
                self._capture(lambda: torch.zeros(1, device=self.device).zero_(), torch.cuda.graph_pool_handle())  # type: ignore[arg-type]
                raise
        return graph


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
