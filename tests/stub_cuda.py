"""Runs Triton's real compiler, caches and launchers over `stub_cuda.c`, with CPU tensors, in a process with no GPU."""

import contextlib
import ctypes
import os
import subprocess
from pathlib import Path

import torch
import triton

from normfuse.runtime import launch


def install(folder):
    """Gives this process sm_89 devices of any index, and an empty kernel cache. Returns the stub library."""
    from triton.backends.nvidia import driver

    assert not torch.cuda.is_available()  # PyTorch remembers this answer, and never meets the stub.
    path, include = Path(folder, "libcuda.so.1"), Path(driver.__file__).with_name("include")
    flags = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", f"-I{include}"]
    subprocess.run(["cc", *flags, Path(__file__).with_suffix(".c"), "-o", path], check=True)
    os.environ.update(TRITON_LIBCUDA_PATH=str(folder), TRITON_CACHE_DIR=str(Path(folder, "cache")))
    library = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)

    @contextlib.contextmanager
    def on_device(device):
        before = library.get_device()
        library.set_device(device.index)
        try:
            yield
        finally:
            library.set_device(before)

    active = driver.CudaDriver()
    active.get_current_device = launch._current_device = library.get_device
    active.get_current_stream = launch._current_stream = lambda index: 0
    active.get_device_capability = lambda index: (8, 9)
    triton.runtime.driver.set_active(active)
    torch.cuda.device = on_device
    return library
