"""Tiles and the launch for one conversion."""

import math
from typing import Any

import torch
from torch import Tensor

from normfuse.ops.layout.form import strides_of
from normfuse.ops.shared.memory import cdiv, ceil_power_of_2, extent, index_map
from normfuse.runtime import backend
from normfuse.runtime.launch import Launch
from normfuse.runtime.profiles import Profile, Unsupported

SMALL_BYTES = 1 << 20
"""Below this size PyTorch's copy is as fast, and `auto` compiles no kernel."""
TILE = 4096


class Plan:
    def __init__(self, x: Tensor, channels_last: bool, dtype: torch.dtype, channels: int | None) -> None:
        self.shape = (x.shape[0], channels or x.shape[1], *x.shape[2:])
        self.strides, self.dtype = strides_of(self.shape, channels_last), dtype
        self._launch: Launch | None = None
        if x.nbytes >= (SMALL_BYTES if backend.backend() == "auto" else 1) and backend.is_plain(x) and not x.is_neg():
            found = backend.plan_or_reason(lambda profile: self._plan(profile, x), x, optional=True)
            self._launch = None if isinstance(found, str) else found

    def _plan(self, profile: Profile, x: Tensor) -> Launch:
        from normfuse.ops.layout.convert.kernels import convert_kernel

        target = torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="meta")
        if any(profile.needs_int64(extent(side[0])) for side in (x, target)):
            raise Unsupported("offsets within an image have 32 bits")
        pixels, channels = math.prod(x.shape[2:]), self.shape[1]
        block_channels = min(ceil_power_of_2(channels), 64 if channels % 64 in (0, *range(48, 64)) else 32)
        block_pixels = min(ceil_power_of_2(pixels), TILE // max(block_channels, 2))
        channel_blocks, pixel_blocks = cdiv(channels, block_channels), cdiv(pixels, block_pixels)
        double = torch.float64 in (x.dtype, self.dtype)
        return Launch(
            convert_kernel, profile, x.device, programs=len(x) * channel_blocks * pixel_blocks, warps=4,
            tile=block_channels * block_pixels, double=double,
            channel_blocks=channel_blocks, pixel_blocks=pixel_blocks, **_side("source", x), **_side("target", target),
            BLOCK_CHANNELS=block_channels, BLOCK_PIXELS=block_pixels, DOUBLE=double, DEPENDENT=profile.dependent_launch,
        )  # fmt: skip

    def __call__(self, x: Tensor) -> Tensor:
        out = torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=x.device)
        if self._launch:
            self._launch(source=x, target=out)
        elif out.shape == x.shape:
            out.copy_(x)
        else:
            common = min(x.shape[1], out.shape[1])
            out.zero_()[:, :common].copy_(x[:, :common])
        return out


def _side(name: str, tensor: Tensor) -> dict[str, Any]:
    """The kernel's arguments for a tensor. Each image is a matrix, whose rows are pixels or else channels."""
    pixel_step, *others = index_map(tensor, range(tensor.dim() - 1, 1, -1))
    channels, pixels = tensor.shape[1], math.prod(tensor.shape[2:])
    channels_last = pixel_step != 1 and (tensor.stride(1) == 1 or channels == 1)
    if others or not (channels_last or pixel_step == 1):
        raise Unsupported("neither the channels nor the pixels are adjacent")
    rows, width, pitch = (pixels, channels, pixel_step) if channels_last else (channels, pixels, tensor.stride(1))
    vector = math.gcd(width, pitch, tensor.stride(0), 8)
    sizes = {"image": tensor.stride(0) // vector, "pitch": pitch // vector, "width": width // vector, "rows": rows}
    constants = {"CHANNELS_LAST": channels_last, "VECTOR": vector}
    return {f"{name}_{key}": size for key, size in sizes.items()} | {
        f"{name.upper()}_{key}": value for key, value in constants.items()
    }
