"""Who is watching a call: tracers, transforms and dispatch modes."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.autograd import forward_ad

from normfuse.runtime.compat.names import find

_AUTOCAST_DEVICES = ("cpu", "cuda", "xpu", "privateuseone")
capturing = False
"""Whether the frame that Dynamo traces is one of `fuse`. Dynamo traces one at a time."""
is_compiler = False
"""Whether that frame is told so when it asks, and may therefore differ from eager."""
_transforms_active = find("_C._are_functorch_transforms_active", lambda: False)
_dispatch_depth = find("_C._len_torch_dispatch_stack", lambda: 0)
_dispatch_mode = find("_C._get_dispatch_mode", lambda key: None)
_TRACING_MODES = [find(f"_C._TorchDispatchModeKey.{name}", None) for name in ("FAKE", "PROXY", "FUNCTIONAL")]
TorchDispatchMode: Any = find("utils._python_dispatch.TorchDispatchMode", object)
_jit_tracing = getattr(torch._C, "_is_tracing", lambda: False)  # TorchScript is on its way out.
_fx_tracing = find("fx._symbolic_trace.is_fx_symbolic_tracing", lambda: False)
_compiling_context = find("_guards.TracingContext.try_get", lambda: None)
without_autocast = find("_C._DisableAutocast", lambda: torch.autocast("cuda", enabled=False))
"""A context for all devices, at a small part of what `torch.autocast` costs the CPU."""
without_dispatch_modes = find("utils._python_dispatch._disable_current_modes", contextlib.nullcontext)
without_overrides = find("_C.DisableTorchFunction", contextlib.nullcontext)
below_autograd = find("_C._AutoDispatchBelowADInplaceOrView", torch.no_grad)
"""Inside, operators record nothing for autograd, and leave version counters alone."""
_has_kernel = find("_C._dispatch_has_kernel_for_dispatch_key", lambda name, key: True)
AUTOCAST_WIDENS_RMS_NORM = _has_kernel("aten::rms_norm", "AutocastCUDA")
"""On a GPU it does in torch 2.16, and does not in 2.11."""
find("autograd.forward_ad._current_level", None)


@contextlib.contextmanager
def capture(admits_compiler: bool = False) -> Iterator[None]:
    global capturing, is_compiler
    before, capturing, is_compiler = (capturing, is_compiler), True, admits_compiler
    try:
        yield
    finally:
        capturing, is_compiler = before


def observed() -> bool:
    """Whether a dispatch mode or torch.fx watches the calls. Dynamo cannot run under either."""
    return _dispatch_depth() > 0 or _fx_tracing()


def transformed() -> bool:
    """Whether PyTorch must see every operator: under torch.func, forward AD, or any kind of tracing."""
    return (
        _transforms_active()
        or getattr(forward_ad, "_current_level", -1) >= 0
        or _jit_tracing()
        or (_dispatch_depth() > 0 and any(_dispatch_mode(key) is not None for key in _TRACING_MODES))
    )


def is_traced() -> bool:
    return torch.compiler.is_compiling() or transformed()


def recording_for_compiler() -> bool:
    """Whether torch.compile runs this call on fake tensors, with no transform that needs more."""
    return (
        not torch.compiler.is_dynamo_compiling()
        and not capturing
        and _compiling_context() is not None
        and _dispatch_depth() > 0
        and any(_dispatch_mode(key) is not None for key in _TRACING_MODES)
        and not (
            torch.compiler.is_exporting() or _transforms_active() or getattr(forward_ad, "_current_level", -1) >= 0
        )
    )


def _autocast_nesting() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


@contextlib.contextmanager
def restored_on_error() -> Iterator[None]:
    """For code that switches gradients or autocast with no `finally`, as Dynamo's graphs do."""
    grad, caches, nesting = torch.is_grad_enabled(), torch.is_autocast_cache_enabled(), _autocast_nesting()
    casts = [(kind, torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in _AUTOCAST_DEVICES]
    try:
        yield
    except BaseException:
        torch.set_grad_enabled(grad)
        torch.set_autocast_cache_enabled(caches)
        for kind, enabled, dtype in casts:
            torch.set_autocast_enabled(kind, enabled)
            torch.set_autocast_dtype(kind, dtype)
        # Autocast drops its cached weights only when this count comes back to zero.
        while _autocast_nesting() > nesting:
            torch.autocast_decrement_nesting()
        if not nesting:
            torch.clear_autocast_cache()
        raise


def is_fake(tensor: torch.Tensor) -> bool:
    """Whether this is what a tracer puts in the place of a tensor of no subclass."""
    return type(tensor).__name__ in ("FakeTensor", "FunctionalTensor")


def depends_on_data(tensor: Any) -> bool:
    """Whether a fake tensor has a size that is known only when the graph runs."""
    return isinstance(tensor, torch.Tensor) and any(
        isinstance(size, torch.SymInt) and size.node.hint is None for size in tensor.shape
    )


def size_hint(size: Any) -> int:
    """The value that a symbolic size had when it was traced, or 0 if it depends on data. This adds no guard."""
    return int(size.node.hint or 0) if isinstance(size, torch.SymInt) else size


def symbols_in(size: Any) -> set[Any]:
    return size.node.expr.free_symbols if isinstance(size, torch.SymInt) else set()


def size_with(size: Any, value: int) -> int:
    """What a size is if each of its symbols has this value."""
    return int(size.node.expr.subs(dict.fromkeys(symbols_in(size), value))) if isinstance(size, torch.SymInt) else size


def unwrapped(call: Any) -> Any:
    """For an overload under `torch.ops`, the same without a Python frame."""
    return getattr(call, "_op", call)


def is_mutating(operator: Any) -> bool:
    return operator._schema.is_mutable


def named_arguments(operator: Any, args: tuple, kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip((argument.name for argument in operator._schema.arguments), args, strict=False)) | kwargs


def written_by(operator: Any, named: dict[str, Any]) -> list[torch.Tensor]:
    """The schemas of PyTorch's batch norms do not say that they write to their statistics."""
    names = [one.name for one in operator._schema.arguments if one.is_write or one.name.startswith("running_")]
    values = [named.get(name) for name in names]
    return [t for value in values for t in (value if isinstance(value, list) else [value]) if t is not None]
