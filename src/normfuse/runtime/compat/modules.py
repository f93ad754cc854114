"""How `nn.Module` is called, and what it holds."""

import types
from typing import Any

import torch

from normfuse.runtime.compat.names import find

CALL_OVERRIDE = "_compiled_call_impl"
"""The attribute that `Module.__call__` calls if it is set. Copies and pickles leave it out."""
REPLICATE = "_replicate_for_data_parallel"
"""The method by which DataParallel makes a shallow copy of a module."""
_SCRIPTED = getattr(torch.jit, "ScriptModule", ())
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_GLOBAL_HOOKS = [find(f"nn.modules.module._global{name}", True) for name in _HOOKS]
find(f"nn.Module.{CALL_OVERRIDE}", None)
find(f"nn.Module.{REPLICATE}", None)
_stock_call = find("nn.Module._call_impl", None)
CAN_INTERCEPT = _stock_call is not None
"""Whether an override can go on to the module's own call."""


def _calling_the_override(function: Any) -> Any:
    names = tuple(CALL_OVERRIDE if name == "forward" else name for name in function.__code__.co_names)
    return types.FunctionType(
        function.__code__.replace(co_names=names), function.__globals__, closure=function.__closure__
    )


_hooks_call: Any = _calling_the_override(_stock_call) if CAN_INTERCEPT else lambda: None
_HOOKS_CODE = {
    id(code) for code in (_hooks_call.__code__, *_hooks_call.__code__.co_consts) if type(code) is types.CodeType
}


def has_hooks(module: torch.nn.Module) -> bool:
    own = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return bool(own) or has_global_hooks()


def has_global_hooks() -> bool:
    return any(_GLOBAL_HOOKS)


def is_initialized(module: torch.nn.Module) -> bool:
    return "_modules" in vars(module)


def call_unfused(module: torch.nn.Module, args: tuple, kwargs: dict[str, Any]) -> Any:
    """Runs the module's hooks around its `forward`, as calling a stock module does."""
    return module._call_impl(*args, **kwargs)


def call_between_hooks(module: torch.nn.Module, args: tuple, kwargs: dict[str, Any]) -> Any:
    """Runs the module's hooks around a second call of its override, which `is_between_hooks` tells from the first.

    To replace `forward` for the while would change the module under other threads' calls and traces.
    """
    if getattr(module._call_impl, "__func__", None) is not _stock_call:
        return call_unfused(module, args, kwargs)
    return _hooks_call(module, *args, **kwargs)


def is_between_hooks(caller: types.FrameType) -> bool:
    return id(caller.f_code) in _HOOKS_CODE


def is_compiled(module: torch.nn.Module) -> bool:
    override = vars(module).get(CALL_OVERRIDE)
    in_place = override is not None and not hasattr(override, "is_entry")
    return in_place or isinstance(module, _SCRIPTED) or type(module).__name__ == "OptimizedModule"


def is_batch_norm(module: torch.nn.Module) -> bool:
    return isinstance(module, torch.nn.modules.batchnorm._BatchNorm)


def is_instance_norm(module: torch.nn.Module) -> bool:
    return isinstance(module, torch.nn.modules.instancenorm._InstanceNorm)


def is_convolution(module: torch.nn.Module) -> bool:
    return isinstance(module, torch.nn.modules.conv._ConvNd)


def check_dimensions(batch_norm: Any, input: torch.Tensor) -> None:
    batch_norm._check_input_dim(input)


def buffer_slots(module: torch.nn.Module) -> dict[str, Any]:
    """The dict in which a module keeps its own buffers."""
    return module._buffers
