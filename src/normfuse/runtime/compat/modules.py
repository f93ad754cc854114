"""How `nn.Module` is called, and what it holds."""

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
CAN_INTERCEPT = find("nn.Module._call_impl", None) is not None
"""Whether an override can go on to the module's own call."""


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


def parameter_slots(module: torch.nn.Module) -> dict[str, Any]:
    return module._parameters
