"""Argument checks that the operators share. Each error names the argument, what it got and what it needs."""

import numbers
from typing import Any

import torch
from torch import Tensor

from normfuse.runtime.backend import FLOATS

CAST_BY_AUTOCAST = (torch.float16, torch.bfloat16, torch.float32)


def tensor(name: str, value: Any) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}, but must be a Tensor")
    if value.layout != torch.strided or value.is_nested:
        raise RuntimeError(f"{name} is sparse or nested, but must be a dense tensor")


def floating(name: str, value: Any) -> None:
    tensor(name, value)
    if value.dtype not in FLOATS:
        raise RuntimeError(f"{name} has dtype {value.dtype}, but needs float16, bfloat16, float32 or float64")


def real(name: str, value: Any) -> None:
    tensor(name, value)
    if value.is_complex() or value.is_quantized or (value.is_floating_point() and value.dtype not in FLOATS):
        raise RuntimeError(f"{name} has dtype {value.dtype}, but needs an integer dtype, or float16 to float64")


def autocasts(value: Any) -> bool:
    """Whether autocast is on for this tensor's device."""
    if not isinstance(value, Tensor) or value.is_meta:
        return False
    return torch.is_autocast_enabled("cuda" if value.is_cuda else value.device.type)


def autocast_dtype(value: Any) -> torch.dtype | None:
    return torch.get_autocast_dtype("cuda" if value.is_cuda else value.device.type) if autocasts(value) else None


def have_dtype(dtype: torch.dtype, autocast: torch.dtype | None, *tensors: Tensor | None) -> bool:
    """Whether a product's operands have `dtype`, or under `autocast` one that it casts."""
    return all(one is None or one.dtype in (CAST_BY_AUTOCAST if autocast else (dtype,)) for one in tensors)


def number(name: str, value: Any) -> None:
    if not isinstance(value, numbers.Real | torch.SymFloat | torch.SymInt) and not (
        isinstance(value, Tensor) and value.dim() == 0 and not value.requires_grad
    ):
        raise TypeError(f"{name} is {value!r}, but must be a number")


def saveable(input: Tensor | None, residual: Tensor | None) -> None:
    """Autograd would refuse these only after the forward pass had moved the buffers."""
    if torch.is_inference_mode_enabled():
        return
    if (input is not None and input.is_inference()) or (residual is not None and residual.is_inference()):
        name = "input" if input is not None and input.is_inference() else "residual"
        raise RuntimeError(f"Inference tensors cannot be saved for backward: {name} is one, and needs a clone")


def same_device(name: str, value: Tensor, other_name: str, other: Tensor) -> None:
    if value.device != other.device:
        raise RuntimeError(f"{name} is on {value.device}, but must be on {other.device} with {other_name}")


def is_host_scalar(value: Tensor) -> bool:
    """Whether PyTorch's arithmetic takes `value` together with tensors of any device."""
    return value.dim() == 0 and value.device.type == "cpu"


def broadcast_shape(**tensors: Tensor) -> torch.Size:
    try:
        return torch.broadcast_shapes(*(value.shape for value in tensors.values()))
    except RuntimeError:
        shapes = ", ".join(f"{name} has shape {tuple(value.shape)}" for name, value in tensors.items())
        raise RuntimeError(f"{shapes}, but they must broadcast together") from None
