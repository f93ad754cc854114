"""A network's first convolution, in a form that cuDNN runs faster.

With stride 2 over three channels, most of each tensor-core tile is padding. Each 2x2 block of pixels taken as one pixel
of 16 channels gives the same sums from a convolution with stride 1. The same goes for each frame of a clip.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from normfuse.ops.shared import checks
from normfuse.runtime import backend
from normfuse.runtime.compat.modes import size_hint
from normfuse.runtime.compat.tensors import suggests_channels_last

CHANNELS = 16
FEWEST_PIXELS = 1 << 20
"""Below this the rearranging launches cost what the convolution saves."""


def suits(x: Tensor, weight: Tensor, padding: int) -> bool:
    """For an ungrouped, undilated convolution with stride 2, whose result only a training batch norm reads.

    The added taps are zeros. Beside an infinite pixel they give NaN, as that batch norm would anyway.
    """
    size, channels = weight.shape[-2], x.shape[1]
    if size != weight.shape[-1] or not 3 <= size <= 8 or not 2 <= channels <= CHANNELS // 4 or padding >= size:
        return False
    reads_all = padding >= size % 2
    even = x.shape[-2] % 2 == 0 and x.shape[-1] % 2 == 0
    return reads_all and size_hint(x.numel()) >= FEWEST_PIXELS * channels and bool(even)


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, padding: int, *depth: int) -> Tensor:
    """`F.conv2d(x, weight, bias, 2, padding)`, or `F.conv3d` with `depth`, the first dimension's stride and padding."""

    def library(x: Tensor, weight: Tensor, stride: int, padding: int) -> Tensor:
        return (F.conv3d if depth else F.conv2d)(
            x, weight, bias, (*depth[:1], stride, stride), (*depth[1:], padding, padding)
        )

    dtype = torch.get_autocast_dtype(x.device.type) if checks.autocasts(x) else x.dtype
    channels_last = any(map(suggests_channels_last, (x, weight)))
    if not (dtype.itemsize == 2 and channels_last and suits(x, weight, padding) and _is_measured(x.device)):
        return library(x, weight, 2, padding)
    size, before = weight.shape[-1], (padding + 1) // 2
    lead = 2 * before - padding
    taps = (lead + size + 1) // 2
    height, width = ((length + 2 * padding - size) // 2 + taps for length in x.shape[-2:])
    kernel = F.pad(weight, (lead, 2 * taps - size - lead) * 2)
    return library(_blocks(x, dtype, before, height, width), _blocks(kernel, dtype, 0, taps, taps), 1, 0)


def _is_measured(device: torch.device) -> bool:
    return backend.why_not(device) is None and backend.kernel_profile(device).fused_products


def _blocks(images: Tensor, dtype: torch.dtype, before: int, height: int, width: int) -> Tensor:
    """Channels-last images of 2x2 blocks, with `before` blocks of zeros above and to the left."""
    count, channels, *frames, lines, columns = images.shape
    source = images.movedim(1, -1).unflatten(-2, (-1, 2)).unflatten(-4, (-1, 2)).transpose(-4, -3)
    blocks = images.new_zeros((count, *frames, height, width, CHANNELS), dtype=dtype)
    inside = blocks[..., before : before + lines // 2, before : before + columns // 2, : 4 * channels]
    inside.unflatten(-1, (2, 2, channels)).copy_(source)
    return blocks.movedim(-1, 1)
