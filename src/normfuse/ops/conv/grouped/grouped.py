"""A grouped convolution in a form for which cuDNN has channels-last kernels. Only `fuse` calls this.

It has them for groups whose width is a power of two, and runs any other group by group, through transposes.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from normfuse.ops.chain.spec import Conv
from normfuse.ops.conv.grouped import dense
from normfuse.ops.layout import wrappers
from normfuse.ops.layout.convert.convert import convert
from normfuse.ops.shared.checks import autocast_dtype
from normfuse.ops.shared.memory import ceil_power_of_2, conform
from normfuse.runtime import backend
from normfuse.runtime.compat.modes import is_traced
from normfuse.runtime.compat.tensors import suggests_channels_last


def suits(width: int, outputs: int, dims: int, dtype: torch.dtype) -> bool:
    """For groups of `width` input channels and this many `outputs`."""
    return width == outputs and width > 8 and width != ceil_power_of_2(width) and dims == 2 and dtype.itemsize == 2


def convolve(conv: Conv, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not (x.is_contiguous(memory_format=torch.channels_last) and suggests_channels_last(x) and x.numel()):
        return wrappers.convolve(conv, x, weight, bias)
    groups, width, dtype = conv.groups, weight.shape[1], autocast_dtype(x) or x.dtype
    if len(weight) <= dense.MOST_CHANNELS and dtype.itemsize == 2 and not isinstance(conv.padding, str):
        profile = backend.plan_or_reason(lambda profile: profile, x, weight, bias, optional=True)
        if not (isinstance(profile, str) or is_traced()):
            x, weight = x.to(dtype).resolve_neg(), weight.to(dtype).resolve_neg()
            bias = None if bias is None else conform(bias.to(dtype), (1,))
            return dense.convolve(x, weight, bias, (dense.Geometry._make((*conv.geometry(2), groups)), profile))
    filters = weight.movedim(1, -1).unflatten(0, (groups, width))
    added = ceil_power_of_2(width) - width
    filters = F.pad(filters, (0, added, 0, 0, 0, 0, 0, added)).flatten(0, 1).movedim(-1, 1)
    bias = None if bias is None else F.pad(bias.unflatten(0, (groups, width)), (0, added)).flatten()
    padded = _with_width(x, groups, width + added, autocast_dtype(x))
    return _with_width(wrappers.convolve(conv, padded, filters, bias), groups, width, None)


def _with_width(x: Tensor, groups: int, width: int, dtype: torch.dtype | None) -> Tensor:
    """Channels-last images with each group cut or padded. To `convert`, a group is a pixel."""
    images, channels, *sides = x.shape
    by_group = x.movedim(1, -1).reshape(images, -1, channels // groups).movedim(-1, 1)
    return convert(by_group, True, dtype, width).movedim(1, -1).view(images, *sides, -1).movedim(-1, 1)
