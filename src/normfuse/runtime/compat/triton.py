"""Everything that normfuse uses of Triton beyond its documented interface."""

import collections
import contextlib
import itertools
import operator
import os
import pkgutil
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import triton
import triton.language as tl
from triton.runtime import build

from normfuse.runtime.driver_launch import DriverLaunch
from normfuse.runtime.profiles import Unsupported

VERSION = tuple(int(part) for part in triton.__version__.split(".")[:2])
DIRECT_LAUNCH_VERSIONS = ((3, 6), (3, 7), (3, 8), (3, 9))
_USED_LATER = ("triton:AsyncCompileMode", "triton:FutureKernel", "triton.runtime._async_compile:active_mode")

Direct = Callable[..., None]
"""Takes a stream, and then the addresses and numbers that vary from call to call, with no tuple or None."""
_functions: dict[Any, int] = {}
_starting = threading.Lock()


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


def _mend_interpreter() -> None:
    """It labels a scalar comparison with its operands' type, and so broadcasts it to a mask that Triton 3.9 refuses."""
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    splat = InterpreterBuilder.create_splat

    def splat_flags(builder: Any, block: Any, scalar: Any) -> Any:
        return splat(builder, block, TensorHandle(scalar.data, tl.int1) if scalar.data.dtype == bool else scalar)

    InterpreterBuilder.create_splat = splat_flags


if VERSION >= (3, 9) and not isinstance(tl.sum, triton.JITFunction):
    _mend_interpreter()


def _calls_driver(device: torch.device) -> bool:
    """Later versions have one launcher for all kernels."""
    return VERSION == (3, 6) and device.type == "cuda" and not torch.version.hip


def _takes_scratch(compiled: Any) -> bool:
    """As it does under Triton's own profiler."""
    return bool(compiled.metadata.global_scratch_size or compiled.metadata.profile_scratch_size)


def _flat(values: Iterable[Any], types: Iterable[Any]) -> list[Any]:
    """A tuple that is a constant stays whole."""
    pairs = zip(values, types, strict=True)
    return [item for value, name in pairs for item in (_flat(value, name) if isinstance(name, tuple) else [value])]


def _load(compiled: Any, device: torch.device) -> int:
    """The kernel's address on the current device."""
    if compiled not in _functions:
        from triton.compiler.compiler import max_shared_mem

        metadata, limit = compiled.metadata, max_shared_mem(device.index)
        if metadata.shared > limit:
            raise triton.OutOfResources(metadata.shared, limit, "shared memory")
        load = triton.runtime.driver.active.utils.load_binary
        _, function, _, _, most_threads = load(compiled.name, compiled.kernel, metadata.shared, device.index)
        if 32 * metadata.num_warps > most_threads:
            raise triton.OutOfResources(32 * metadata.num_warps, most_threads, "threads")
        _functions[compiled] = function
    return _functions[compiled]


def _driver_launch(compiled: Any, device: torch.device, programs: int, fixed: Sequence[Any]) -> DriverLaunch:
    types = list(compiled.src.signature.values())
    values = [
        v.data_ptr() if isinstance(v, torch.Tensor) else v for v in _flat(fixed, types[len(types) - len(fixed) :])
    ]
    flat = _flat(types, types)
    varying = [name for name in flat[: len(flat) - len(values)] if name != "constexpr"]
    slots = varying + flat[len(flat) - len(values) :]
    return DriverLaunch(_load(compiled, device), device.index, programs, compiled.metadata, slots, values)


def launch(kernel: Any, device: torch.device, programs: int, arguments: Sequence[Any], options: dict[str, Any]) -> Any:
    """`kernel[(programs,)](*arguments, **options)`, where `device` is the current one."""
    if _calls_driver(device) and isinstance(kernel, triton.JITFunction):
        compiled = kernel.run(*arguments, grid=(1,), warmup=True, **options)
        if not _takes_scratch(compiled):
            stream = triton.runtime.driver.active.get_current_stream(device.index)
            _driver_launch(compiled, device, programs, arguments)(stream)
            return compiled
    return kernel[(programs,)](*arguments, **options)


def require_fit(kernel: Any, arguments: Sequence[Any], options: dict[str, Any], shared_memory: int) -> None:
    """Raises what Triton would on a device with only this much shared memory. The interpreter uses none."""
    if isinstance(kernel, triton.JITFunction):
        needed = kernel.run(*arguments, grid=(1,), warmup=True, **options).metadata.shared
        if needed > shared_memory:
            raise triton.OutOfResources(needed, shared_memory, "shared memory")


def direct_launcher(compiled: Any, device: torch.device, programs: int, fixed: Sequence[Any]) -> Direct | None:
    """For a kernel that has run. None if this Triton's launcher is unknown."""
    if VERSION not in DIRECT_LAUNCH_VERSIONS:
        return None
    if _calls_driver(device) and not _takes_scratch(compiled):
        return _driver_launch(compiled, device, programs, fixed)
    # The Nones stand for a profiler's launch metadata and its two hooks.
    run, head = compiled.run, (compiled.function, compiled.packed_metadata, None, None, None)
    types = list(compiled.src.signature.values())
    places = itertools.count(1)

    def picker(name: Any) -> Callable[[tuple], Any]:
        if isinstance(name, tuple):
            parts = list(map(picker, name))
            return lambda given: tuple([part(given) for part in parts])
        return operator.itemgetter(0 if name == "constexpr" else next(places))

    varying = tuple(types[: len(types) - len(fixed)])
    pick = picker(varying)
    if len(varying) > 1 and tuple not in map(type, varying):  # The same in one call.
        pick = operator.itemgetter(*pick(tuple(range(next(places)))))
    return lambda stream, *arguments: run(programs, 1, 1, stream, *head, *pick((None, *arguments)), *fixed)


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
        compiled = compiled.result() if isinstance(compiled, triton.FutureKernel) else compiled
        with torch.cuda.device(device):
            return _load(compiled, device) if _calls_driver(device) else compiled.run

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


def get_ready() -> None:
    """Before its first kernel, Triton hashes its own files and builds a C module. A thread can do that meanwhile."""
    from triton.runtime.cache import triton_key

    def work() -> None:
        with _starting, contextlib.suppress(Exception):  # `prove_working` will raise it again.
            triton_key()
            triton.runtime.driver.active.get_current_device  # noqa: B018

    threading.Thread(target=work, name="normfuse-start", daemon=True).start()


@triton.jit
def _nothing(unused: tl.tensor) -> None:
    pass


def require_tuples(user: str) -> None:
    """Cambricon's Triton may be too old for kernels that take tuples. Their modules call this as they load."""
    if VERSION < (3, 4):
        raise Unsupported(f"{user} needs Triton 3.4 for tuple arguments, and this is {triton.__version__}")


def prove_working(device: torch.device, interpreted: bool, oldest: tuple[int, int]) -> None:
    """Raises whatever stops Triton from building and launching a kernel on `device`."""
    if oldest > VERSION:
        raise RuntimeError(f"version {triton.__version__} is older than {oldest[0]}.{oldest[1]}")
    # Triton's own functions become interpreted or compiled for good when it is imported.
    if isinstance(tl.sum, triton.JITFunction) == interpreted:
        raise RuntimeError("TRITON_INTERPRET changed after Triton was imported")
    if not interpreted:
        for name in _USED_LATER if VERSION >= (3, 6) else ():
            pkgutil.resolve_name(name)
        with _starting, torch.get_device_module(device).device(device):
            launch(_nothing, device, 1, (0,), {"enable_fp_fusion": True} if device.type == "cuda" else {})
