"""The narrow route's plan: the convolution with its moments, and then batch norm."""

from torch import Tensor

from normfuse.ops.chain.plan import OTHER_CONVOLUTION, Request
from normfuse.ops.chain.spec import ChainSpec
from normfuse.ops.conv.narrow import tuning
from normfuse.ops.conv.narrow.convolution import (
    CUDNN_IS_FASTER,
    Convolution,
    own_tiles,
    plan_convolution,
    read_shape,
)
from normfuse.ops.routes.batch_norm.after_convolution import ConvolutionPlan
from normfuse.runtime import backend


class NarrowPlan(ConvolutionPlan):
    description = "narrow, statistics in the epilogue"

    @staticmethod
    def convolution(request: Request) -> Convolution | str:
        spec, t = request.spec, request.operands
        assert spec.conv is not None
        if spec.conv.kind != "conv" or t.conv_weight.shape[-1:] == (1,):
            return OTHER_CONVOLUTION
        if request.traced:
            return backend.TRACED
        found = plan_convolution(spec.conv, t.x, t.conv_weight, t.conv_bias, request.autocast, request.profile)
        if isinstance(found, str) or not found.has_forward:
            return found if isinstance(found, str) else CUDNN_IS_FASTER
        if found.shape[1] == 1 or max(found.shape[2:]) == 1:
            return "the convolution's result is in both formats, between which PyTorch's norms choose"
        return found

    @classmethod
    def why_never(cls, spec: ChainSpec, x: Tensor, weight: Tensor, y: Tensor, differentiable: bool) -> str | None:
        assert spec.conv is not None
        if isinstance(shape := read_shape(spec.conv, x, weight, y.dtype), str):
            return shape
        if tuning.wants_fourth_channel(shape):
            return "the stem is faster with a fourth channel"
        return None if tuning.Pass.FORWARD in own_tiles(shape, backend.expected_profile(x.device)) else CUDNN_IS_FASTER
