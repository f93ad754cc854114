"""The one operator for the convolutions that a pass has rewritten and no chain has taken."""

from typing import Any

from torch import Tensor

from normfuse.ops.chain.spec import Conv
from normfuse.ops.conv import depthwise
from normfuse.ops.conv.grouped import grouped
from normfuse.ops.conv.stem import stem
from normfuse.ops.layout import wrappers

METHODS = {
    "library": wrappers.convolve,
    "depthwise": depthwise.convolve,
    "grouped": grouped.convolve,
    "stem": stem.convolve,
}
"""Each leaves to PyTorch the calls that it does not suit."""


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, conv: tuple[Any, ...], method: str) -> Tensor:
    """`conv` has the fields of a `Conv`."""
    return METHODS[method](Conv._make(conv), x, weight, bias)
