"""CUDA's driver, and one CUDA graph that is captured so that other threads do not notice."""

import ctypes
import functools
import sys
from typing import Any, Protocol

import torch

from normfuse.runtime.compat.cuda import begin_pool, cuda_accessors, end_pool, release_pool

_RELAXED_CAPTURE, _AUTO_FREE_ON_LAUNCH, _OUT_OF_MEMORY, _NON_BLOCKING = 2, 1, 2, 1

_, _current_stream = cuda_accessors()


class Graph(Protocol):
    """Captures the current stream from its creation until `end`, which any thread may call."""

    def end(self) -> None: ...

    def replay(self) -> None:
        """On the current stream."""

    def destroy(self) -> None: ...


def begin_graph(device: torch.device, pool: Any) -> Graph:
    return _DriverGraph(device, pool) if torch.__version__ < "2.13" else _TorchGraph(device, pool)


def private_stream(device: torch.device) -> torch.cuda.Stream:
    """One of normal priority, which graphs inherit. PyTorch's are shared, and with them their cuBLAS workspaces."""
    handle = ctypes.c_void_p()
    with torch.cuda.device(device):
        ensure_context(device.index)
        call("cuStreamCreate", ctypes.byref(handle), _NON_BLOCKING)
    return torch.cuda.ExternalStream(handle.value, device)


class _TorchGraph:
    def __init__(self, device: torch.device, pool: Any) -> None:
        self._graph, self._device, self._pool = torch.cuda.CUDAGraph(), device, pool
        self._filler = torch.empty(1, device=device)
        self._graph.capture_begin(pool, "relaxed")
        self._filler.zero_()  # PyTorch warns of an empty graph.

    def end(self) -> None:
        try:
            self._graph.capture_end()
        except RuntimeError:
            end_pool(self._device, self._pool)
            raise

    def replay(self) -> None:
        self._graph.replay()

    def destroy(self) -> None:
        del self._graph, self._filler


class _DriverGraph:
    """Before torch 2.13, `CUDAGraph` puts the default generator into a mode in which other threads' draws raise.

    It also aborts the process if memory runs out as it begins. So there the driver is called directly.
    """

    def __init__(self, device: torch.device, pool: Any) -> None:
        self._device, self._pool, self._executable = device, None, ctypes.c_void_p()
        self._stream = ctypes.c_void_p(torch.cuda.current_stream(device).cuda_stream)
        begin_pool(device, pool)
        self._pool = pool
        try:
            call("cuStreamBeginCapture_v2", self._stream, _RELAXED_CAPTURE)
        except RuntimeError:
            end_pool(device, pool)
            raise

    def end(self) -> None:
        graph = ctypes.c_void_p()
        try:
            call("cuStreamEndCapture", self._stream, ctypes.byref(graph))
            flags = ctypes.c_ulonglong(_AUTO_FREE_ON_LAUNCH)
            call("cuGraphInstantiateWithFlags", ctypes.byref(self._executable), graph, flags)
        finally:
            end_pool(self._device, self._pool)
            if graph:
                library().cuGraphDestroy(graph)

    def replay(self) -> None:
        with torch.cuda.device(self._device):
            call("cuGraphLaunch", self._executable, ctypes.c_void_p(_current_stream(self._device.index)))

    def destroy(self) -> None:
        executable, pool, self._executable, self._pool = self._executable, self._pool, ctypes.c_void_p(), None
        if executable:
            library().cuGraphExecDestroy(executable)
        if pool is not None:
            release_pool(self._device, pool)

    def __del__(self, exiting: Any = sys.is_finalizing) -> None:
        if not exiting():
            self.destroy()


@functools.cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def ensure_context(device: int) -> None:
    context = ctypes.c_void_p()
    call("cuCtxGetCurrent", ctypes.byref(context))
    if not context:
        call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
        call("cuCtxSetCurrent", context)


def call(name: str, *arguments: Any) -> None:
    if status := getattr(library(), name)(*arguments):
        text = ctypes.c_char_p()
        library().cuGetErrorString(status, ctypes.byref(text))
        error = torch.OutOfMemoryError if status == _OUT_OF_MEMORY else RuntimeError
        raise error(f"{name} failed: {(text.value or b'').decode()}")
