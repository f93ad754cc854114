"""Nearest upsampling by two and then a 3x3 convolution, as one transposed convolution. Only `fuse` calls this.

Taps that fall on the same pixel are summed first. That leaves 4/9 of the arithmetic, and no large input.
"""

import torch.nn.functional as F
from torch import Tensor

from normfuse.ops.chain.spec import Conv
from normfuse.ops.conv.narrow import narrow
from normfuse.ops.layout import wrappers
from normfuse.ops.layout.convert.convert import convert
from normfuse.runtime.compat.tensors import suggests_channels_last

TRANSPOSED = Conv("conv_transpose", 2, 1)


def convolve(conv: Conv, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`conv` has stride 1, padding 1 and one group."""
    if not suggests_channels_last(x):  # The result's strides would depend on the weight's.
        return wrappers.convolve(conv, wrappers.repeat_pixels(x, scale_factor=2), weight, bias)
    taps = F.avg_pool2d(weight.transpose(0, 1).flip(2, 3).contiguous(), 2, 1, 1, divisor_override=1)
    return narrow.convolve(TRANSPOSED, x, convert(taps, True), bias)
