"""Leaky ReLU's checks, tiles and launches."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from normfuse.ops.shared import checks
from normfuse.ops.shared.memory import cdiv, is_dense, result_strides
from normfuse.ops.shared.registered import require_strides
from normfuse.ops.small import frame
from normfuse.runtime import backend
from normfuse.runtime.compat.modes import is_traced, size_hint
from normfuse.runtime.launch import Launch
from normfuse.runtime.profiles import Profile, Unsupported

SMALL_BYTES = 32 << 20
"""Below this size the saved traffic is worth less than an autograd function's host time, and `auto` uses PyTorch."""


class Plan(frame.Plan):
    is_dense = False
    """Only a plan that is built may work in place."""

    @staticmethod
    def check(x: Tensor, negative_slope: Any) -> None:
        checks.floating("input", x)
        checks.number("negative_slope", negative_slope)

    @staticmethod
    def describe(x: Tensor) -> Any:
        if size_hint(x.numel()) * x.element_size() < SMALL_BYTES and backend.backend() == "auto":
            raise Unsupported("PyTorch's own kernel is faster on a small tensor")
        strides = x.stride() if not is_traced() and is_dense(x) else result_strides(x.shape, F.leaky_relu, x)
        return x.shape, strides, x.dtype, {}

    def build(self, profile: Profile, tensors: frame.Tensors) -> None:
        from normfuse.ops.small.leaky_relu.kernels import leaky_relu_kernel

        [x] = tensors
        require_strides(self.strides, x if self.traced else None)
        block, double, self.is_dense = min(2048 // x.itemsize, profile.max_tile), x.dtype == torch.float64, is_dense(x)
        self._forward, self._backward = (
            Launch(
                leaky_relu_kernel, profile, x.device, programs=min(cdiv(x.numel(), block), profile.max_grid),
                warps=4, tile=block, double=double,
                numel=x.numel(), BACKWARD=backward, BLOCK=block, INT64=profile.needs_int64(x.numel()), DOUBLE=double,
            )
            for backward in (False, True)
        )  # fmt: skip

    def new_saved(self) -> Tensor:
        """One bit an element."""
        return torch.empty(cdiv(math.prod(self.shape), 8), dtype=torch.uint8, device=self.device)

    def forward(self, tensors: frame.Tensors, slope: float, out: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        [x], out = tensors, self.new_result() if out is None else out
        mask_bits = self.new_saved() if any(self.needs_grad) else None
        self._forward(source=x, target=out, mask_bits=mask_bits, slope=slope)
        return out, mask_bits

    def backward(self, tensors: frame.Tensors, saved: Tensor, grad: Tensor, slope: float) -> list[Tensor | None]:
        self._backward(source=grad, target=(dx := self.new_result()), mask_bits=saved, slope=slope)
        return [dx]


frame.register(Plan, "leaky_relu", 1)
