"""CUDA's streams and memory pools, and its libraries' switches."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from normfuse.runtime.compat.autograd import in_backward
from normfuse.runtime.compat.names import find

_SWITCHES = [
    find(f"_C._get_{name}", lambda: None)
    for name in (
        *("cudnn_enabled", "cudnn_benchmark", "cudnn_deterministic", "deterministic_algorithms"),
        *("cublas_allow_fp16_accumulation", "blas_preferred_backend"),
        *(f"{name}_sdp_enabled" for name in ("flash", "mem_efficient", "math", "cudnn")),
        *(f"cublas_allow_{name}_reduced_precision_reduction" for name in ("fp16", "bf16")),
    )
]
_attention_order = find("_C._get_sdp_priority_order", tuple)
# The public flags for TF32 raise once their two styles have been mixed.
_precision = find("_C._get_fp32_precision_getter", lambda *_: None)
_SWITCHES += [functools.partial(_precision, "cuda", kind) for kind in ("matmul", "conv")]


def cuda_accessors() -> tuple[Callable[[], int], Callable[[int], int]]:
    """The quickest functions for the current CUDA device, and for a device's current stream handle."""
    return (
        getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device),
        getattr(torch._C, "_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream),
    )


def begin_pool(device: torch.device, pool: Any) -> None:
    """Until `end_pool`, the current stream allocates from `pool`. That lives until as many calls of `release_pool`."""
    torch._C._cuda_beginAllocateCurrentStreamToPool(device.index, pool)


def end_pool(device: torch.device, pool: Any) -> None:
    with contextlib.suppress(RuntimeError):  # After a capture that failed, PyTorch may have done this already.
        torch._C._cuda_endAllocateToPool(device.index, pool)


def release_pool(device: torch.device, pool: Any) -> None:
    torch._C._cuda_releasePool(device.index, pool)


@contextlib.contextmanager
def holding_device_synchronization(needs_autograd: bool) -> Iterator[None]:
    """CUDA refuses to synchronize a device during a capture. Inside, other threads that try wait until the end.

    Autograd's thread does not, if the capture needs it.
    """
    done, owner = threading.Event(), threading.get_ident()

    def later(synchronize: Callable[..., None], *arguments: Any) -> None:
        if threading.get_ident() != owner and not (needs_autograd and in_backward()):
            done.wait()
        synchronize(*arguments)

    originals = {name: getattr(torch._C, name) for name in ("_cuda_synchronize", "_accelerator_synchronizeDevice")}
    vars(torch._C).update({name: functools.partial(later, original) for name, original in originals.items()})
    try:
        yield
    finally:
        vars(torch._C).update(originals)
        done.set()


def convolves_in_tf32() -> bool:
    return _precision("cuda", "conv") == "tf32"


def uses_tf32() -> bool:
    return convolves_in_tf32() or _precision("cuda", "matmul") == "tf32"


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    owners: Any = (torch.backends.cudnn.conv, torch.backends.cudnn.rnn, torch.backends.cuda.matmul)  # type: ignore[attr-defined]
    with contextlib.ExitStack() as stack:
        for owner in [owner for owner in owners if owner.fp32_precision == "tf32"]:
            owner.fp32_precision = "ieee"
            stack.callback(setattr, owner, "fp32_precision", "tf32")
        yield


def library_settings() -> tuple[Any, ...]:
    """The switches by which cuDNN, cuBLAS and attention choose their kernels."""
    return *[get() for get in _SWITCHES], *_attention_order()
