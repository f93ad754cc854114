"""Everything that normfuse uses of Triton beyond its documented interface."""

import collections
import contextlib
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import triton
import triton.language as tl
from triton.runtime import build

from normfuse.runtime.profiles import Unsupported

VERSION = tuple(int(part) for part in triton.__version__.split(".")[:2])
DIRECT_LAUNCH_VERSIONS = ((3, 6), (3, 7), (3, 8))


def _isolate_launchers() -> None:
    """Makes Triton load its launchers one at a time, each into a module of its own. The C builds stay parallel.

    Up to Triton 3.6, all launchers are extension modules of one name. When Python loads one of them a second time, it
    overwrites the module of that name in `sys.modules`, from which another thread may be about to take its launcher.
    A lock around our own loads would not stop the user's threads or Inductor's, so this wraps Triton's loader itself.
    """
    load, lock = build._load_module_from_path, threading.Lock()

    def load_alone(name: str, path: str) -> Any:
        if name != "__triton_launcher":
            return load(name, path)
        with lock:
            sys.modules.pop(name, None)
            try:
                return load(name, path)
            finally:
                sys.modules.pop(name, None)

    build._load_module_from_path = load_alone


if hasattr(build, "_load_module_from_path"):
    _isolate_launchers()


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
    """Yields `submit(device, kernel, arguments, options)`. At the end each is loaded, or is left to its first call."""
    submitted: dict[Any, tuple[torch.device, Any]] = {}
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, 16), "normfuse-compile")
    # A mode compiles equal kernels once, whatever their devices, but a kernel can be loaded on only one.
    modes: dict[torch.device, Any] = collections.defaultdict(lambda: triton.AsyncCompileMode(pool))

    def submit(device: torch.device, kernel: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        from triton.runtime._async_compile import active_mode

        token = active_mode.set(modes[device])
        try:
            submitted[kernel.run(*arguments, grid=(1,), warmup=True, **options)] = device, kernel
        finally:
            active_mode.reset(token)

    def load(compiled: Any, device: torch.device) -> Any:
        # Triton 3.6 builds a launcher for each kernel, with the C compiler.
        with torch.cuda.device(device):
            return (compiled.result() if isinstance(compiled, triton.FutureKernel) else compiled).run

    with pool:
        try:
            yield submit
        finally:
            loads = {compiled: pool.submit(load, compiled, device) for compiled, (device, _) in submitted.items()}
            failures = []
            for compiled, (device, kernel) in submitted.items():
                error = loads[compiled].exception()
                if error and not isinstance(error, triton.OutOfResources):  # `Launch` has a fallback for that.
                    _forget(kernel, device, compiled)
                    failures.append(f"{kernel.__name__} ({type(error).__name__}: {error})")
    if failures:
        message = f"normfuse could not precompile {failures[0]}, and will try again when the kernel is called"
        warnings.warn(message, RuntimeWarning, stacklevel=1)


def _forget(kernel: Any, device: torch.device, compiled: Any) -> None:
    """Triton would keep a failed compilation or a half-loaded kernel in its cache, and raise on every call."""
    cache = kernel.device_caches[device.index][0]
    failed = (compiled, compiled.kernel) if isinstance(compiled, triton.FutureKernel) else (compiled,)
    for key, entry in list(cache.items()):
        if entry in failed:
            cache.pop(key, None)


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
