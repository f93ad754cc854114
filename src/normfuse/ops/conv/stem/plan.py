"""Gathers windows of an image into the channels of one pixel each."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from normfuse.ops.shared.memory import cdiv, extent
from normfuse.runtime import backend
from normfuse.runtime.compat.modes import is_traced
from normfuse.runtime.launch import Launch
from normfuse.runtime.plans import PlanCache, signature
from normfuse.runtime.profiles import Profile, Unsupported

BLOCK_PIXELS = 128
_DIMENSIONS = ("image", "channel", "frame", "row", "column")
_plans: PlanCache[Launch | str] = PlanCache()


class Windows(NamedTuple):
    """Squares that lie two pixels apart. What is outside the image counts as zeros."""

    size: int
    before: int
    """How far the first begins above the image, and to its left."""
    height: int
    width: int
    channels: int
    """For a window's values, by row, column and channel. Zeros fill the rest."""


def reference(images: Tensor, windows: Windows, dtype: torch.dtype) -> Tensor:
    size, before, height, width, channels = windows
    below, right = (
        2 * n - 2 + size - before - length for n, length in zip((height, width), images.shape[-2:], strict=True)
    )
    padded = F.pad(images.to(dtype), (before, right, before, below))
    values = padded.unfold(-2, size, 2).unfold(-2, size, 2).movedim(1, -1).flatten(-3)
    return F.pad(values, (0, channels - values.shape[-1])).contiguous().movedim(-1, 1)


def gather(images: Tensor, windows: Windows, dtype: torch.dtype) -> Tensor:
    """A channels-last result, from images or clips with any strides."""
    if is_traced() or images.requires_grad or images.is_neg():
        return reference(images, windows, dtype)
    key = (signature(images), windows, dtype, backend.settings())
    if (launch := _plans.get(key)) is None:
        found = backend.plan_or_reason(lambda profile: _plan(profile, images, windows), images, optional=True)
        launch = _plans.remember(key, found)
    if isinstance(launch, str):
        return reference(images, windows, dtype)
    out = images.new_empty(
        (len(images), *images.shape[2:-2], windows.height, windows.width, windows.channels), dtype=dtype
    )
    launch(images=images, out=out)
    return out.movedim(-1, 1)


def _plan(profile: Profile, images: Tensor, windows: Windows) -> Launch:
    from normfuse.ops.conv.stem.kernels import windows_kernel

    clips, pixels = images if images.dim() == 5 else images.unsqueeze(2), windows.height * windows.width
    if profile.needs_int64(max(2 * extent(clips[0, :, 0]), pixels * windows.channels)):
        raise Unsupported("offsets within an image have 32 bits")
    (count, channels, frames, height, width), blocks = clips.shape, cdiv(pixels, BLOCK_PIXELS)
    return Launch(
        windows_kernel, profile, images.device, programs=count * frames * blocks, warps=4,
        tile=BLOCK_PIXELS * windows.channels, double=False,
        blocks=blocks, frames=frames, height=height, width=width, out_width=windows.width, pixels=pixels,
        **{f"{name}_step": step for name, step in zip(_DIMENSIONS, clips.stride(), strict=True)},
        CHANNELS=channels, SIZE=windows.size, BEFORE=windows.before, OUT_CHANNELS=windows.channels,
        BLOCK_PIXELS=BLOCK_PIXELS, DEPENDENT=profile.dependent_launch,
    )  # fmt: skip
