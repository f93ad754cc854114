"""cuDNN's convolution with ReLU in its epilogue, after a launch that folds the norm into a copy of the filter."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from normfuse.ops.chain.operands import Operands, Result
from normfuse.ops.chain.plan import OTHER_CONVOLUTION, Declined, Plan, Request, Saved
from normfuse.ops.chain.spec import ChainSpec
from normfuse.ops.conv.narrow import cudnn
from normfuse.ops.layout.form import strides_of
from normfuse.ops.routes.batch_norm.after_convolution import with_its_norm
from normfuse.ops.routes.inference import tuning
from normfuse.ops.routes.inference.folding import Folding
from normfuse.ops.routes.inference.plan import InferencePlan
from normfuse.ops.shared.checks import have_dtype
from normfuse.ops.shared.memory import conform
from normfuse.runtime import backend, launch
from normfuse.runtime.compat.modes import without_autocast
from normfuse.runtime.profiles import Profile

_NO_EPILOGUE = "cuDNN runs the convolution, and has no epilogue for it that pays"


def _geometry(spec: ChainSpec, x: Tensor, weight: Tensor, dtype: torch.dtype, profile: Profile) -> Any:
    """The output's shape, and the stride, padding and dilation, if this route suits them."""
    conv: Any = spec.conv
    # cuDNN compiles a kernel with an epilogue for each new shape.
    is_plain = spec.has_fixed_sizes and spec.activation == "relu" and conv.groups == 1 and dtype.itemsize == 2
    if not (is_plain and x.dim() == weight.dim() == 4 and x.shape[1] == weight.shape[1]):
        return None
    geometry = stride, _, dilation = conv.geometry(2)
    if not all(type(v) is int and v >= 0 for pair in geometry for v in pair) or min(*stride, *dilation) < 1:
        return None
    axes = zip(x.shape[2:], weight.shape[2:], *geometry, strict=True)
    sides = [(size + 2 * pad - gap * (taps - 1) - 1) // step + 1 for size, taps, step, pad, gap in axes]
    shape = (len(x), len(weight), *sides)
    is_dense = x.stride() == strides_of(x.shape, True) and min(*shape[2:], *x.shape[2:]) > 1
    pays = tuning.suits_cudnn(math.prod(shape), weight.shape, spec.norm.normalizes)
    return (shape, geometry) if is_dense and pays and cudnn.has_epilogue(weight.shape[:2], x.device, profile) else None


class CudnnPlan(InferencePlan):
    description, is_checked_whole = "folded into the filter, for cuDNN's epilogue", False

    def __init__(self, request: Request, shape: tuple[int, ...], geometry: Any) -> None:
        super().__init__(request)
        self.shape, self.strides, self.input_strides = shape, strides_of(shape, True), request.operands.x.stride()
        self._geometry, self._shapes = geometry, (request.operands.x.shape, request.operands.conv_weight.shape, shape)

    @classmethod
    def offer(cls, request: Request) -> Plan | Declined:
        t, dtype = request.operands, request.autocast or request.operands.x.dtype
        found = _geometry(request.spec, t.x, t.conv_weight, dtype, request.profile)
        if not found or not have_dtype(dtype, request.autocast, t.x, t.conv_weight, t.conv_bias):
            return Declined(OTHER_CONVOLUTION)
        if request.profile.needs_int64(max(t.x.numel(), t.conv_weight.numel(), math.prod(found[0]))):
            return Declined("the convolution's kernels use 32-bit offsets")
        plan = with_its_norm(cls(request, *found), t)
        if isinstance(plan, Declined):
            return plan
        with without_autocast():
            weight = conform(t.conv_weight.detach().to(dtype), strides_of(t.conv_weight.shape, True))
            return plan if cudnn.is_sound(t.x.to(dtype), weight, t.residual, found[1]) else Declined(_NO_EPILOGUE)

    @classmethod
    def why_no_offer(cls, spec: ChainSpec, x: Tensor, weight: Tensor, y: Tensor) -> str | None:
        suits = _geometry(spec, x, weight, y.dtype, backend.expected_profile(x.device))
        return None if suits else OTHER_CONVOLUTION

    def build(self) -> None:
        self._folding = Folding(*self._shapes, self._geometry, self.dtype, self.profile, self.device)

    def forward(self, t: Operands) -> tuple[Result, Saved]:
        return Result(self._folding(t, functools.partial(self._convolve, t))), None

    def _convolve(self, t: Operands, weight: Tensor, bias: Tensor | None) -> Tensor:
        if launch.is_only_compiling():
            return self.new_output()
        with without_autocast():
            return conform(cudnn.convolve(t.x, weight, bias, t.residual, self._geometry), self.strides)
