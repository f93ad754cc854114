"""Folds an eval-mode norm into a copy of a 2-D filter, for a convolution that ends in ReLU.

In float16 the folded weights can underflow or overflow. Each call checks that on the device, and repairs the result.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from normfuse.ops.chain.operands import Operands
from normfuse.ops.layout.form import strides_of
from normfuse.ops.routes.inference.plan import norm_of
from normfuse.ops.shared.memory import conform
from normfuse.runtime.launch import Launch
from normfuse.runtime.profiles import Profile


class Folding:
    def __init__(
        self, x: Sequence[int], filters: Sequence[int], out: Sequence[int], geometry: Any, dtype: torch.dtype,
        profile: Profile, device: torch.device,
    ) -> None:  # fmt: skip
        """It takes three shapes, and in `geometry` the stride, padding and dilation."""
        from normfuse.ops.routes.inference.kernels import fold_kernel, repair_kernel

        self._dtype, self._strides = dtype, strides_of(filters, True)
        self._fold = Launch(
            fold_kernel, profile, device, programs=filters[0], warps=4, tile=2048, double=False,
            length=math.prod(filters[1:]), BLOCK=2048, DEPENDENT=profile.dependent_launch,
        )  # fmt: skip
        pairs = zip(("taps", "stride", "pad", "gap"), (filters[2:], *geometry), strict=True)
        self._repair = Launch(
            repair_kernel, profile, device, programs=profile.cores, warps=8, tile=64 * 64, double=False,
            rows=math.prod(out) // out[1], k=x[1], n=out[1], height=x[2], width=x[3], out_height=out[2],
            out_width=out[3], **{f"{name}_{axis}": pair[axis == "x"] for name, pair in pairs for axis in "yx"},
            BLOCK=64, DEPENDENT=profile.dependent_launch,
        )  # fmt: skip

    def __call__(self, t: Operands, convolve: Callable[[Tensor, Tensor | None], Tensor]) -> Tensor:
        """`convolve` gets the channels-last filter and the bias, and adds the residual. All tensors are dense."""
        given = conform(t.conv_weight.detach(), self._strides)
        biases = [one.detach() for one in (t.conv_bias, t.bias) if one is not None]
        if t.running_var is t.weight is None and len(biases) < 2:
            return convolve(given.to(self._dtype), biases[0].to(self._dtype) if biases else None)
        weight = given.new_empty_strided(given.shape, self._strides, dtype=self._dtype)
        bias = weight.new_empty(len(weight))
        losses = torch.empty_like(bias, dtype=torch.float32) if self._dtype == torch.float16 else None
        common = {"weight": given, "bias": t.conv_bias, "losses": losses, **norm_of(t)}
        self._fold(**common, new_weight=weight, new_bias=bias)
        out = convolve(weight, bias)
        if losses is not None:
            self._repair(**common, x=t.x, residual=t.residual, out=out)
        return out
