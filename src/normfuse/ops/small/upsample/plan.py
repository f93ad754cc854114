"""Which upsamplings have kernels, and their launches."""

import math
from typing import Any

import torch
from torch import Tensor

from normfuse.ops.layout.form import strides_of
from normfuse.ops.shared.memory import VECTOR, cdiv, ceil_power_of_2, conform, row_pitch, same_places
from normfuse.runtime.compat.tensors import suggests_channels_last
from normfuse.runtime.launch import Launch
from normfuse.runtime.profiles import Profile, Unsupported

LARGEST_FACTOR = 16
"""Beyond it, backward has too few pixels to share out."""
FORWARD_TILE, BACKWARD_TILE = 4096, 1024
_LONGEST = 1 << 14


def suits(shape: tuple[int, ...], sizes: tuple[int, ...]) -> bool:
    grows = all(
        small <= large <= min(LARGEST_FACTOR * small, _LONGEST) for small, large in zip(shape[2:], sizes, strict=True)
    )
    return grows and shape[1] % VECTOR == 0


class Plan:
    def __init__(self, x: Tensor, sizes: tuple[int, ...], aligned: bool, dtype: torch.dtype, profile: Profile) -> None:
        from normfuse.ops.small.upsample.kernels import upsample_kernel

        self.shape, self.strides = tuple(x.shape), strides_of(x.shape, True)
        if not (
            suits(self.shape, sizes) and suggests_channels_last(x) and same_places(x.shape, x.stride(), self.strides)
        ):
            raise Unsupported("it is no upsampling of a dense channels-last tensor")
        self._large_shape = (*x.shape[:2], *sizes)
        self._large_strides = strides_of(self._large_shape, True)
        self._profile, self._device, self._aligned, self.dtypes = profile, x.device, aligned, (x.dtype, dtype)
        self._vector = 16 // max(x.itemsize, dtype.itemsize)
        self._small, self._large = ((1, *own)[-3:] for own in (x.shape[2:], sizes))
        self._forward = self._launch(upsample_kernel, self._large, FORWARD_TILE, x.shape[1], VOLUME=x.dim() == 5)
        self._backward: dict[int, Launch] = {x.shape[1]: self._plan_backward(x.shape[1])}

    def forward(self, x: Tensor) -> Tensor:
        out = torch.empty_strided(self._large_shape, self._large_strides, dtype=self.dtypes[1], device=self._device)
        self._forward(small=x, large=out)
        return out

    def backward(self, grad: Tensor) -> Tensor:
        """`grad` may be a slice of a concatenation's."""
        pitch = row_pitch(grad, self._large_strides)
        grad, pitch = (grad, pitch) if pitch else (conform(grad, self._large_strides), self.shape[1])
        launch = self._backward.get(pitch) or self._backward.setdefault(pitch, self._plan_backward(pitch))
        launch(
            small=(dx := torch.empty_strided(self.shape, self.strides, dtype=self.dtypes[0], device=self._device)),
            large=grad,
        )
        return dx

    def _plan_backward(self, pitch: int) -> Launch:
        from normfuse.ops.small.upsample.kernels import upsample_backward_kernel

        deep, high, wide = (
            large if small == 1 else cdiv(2 * (large - self._aligned), small - self._aligned)
            for small, large in zip(self._small, self._large, strict=True)
        )
        window = {"DEEP": deep, "HIGH": high, "WIDE": wide}
        return self._launch(
            upsample_backward_kernel, self._small, BACKWARD_TILE, pitch, pitch=pitch // self._vector, **window
        )

    def _launch(self, kernel: Any, written: tuple[int, ...], tile: int, widest: int, **fixed: Any) -> Launch:
        samples, channels = self.shape[:2]
        block = min(ceil_power_of_2(channels), max(channels & -channels, 32), 128)
        pixels = min(tile // block, max(ceil_power_of_2(written[2]), 16))
        programs = samples * written[0] * written[1] * cdiv(written[2], pixels) * cdiv(channels, block)
        names = ("depth", "height", "width", "large_depth", "large_height", "large_width")
        double = self.dtypes[0] == torch.float64
        return Launch(
            kernel, self._profile, self._device, programs=programs, warps=min(max(pixels * block // 256, 1), 4),
            tile=tile, double=double, **dict(zip(names, (*self._small, *self._large), strict=True)),
            CHANNELS=channels, PIXELS=pixels, BLOCK=block, VECTOR=self._vector, ALIGNED=self._aligned, **fixed,
            INT64=self._profile.needs_int64(samples * math.prod(self._large) * widest), DOUBLE=double,
            DEPENDENT=self._profile.dependent_launch,
        )  # fmt: skip
