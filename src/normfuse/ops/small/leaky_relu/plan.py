"""Tiles and launches for leaky ReLU."""

import torch
import torch.nn.functional as F
from torch import Tensor

from normfuse.ops.shared.memory import cdiv, is_dense, result_strides
from normfuse.runtime.launch import Launch
from normfuse.runtime.profiles import Profile

SMALL_BYTES = 32 << 20
"""Below this size the saved traffic is worth less than an autograd function's host time, and `auto` uses PyTorch."""


def choose_tile(itemsize: int) -> tuple[int, int]:
    """Elements and warps."""
    return 2048 // itemsize, 4


class Plan:
    def __init__(self, profile: Profile, x: Tensor, differentiable: bool) -> None:
        from normfuse.ops.small.leaky_relu.kernels import leaky_relu_kernel

        self.shape, self.dtype, self.device, self.differentiable = x.shape, x.dtype, x.device, differentiable
        self.dense = is_dense(x)
        self.strides = x.stride() if self.dense else result_strides(x.shape, F.leaky_relu, x)
        self.mask_size = cdiv(x.numel(), 8)
        block, warps = choose_tile(x.element_size())
        block, double = min(block, profile.max_tile), x.dtype == torch.float64
        self._forward, self._backward = (
            Launch(
                leaky_relu_kernel, profile, x.device, programs=min(cdiv(x.numel(), block), profile.max_grid),
                warps=warps, tile=block, double=double,
                numel=x.numel(), BACKWARD=backward, BLOCK=block, INT64=profile.needs_int64(x.numel()), DOUBLE=double,
            )
            for backward in (False, True)
        )  # fmt: skip

    def _new_output(self) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)

    def forward(self, x: Tensor, slope: float, in_place: bool) -> tuple[Tensor, Tensor | None]:
        """The output, and for backward one bit an element."""
        out = x if in_place else self._new_output()
        mask_bits = torch.empty(self.mask_size, dtype=torch.uint8, device=self.device) if self.differentiable else None
        self._forward(source=x, target=out, mask_bits=mask_bits, slope=slope)
        return out, mask_bits

    def backward(self, grad: Tensor, mask_bits: Tensor, slope: float) -> Tensor:
        dx = self._new_output()
        self._backward(source=grad, target=dx, mask_bits=mask_bits, slope=slope)
        return dx
