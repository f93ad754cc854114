"""The activations that follow a batch norm: their names and PyTorch twins. `kernels.py` has the device code."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

_TWINS: dict[str | None, Callable[[Tensor, float], Tensor]] = {
    None: lambda z, slope: z,
    "relu": lambda z, slope: F.relu(z),
    "relu6": lambda z, slope: F.relu6(z),
    "leaky_relu": lambda z, slope: F.leaky_relu(z, slope),
    "silu": lambda z, slope: F.silu(z),
    "gelu": lambda z, slope: F.gelu(z),
    "hardswish": lambda z, slope: F.hardswish(z),
}

NAMES = tuple(_TWINS)

GATED = ("relu", "relu6", "leaky_relu")
"""Those whose derivative takes two values, so that one bit an element serves backward."""


def check(activation: object) -> None:
    if activation not in NAMES:
        raise ValueError(f"activation is {activation!r}, but must be one of {', '.join(map(repr, NAMES))}")


def is_open(z: Tensor, activation: str | None) -> Tensor:
    """Where a gated activation passes its gradient unchanged."""
    return z > 0 if activation == "leaky_relu" else ~((z <= 0) | ((z >= 6) & (activation == "relu6")))


def twin(z: Tensor, activation: str | None, slope: float) -> Tensor:
    return _TWINS[activation](z, slope)
