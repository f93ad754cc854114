"""PyTorch's operators, called so that they keep their input's form."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from normfuse.ops.layout.convert.convert import convert
from normfuse.runtime.compat.modes import is_traced

_CONVOLUTIONS: dict[int, Any] = {3: F.conv1d, 4: F.conv2d, 5: F.conv3d}
_TRANSPOSED: dict[int, Any] = {3: F.conv_transpose1d, 4: F.conv_transpose2d, 5: F.conv_transpose3d}


def convolve(conv: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`conv` is a `Conv`."""
    if conv.kind == "linear":
        return F.linear(x, weight, bias)
    stride, padding, dilation, extra = conv.stride, conv.padding, conv.dilation, conv.output_padding
    if conv.channels_last:  # PyTorch's 1-D convolutions would make their input contiguous.
        x, weight = x.unsqueeze(2), weight.unsqueeze(2)
        stride, padding, dilation, extra = map(_with_height, (stride, padding, dilation, extra), (1, 0, 1, 0))
    if conv.kind == "conv":
        y = _CONVOLUTIONS[weight.dim()](x, weight, bias, stride, padding, dilation, conv.groups)
    else:
        y = _TRANSPOSED[weight.dim()](x, weight, bias, stride, padding, extra, conv.groups, dilation)
    return y.squeeze(2) if conv.channels_last else y


def _with_height(value: Any, height: int) -> Any:
    return value if isinstance(value, str) else (height, *(value if isinstance(value, tuple | list) else [value]))


def add_bias(output: Tensor, bias: Tensor) -> Tensor:
    """To a convolution's output, as PyTorch does after cuDNN."""
    return output + bias.to(output.dtype).view(-1, *[1] * (output.dim() - 2))


def global_max_pool(input: Tensor, *arguments: Any, **named: Any) -> Tensor:
    """Of a channels-last tensor. Inductor is fast on that, but PyTorch's kernel needs a contiguous copy."""
    pool = getattr(F, f"adaptive_max_pool{input.dim() - 2}d")
    return pool(input if is_traced() else convert(input, False), *arguments, **named)


def global_max(input: Tensor) -> Tensor:
    """An adaptive max-pool to one value a channel. Along one dimension, `max` is the faster kernel."""
    if input.dim() == 3:
        return input.max(2, keepdim=True)[0]
    return getattr(F, f"adaptive_max_pool{input.dim() - 2}d")(input, 1)


def max_pool_by_axis(input: Tensor, size: tuple[int, int], padding: tuple[int, int]) -> Tensor:
    """`F.max_pool2d` with stride 1, along rows and then columns. Each window picks the same pixel."""
    rows = F.max_pool2d(input, (1, size[1]), 1, (0, padding[1]))
    return F.max_pool2d(rows, (size[0], 1), 1, (padding[0], 0))


def repeat_pixels(input: Tensor, *arguments: Any, **named: Any) -> Tensor:
    """Nearest-neighbour `F.interpolate` in the input's own dtype. Autocast would run it in float32."""
    with torch.autocast(input.device.type, enabled=False):
        return F.interpolate(input, *arguments, **named)


def shuffle_pixels(input: Tensor, upscale_factor: int) -> Tensor:
    """`F.pixel_shuffle` of a batch of images, with a channels-last result."""
    parts = input.movedim(1, -1).unflatten(-1, (-1, upscale_factor, upscale_factor)).permute(0, 1, 4, 2, 5, 3)
    return parts.clone(memory_format=torch.contiguous_format).flatten(3, 4).flatten(1, 2).movedim(-1, 1)
