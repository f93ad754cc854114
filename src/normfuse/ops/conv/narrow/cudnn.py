"""cuDNN's convolution with a bias, a residual and ReLU in its epilogue. It takes as long as the convolution alone."""

from typing import Any

import torch
from torch import Tensor

from normfuse.ops.conv.narrow.geometry import Shape
from normfuse.ops.shared.memory import VECTOR
from normfuse.runtime.compat.modes import without_dispatch_modes
from normfuse.runtime.profiles import Profile


def has_epilogue(shape: Shape, device: torch.device, profile: Profile) -> bool:
    """For a convolution that is not transposed. Only these were measured."""
    is_plain = (
        shape.groups == shape.filter[0] == shape.input[0] == 1 and shape.inputs % VECTOR == shape.outputs % VECTOR == 0
    )
    return is_plain and device.type == "cuda" and profile.fused_products


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, geometry: Any) -> Tensor:
    """`geometry` is the stride, padding and dilation."""
    stride, padding, dilation = geometry
    if residual is None:
        return torch.cudnn_convolution_relu(x, weight, bias, stride, padding, dilation, 1)
    return torch.cudnn_convolution_add_relu(x, weight, residual, 1, bias, stride, padding, dilation, 1)


def keeps_nan(x: Tensor, weight: Tensor, residual: Tensor | None, geometry: Any) -> bool:
    """cuDNN does not promise that, and picks a kernel for each shape. This waits for the device."""
    if torch.cuda.is_current_stream_capturing():
        return False
    with torch.no_grad(), without_dispatch_modes():
        return bool(convolve(x, weight, weight.new_full(weight.shape[:1], torch.nan), residual, geometry).isnan().all())
