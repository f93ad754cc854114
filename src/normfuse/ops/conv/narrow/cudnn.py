"""cuDNN's convolution with a bias, a residual and ReLU in its epilogue. It takes as long as the convolution alone."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from normfuse.ops.shared.memory import VECTOR
from normfuse.runtime import backend
from normfuse.runtime.compat.modes import without_dispatch_modes
from normfuse.runtime.profiles import Profile


def has_epilogue(channels: Sequence[int], device: torch.device, profile: Profile) -> bool:
    """For a 2-D convolution of one group. Only these were measured, and PyTorch asks for no deterministic kernel."""
    is_aligned = all(count % VECTOR == 0 for count in channels) and torch.backends.cudnn.enabled
    return is_aligned and not backend.is_deterministic() and device.type == "cuda" and profile.fused_products


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, geometry: Any) -> Tensor:
    """`geometry` is the stride, padding and dilation."""
    stride, padding, dilation = geometry
    if residual is None:
        return torch.cudnn_convolution_relu(x, weight, bias, stride, padding, dilation, 1)
    return torch.cudnn_convolution_add_relu(x, weight, residual, 1, bias, stride, padding, dilation, 1)


def can_be_tried() -> bool:
    """Not while a CUDA graph is captured. A plan that is made then lacks the epilogue, so it must not be cached."""
    return not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def is_sound(x: Tensor, weight: Tensor, residual: Tensor | None, geometry: Any) -> bool:
    """Tries out the kernel that cuDNN picks for such tensors, and waits for the device.

    cuDNN does not promise that its ReLU keeps NaN. And with no residual, PyTorch has it add zero times the result's new
    memory, which it must not read.
    """
    if not can_be_tried():
        return False

    def nans(bias: float) -> tuple[int, float]:
        out = convolve(x, weight, weight.new_full(weight.shape[:1], bias), residual, geometry)
        return out.data_ptr(), out.isnan().count_nonzero().item() / out.numel()

    with torch.no_grad(), without_dispatch_modes():
        x, weight = torch.zeros_like(x), torch.zeros_like(weight)
        residual = None if residual is None else torch.zeros_like(residual)
        try:
            _, (address, kept), (again, left) = map(nans, (torch.nan, torch.nan, 0.0))
        except RuntimeError as error:
            if "engine" not in str(error):
                raise
            return False
    return kept == 1 and left == 0 and (address == again or residual is not None)
