"""A network's first convolution, in a form that cuDNN runs faster.

With stride 2 over three channels, most of each tensor-core tile is padding. So the pixels are gathered first. A small
filter's whole patches make it a 1x1 convolution. For a larger one, each 2x2 block of pixels taken as one pixel of 16
channels gives the same sums from a convolution with stride 1. The same goes for each frame of a clip.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from normfuse.ops.neighbours.stem.plan import Windows, gather, reference
from normfuse.ops.shared import checks
from normfuse.runtime import backend
from normfuse.runtime.compat.modes import size_hint
from normfuse.runtime.compat.tensors import suggests_channels_last

BLOCK_CHANNELS, PATCH_CHANNELS = 16, 32
FEWEST_PIXELS = 1 << 20
"""Below this the rearranging launches cost what the convolution saves."""


def suits(x: Tensor, weight: Tensor, padding: int) -> bool:
    """For an ungrouped, undilated convolution with stride 2.

    Blocks add taps that are zeros, which give NaN beside an infinite pixel. No pixel is read that was not before.
    """
    size, channels = weight.shape[-2], x.shape[1]
    if size != weight.shape[-1] or not 3 <= size <= 8 or not 2 <= channels <= BLOCK_CHANNELS // 4 or padding >= size:
        return False
    reads_all = padding > 0 or all((length - size) % 2 == 0 for length in x.shape[-2:])
    fits = all(length + 2 * padding >= size for length in x.shape[-2:]) and weight.shape[1] == channels
    return reads_all and fits and size_hint(x.numel()) >= FEWEST_PIXELS * channels


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, padding: int, *depth: int) -> Tensor:
    """`F.conv2d(x, weight, bias, 2, padding)`, or `F.conv3d` with `depth`, the first dimension's stride and padding."""

    def library(x: Tensor, weight: Tensor, stride: int, padding: int) -> Tensor:
        return (F.conv3d if depth else F.conv2d)(
            x, weight, bias, (*depth[:1], stride, stride), (*depth[1:], padding, padding)
        )

    dtype = checks.autocast_dtype(x) or x.dtype
    channels_last = any(map(suggests_channels_last, (x, weight)))
    if not (dtype.itemsize == 2 and channels_last and suits(x, weight, padding) and _is_measured(x.device)):
        return library(x, weight, 2, padding)
    size = weight.shape[-1]
    height, width = ((length + 2 * padding - size) // 2 + 1 for length in x.shape[-2:])
    if size * size * x.shape[1] <= PATCH_CHANNELS and not depth:
        pixels, taps = Windows(size, padding, height, width, PATCH_CHANNELS), Windows(size, 0, 1, 1, PATCH_CHANNELS)
    else:
        lead = padding % 2
        side = (lead + size + 1) // 2
        pixels = Windows(2, padding + lead, height + side - 1, width + side - 1, BLOCK_CHANNELS)
        taps = Windows(2, lead, side, side, BLOCK_CHANNELS)
    return library(gather(x, pixels, dtype), reference(weight, taps, dtype), 1, 0)


def _is_measured(device: torch.device) -> bool:
    return backend.why_not(device) is None and backend.kernel_profile(device).fused_products
