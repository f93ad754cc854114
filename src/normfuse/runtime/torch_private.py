"""Everything that normfuse uses of PyTorch beyond its documented interface, with the public way where there is one."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad

missing: list[str] = []
"""The private names that this PyTorch lacks."""


def _find(path: str, fallback: Any) -> Any:
    try:
        return functools.reduce(getattr, path.split("."), torch)
    except AttributeError:
        missing.append(path)
        return fallback


_transforms_active = _find("_C._are_functorch_transforms_active", lambda: False)
_is_batched = _find("_C._functorch.is_legacy_batchedtensor", lambda tensor: False)
_dispatch_depth = _find("_C._len_torch_dispatch_stack", lambda: 0)
_dispatch_mode = _find("_C._get_dispatch_mode", lambda key: None)
_TRACING_MODES = [_find(f"_C._TorchDispatchModeKey.{name}", None) for name in ("FAKE", "PROXY", "FUNCTIONAL")]
_jit_tracing = _find("_C._is_tracing", torch.jit.is_tracing)
_find("autograd.forward_ad._current_level", None)


def cuda_accessors() -> tuple[Callable[[], int], Callable[[int], int]]:
    """The quickest functions for the current CUDA device, and for a device's current stream handle."""
    return (
        getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device),
        getattr(torch._C, "_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream),
    )


def in_dispatch_mode() -> bool:
    return _dispatch_depth() > 0


def transformed() -> bool:
    """Whether PyTorch must see every operator: under torch.func, forward AD, or any kind of tracing."""
    return (
        _transforms_active()
        or getattr(forward_ad, "_current_level", -1) >= 0
        or _jit_tracing()
        or (_dispatch_depth() > 0 and any(_dispatch_mode(key) is not None for key in _TRACING_MODES))
    )


def needs_twin_backward(grad: torch.Tensor) -> bool:
    """Whether this backward pass is itself differentiated, batched or traced, so that kernels cannot serve it."""
    return torch.is_grad_enabled() or type(grad) is not torch.Tensor or _is_batched(grad) or transformed()


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its Python prologue, which serves torch.func alone."""
    return getattr(super(torch.autograd.Function, function), "apply", function.apply)
