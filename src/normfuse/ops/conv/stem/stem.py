"""A network's first convolution, in a form that cuDNN runs faster.

With stride 2 over three channels, most of each tensor-core tile is padding. So windows of pixels are gathered first,
each into the channels of one pixel, and a convolution with stride 1 gives the same sums. A 3x3 filter is one window. An
even one is made of 2x2 windows, and a larger odd one of 3x3 windows that share their borders, and the weights there.
No tap is added, since zero times an infinite pixel would be NaN. The same goes for each frame of a clip.
"""

import torch
from torch import Tensor

from normfuse.ops.chain.spec import Conv
from normfuse.ops.conv.stem.plan import Windows, gather, reference
from normfuse.ops.layout import wrappers
from normfuse.ops.shared import checks
from normfuse.runtime import backend
from normfuse.runtime.compat.modes import size_hint
from normfuse.runtime.compat.tensors import suggests_channels_last

WINDOW_CHANNELS = 32
"""For 16, cuDNN's kernels are slower, and in float16 one of them loses negative infinities."""
FEWEST_PIXELS = 1 << 20
"""Below this the rearranging launches cost what the convolution saves."""


def suits(x: Tensor, weight: Tensor, padding: int) -> bool:
    """For an ungrouped, undilated convolution with stride 2."""
    size, channels = weight.shape[-2], x.shape[1]
    if size != weight.shape[-1] or not 3 <= size <= 8 or padding >= size:
        return False
    window = 2 + size % 2
    fits = all(length + 2 * padding >= size for length in x.shape[-2:]) and weight.shape[1] == channels
    is_narrow = 2 <= channels <= min(WINDOW_CHANNELS // window**2, 4)
    return is_narrow and fits and size_hint(x.numel()) >= FEWEST_PIXELS * channels


def convolve(conv: Conv, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Of images or clips, with stride 2 and equal padding along the last two dimensions."""
    (*step, _, _), (*before, _, padding), _ = conv.geometry(x.dim() - 2)
    dtype, channels_last = checks.autocast_dtype(x) or x.dtype, any(map(suggests_channels_last, (x, weight)))
    if not (dtype.itemsize == 2 and channels_last and suits(x, weight, padding) and _is_measured(x.device)):
        return wrappers.convolve(conv, x, weight, bias)
    size = weight.shape[-1]
    height, width = ((length + 2 * padding - size) // 2 + 1 for length in x.shape[-2:])
    window, side = 2 + size % 2, size // 2
    pixels = Windows(window, padding, height + side - 1, width + side - 1, WINDOW_CHANNELS)
    taps = Windows(window, 0, side, side, WINDOW_CHANNELS)
    if window == 3 and side > 1:
        weight = weight * _shares(size, weight)
    over_windows = Conv("conv", (*step, 1, 1), (*before, 0, 0))
    return wrappers.convolve(over_windows, gather(x, pixels, dtype), reference(weight, taps, dtype), bias)


def _shares(size: int, like: Tensor) -> Tensor:
    """For each tap, one over the number of windows that hold it."""
    line = like.new_ones(size)
    line[2:-1:2] = 0.5
    return line[:, None] * line


def _is_measured(device: torch.device) -> bool:
    return backend.why_not(device) is None and backend.kernel_profile(device).fused_products
