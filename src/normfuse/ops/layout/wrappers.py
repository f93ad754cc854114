"""PyTorch's operators, called so that they keep their input's form."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from normfuse.ops.layout.convert.convert import convert
from normfuse.runtime.compat.modes import is_traced


def _with_height(value: Any, height: int) -> Any:
    return value if isinstance(value, str) else (height, *(value if isinstance(value, tuple | list) else [value]))


def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: Any = 1,
) -> Tensor:
    """`F.conv1d` would make its input contiguous."""
    geometry = _with_height(stride, 1), _with_height(padding, 0), _with_height(dilation, 1)
    return F.conv2d(input.unsqueeze(2), weight.unsqueeze(2), bias, *geometry, groups).squeeze(2)


def conv_transpose1d(
    input: Tensor,
    weight: Tensor,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: Any = 1,
    dilation: Any = 1,
) -> Tensor:
    geometry = _with_height(stride, 1), _with_height(padding, 0), _with_height(output_padding, 0)
    y = F.conv_transpose2d(input.unsqueeze(2), weight.unsqueeze(2), bias, *geometry, groups, _with_height(dilation, 1))
    return y.squeeze(2)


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
