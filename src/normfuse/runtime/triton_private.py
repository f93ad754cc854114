"""Everything that normfuse uses of Triton beyond its documented interface."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import triton
import triton.language as tl

from normfuse.runtime.profiles import Unsupported

VERSION = tuple(int(part) for part in triton.__version__.split(".")[:2])
DIRECT_LAUNCH_VERSIONS = ((3, 6), (3, 7), (3, 8))


def direct_launcher(compiled: Any) -> tuple[Callable[..., None], tuple[Any, ...]] | None:
    """`run, head` such that `run(*grid, stream, *head, *arguments)` launches `compiled`; None if that is unknown."""
    if VERSION not in DIRECT_LAUNCH_VERSIONS:
        return None
    try:
        # The Nones stand for a profiler's launch metadata and its two hooks.
        run, metadata = compiled.run, (compiled.packed_metadata, None, None, None)
        if VERSION == (3, 6) and not (torch.version.hip or run.global_scratch_size or run.profile_scratch_size):
            # The Python around this C function only allocates scratch, yet costs a host-bound ResNet 7% of its step.
            return run.launch, (compiled.function, run.launch_cooperative_grid, run.launch_pdl, None, None, *metadata)
        return run, (compiled.function, *metadata)
    except AttributeError:
        return None


@contextlib.contextmanager
def compiling_in_parallel() -> Iterator[Callable[..., None]]:
    """Yields `submit(device, kernel, arguments, options)`. At the end all are compiled and loaded, or have failed."""
    submitted: dict[int, tuple[torch.device, Any]] = {}

    def submit(device: torch.device, kernel: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        compiled = kernel.run(*arguments, grid=(1,), warmup=True, **options)
        submitted[id(compiled)] = device, compiled

    def load(device: torch.device, compiled: Any) -> Any:
        # Triton 3.6 builds a launcher for each kernel, with the C compiler.
        with contextlib.suppress(Exception), torch.cuda.device(device):
            return (compiled.result() if isinstance(compiled, triton.FutureKernel) else compiled).run

    with ThreadPoolExecutor(min(os.cpu_count() or 1, 16), "normfuse-compile") as pool:
        with triton.AsyncCompileMode(pool, ignore_errors=True):
            yield submit
        for entry in submitted.values():
            pool.submit(load, *entry)


def start_hashing() -> None:
    """Before its first kernel, Triton spends a second hashing its own files. A thread can do that meanwhile."""
    from triton.runtime.cache import triton_key

    threading.Thread(target=triton_key, name="normfuse-hash", daemon=True).start()


@triton.jit
def _nothing(unused: tl.tensor) -> None:
    pass


def require_tuples(user: str) -> None:
    """Cambricon's Triton may be too old for kernels that take tuples. Their modules call this as they load."""
    if VERSION < (3, 4):
        raise Unsupported(f"{user} needs Triton 3.4 for tuple arguments, and this is {triton.__version__}")


def prove_working(device: torch.device, interpreted: bool, oldest: tuple[int, int] = (3, 6)) -> None:
    """Raises whatever stops Triton from building and launching a kernel on `device`."""
    if oldest > VERSION:
        raise RuntimeError(f"version {triton.__version__} is older than {oldest[0]}.{oldest[1]}")
    # Triton's own functions become interpreted or compiled for good when it is imported.
    if isinstance(tl.sum, triton.JITFunction) == interpreted:
        raise RuntimeError("TRITON_INTERPRET changed after Triton was imported")
    if not interpreted:
        with torch.get_device_module(device).device(device):
            _nothing[(1,)](0)
