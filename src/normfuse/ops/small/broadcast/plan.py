"""Tiles and launches for the broadcast kernel."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from normfuse.ops.shared.memory import cdiv, ceil_power_of_2
from normfuse.runtime.launch import Launch
from normfuse.runtime.plans import accumulator
from normfuse.runtime.profiles import Profile

SMALL_BYTES = 2 << 20
"""Below this size the saved traffic is worth less than an autograd function's host time, and `auto` uses PyTorch."""


class Summing(NamedTuple):
    programs_per_core: int
    """It limits the splits of an image's pixels, which cost partial sums and a launch to add those."""
    stages: int
    """With one, ptxas waits for each load before it issues the next."""


MEANS = Summing(1, 4)
PRODUCTS = Summing(8, 1)


class Plan:
    def __init__(self, profile: Profile, x: Tensor, per_channel: bool) -> None:
        self.shape, self.strides, self.dtype, self.device = x.shape, x.stride(), x.dtype, x.device
        self.pixels = math.prod(x.shape[2:])
        self._profile, self._per_channel = profile, per_channel
        self._launches: dict[tuple[bool, ...], tuple[Launch, int]] = {}

    def _plan(self, summing: Summing | None) -> tuple[Launch, int]:
        from normfuse.ops.small.broadcast.kernels import broadcast_kernel

        profile, (images, channels) = self._profile, self.shape[:2]
        vector, double = math.gcd(channels, 16 // self.dtype.itemsize), self.dtype == torch.float64
        # The widest block that wastes few lanes.
        widths = [min(count * vector, ceil_power_of_2(channels)) for count in (16, 8, 4)]
        columns = next((width for width in widths if cdiv(channels, width) * width <= 1.15 * channels), widths[-1])
        rows, blocks = min(512 * vector // columns, ceil_power_of_2(self.pixels)), cdiv(channels, columns)
        splits = cdiv(self.pixels, 2 * rows)
        if summing:
            splits = min(splits, cdiv(summing.programs_per_core * profile.cores, images * blocks))
        launch = Launch(
            broadcast_kernel, profile, self.device, programs=images * splits * blocks, warps=4, tile=rows * columns,
            double=double,
            pixels=self.pixels, width=channels // vector, channels=channels, blocks=blocks, splits=splits,
            PER_CHANNEL=self._per_channel, VECTOR=vector, BLOCK_ROWS=rows, BLOCK_COLUMNS=columns, DOUBLE=double,
            STAGES=summing.stages if summing else 1, DEPENDENT=profile.dependent_launch,
        )  # fmt: skip
        return launch, splits

    def __call__(
        self, x: Tensor | None, factor: Tensor | None, addend: Tensor | None, other: Tensor | None, writes: bool = True
    ) -> tuple[Tensor | None, Tensor | None]:
        """`x * factor + addend / pixels` if it `writes`, and the (N, C) sums of `x * other` if there is an `other`."""
        key = (x is None, factor is None, addend is None, other is None, writes)
        summing = None if other is None else PRODUCTS
        launch, splits = self._launches.get(key) or self._launches.setdefault(key, self._plan(summing))
        out = torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device) if writes else None
        sums = None
        if other is not None:
            dtype = self.dtype if splits == 1 and self._per_channel else accumulator(self.dtype)
            sums = torch.empty((self.shape[0], splits, self.shape[1]), dtype=dtype, device=self.device)
        launch(x=x, factor=factor, addend=addend, other=other, out=out, sums=sums, share=1 / self.pixels)
        return out, None if sums is None else sums.sum(1) if splits > 1 else sums[:, 0]

    def means(self, x: Tensor, shape: tuple[int, ...], strides: tuple[int, ...]) -> Tensor:
        """One for each image and channel, in a dense tensor of this form."""
        launch, splits = self._launches.get(()) or self._launches.setdefault((), self._plan(MEANS))
        out = sums = torch.empty_strided(shape, strides, dtype=self.dtype, device=self.device)
        if splits > 1:
            sums = out.new_empty((shape[0], splits, shape[1]), dtype=accumulator(self.dtype))
        launch(x=x, sums=sums, share=1 / self.pixels)
        return out if sums is out else out.copy_(sums.sum(1).view(shape))
