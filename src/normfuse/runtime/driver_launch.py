"""Launches a kernel through CUDA's driver. Triton 3.6 would first build a C launcher for it, in half a second."""

import ctypes
import struct
import threading
from collections.abc import Sequence
from ctypes import c_uint, c_void_p
from typing import Any

from normfuse.runtime import cuda_driver

_SLOT = 8
_FORMATS = {"u1": "?7x", "i1": "?7x", "i32": "i4x", "i64": "q", "u64": "Q", "fp32": "f4x", "constexpr": "?7x"}
"""By Triton's name for a type. A constant takes a slot that the kernel does not get."""
_PROGRAMMATIC_STREAM_SERIALIZATION = 6
_DEPENDENT = ctypes.create_string_buffer(struct.pack("i4xi60x", _PROGRAMMATIC_STREAM_SERIALIZATION, 1))
"""A `CUlaunchAttribute`."""


class _Config(ctypes.Structure):
    """`CUlaunchConfig`."""

    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", c_void_p),
        ("attribute_count", c_uint),
    )


def _layout(types: Sequence[str]) -> struct.Struct:
    return struct.Struct("".join("Q" if name.startswith("*") else _FORMATS[name] for name in types))


class DriverLaunch:
    """Each argument has a slot in memory. A call fills those before the fixed ones."""

    def __init__(
        self, function: int, device: int, programs: int, metadata: Any, types: Sequence[str], fixed: Sequence[Any]
    ) -> None:
        """`metadata` and `types` are Triton's. Tuples among the types and arguments have been flattened."""
        varying, self._device, self._lock = len(types) - len(fixed), device, threading.Lock()
        self._slots = ctypes.create_string_buffer(_SLOT * (len(types) + 2))
        _layout(types[varying:]).pack_into(self._slots, _SLOT * varying, *fixed)
        self._fill = _layout(types[:varying]).pack_into
        # Triton's kernels end in two pointers to scratch memory, which ours do not use.
        passed = [index for index, name in enumerate((*types, "*", "*")) if name != "constexpr"]
        addresses = (c_void_p * len(passed))(*(ctypes.addressof(self._slots) + _SLOT * index for index in passed))
        self._config = _Config(
            (programs, 1, 1), (32 * metadata.num_warps, 1, 1), metadata.shared,
            attributes=ctypes.addressof(_DEPENDENT), attribute_count=metadata.launch_pdl,
        )  # fmt: skip
        self._arguments = ctypes.byref(self._config), c_void_p(function), addresses, None
        self._launch = cuda_driver.library().cuLaunchKernelEx

    def __call__(self, stream: int, *arguments: Any) -> None:
        with self._lock:
            self._fill(self._slots, 0, *arguments)
            self._config.stream = stream
            if self._launch(*self._arguments):  # A new thread has no context yet. Any other error comes again.
                cuda_driver.ensure_context(self._device)
                cuda_driver.call("cuLaunchKernelEx", *self._arguments)
