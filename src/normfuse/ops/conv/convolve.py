"""The one operator for the convolutions that a pass has rewritten and no chain has taken."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from normfuse.ops.chain.spec import Conv
from normfuse.ops.conv import depthwise, upsampled
from normfuse.ops.conv.grouped import grouped
from normfuse.ops.conv.narrow import narrow
from normfuse.ops.conv.narrow.convolution import Ending
from normfuse.ops.layout import wrappers

METHODS: dict[str, Callable[..., Tensor]] = {
    "library": wrappers.convolve,
    "depthwise": depthwise.convolve,
    "grouped": grouped.convolve,
    "narrow": narrow.convolve,
    "upsampled": upsampled.convolve,
}
"""Each leaves to PyTorch the calls that it does not suit."""


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, conv: tuple[Any, ...], method: str,
    residual: Tensor | None = None, ending: tuple[Any, ...] = (),
) -> Tensor:  # fmt: skip
    """`conv` has the fields of a `Conv`. Only a narrow one may have those of an `Ending`."""
    rest = (residual, Ending._make(ending)) if ending else ()
    return METHODS[method](Conv._make(conv), x, weight, bias, *rest)
