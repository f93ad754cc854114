"""The activations that may follow a norm. `shared/kernels_activations.py` has their device code."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

Binder = Callable[..., Any]
"""Has the parameters of a PyTorch function. Returns the slope, or None if these arguments make it another function."""


class Activation(NamedTuple):
    reference: Callable[[Tensor, Any], Tensor]
    """In plain PyTorch, given the input and the slope."""
    spellings: Mapping[Any, Binder]
    """The functions and method names by which a model may call it."""
    mask: Callable[[Tensor], Tensor] | None = None
    """Where the gradient passes unchanged, if elsewhere it is zero or scaled by the slope. One bit serves backward."""
    has_slope: bool = False
    kinks: tuple[float, ...] = ()
    """Where the derivative jumps."""


def _plain(input: Any, inplace: bool = False) -> float:
    return 0.0


def _leaky_relu(input: Any, negative_slope: Any = 0.01, inplace: bool = False) -> Any:
    return negative_slope


def _hardtanh(input: Any, min_val: Any = -1, max_val: Any = 1, inplace: bool = False) -> float | None:
    return 0.0 if (min_val, max_val) == (0, 6) else None


def _gelu(input: Any, approximate: str = "none") -> float | None:
    return 0.0 if approximate == "none" else None


def _gelu_tanh(input: Any, approximate: str = "none") -> float | None:
    return 0.0 if approximate == "tanh" else None


def _elu(input: Any, alpha: Any = 1, inplace: bool = False) -> float | None:
    return 0.0 if alpha == 1 else None


ACTIVATIONS = {
    "relu": Activation(
        lambda z, slope: F.relu(z),
        dict.fromkeys((F.relu, torch.relu, torch.relu_, "relu", "relu_"), _plain),
        mask=lambda z: ~(z <= 0),
        kinks=(0,),
    ),
    "relu6": Activation(
        lambda z, slope: F.relu6(z),
        {F.relu6: _plain, F.hardtanh: _hardtanh, F.hardtanh_: _hardtanh},
        mask=lambda z: ~((z <= 0) | (z >= 6)),
        kinks=(0, 6),
    ),
    "leaky_relu": Activation(
        lambda z, slope: F.leaky_relu(z, slope),
        {F.leaky_relu: _leaky_relu, F.leaky_relu_: _leaky_relu},
        mask=lambda z: z > 0,
        has_slope=True,
        kinks=(0,),
    ),
    "silu": Activation(lambda z, slope: F.silu(z), {F.silu: _plain}),
    "gelu": Activation(lambda z, slope: F.gelu(z), {F.gelu: _gelu}),
    "hardswish": Activation(lambda z, slope: F.hardswish(z), {F.hardswish: _plain}, kinks=(-3, 3)),
    "gelu_tanh": Activation(lambda z, slope: F.gelu(z, approximate="tanh"), {F.gelu: _gelu_tanh}),
    "mish": Activation(lambda z, slope: F.mish(z), {F.mish: _plain}),
    "elu": Activation(lambda z, slope: F.elu(z), {F.elu: _elu}),
    "tanh": Activation(
        lambda z, slope: torch.tanh(z), dict.fromkeys((torch.tanh, torch.tanh_, "tanh", "tanh_"), _plain)
    ),
    "sigmoid": Activation(
        lambda z, slope: torch.sigmoid(z), dict.fromkeys((torch.sigmoid, torch.sigmoid_, "sigmoid", "sigmoid_"), _plain)
    ),
}
SPELLINGS = {target for row in ACTIVATIONS.values() for target in row.spellings}
PRELU = "prelu"
"""Its slopes are a tensor with a gradient. Only `fuse` makes such chains."""
_PRELU_ROW = Activation(lambda z, slopes: F.prelu(z, slopes.to(z.dtype)), {})


def _row(name: str) -> Activation:
    return _PRELU_ROW if name == PRELU else ACTIVATIONS[name]


def read(target: Any, args: tuple, kwargs: Mapping[str, Any]) -> tuple[str, Any] | None:
    """The name and slope of the activation that this call is."""
    for name, row in ACTIVATIONS.items():
        if target in row.spellings and "out" not in kwargs:
            slope = row.spellings[target](*args, **kwargs)
            if slope is not None:
                return name, slope
    return None


def check(activation: object) -> None:
    names = (None, *ACTIVATIONS)
    if activation not in names:
        raise ValueError(f"activation is {activation!r}, but must be one of {', '.join(map(repr, names))}")


def is_masked(activation: str | None) -> bool:
    return activation is not None and _row(activation).mask is not None


def is_smooth(activation: str | None) -> bool:
    """Whether backward needs the activation's input."""
    return activation is not None and _row(activation).mask is None


def reference(z: Tensor, activation: str | None, slope: float | Tensor) -> Tensor:
    return z if activation is None else _row(activation).reference(z, slope)
