"""The narrow route's plan: the convolution with its moments, and then batch norm."""

from torch import Tensor

from normfuse.ops.chain.plan import OTHER_CONVOLUTION, Declined, Plan, Request
from normfuse.ops.chain.spec import ChainSpec
from normfuse.ops.conv.narrow import tuning
from normfuse.ops.conv.narrow.convolution import (
    CUDNN_IS_FASTER,
    Convolution,
    expected_profile,
    own_tiles,
    plan_convolution,
    read_shape,
)
from normfuse.ops.layout.form import strides_of
from normfuse.ops.routes.batch_norm.after_convolution import ConvolutionPlan
from normfuse.runtime import backend


class NarrowPlan(ConvolutionPlan):
    description = "narrow, statistics in the epilogue"

    def __init__(self, request: Request, convolution: Convolution) -> None:
        super().__init__(request, convolution)
        if request.operands.x.dtype != self.dtype:  # A slice's cast is dense.
            self.input_strides = strides_of(request.operands.x.shape, True)

    @classmethod
    def choose(cls, request: Request) -> Plan | Declined:
        spec, t = request.spec, request.operands
        assert spec.conv is not None
        if spec.conv.kind != "conv" or t.conv_weight.shape[-1:] == (1,):
            return Declined(OTHER_CONVOLUTION)
        if request.traced:
            return Declined(backend.TRACED)
        found = plan_convolution(spec.conv, t.x, t.conv_weight, t.conv_bias, request.autocast, request.profile)
        if isinstance(found, str) or not found.has_forward:
            return Declined(found if isinstance(found, str) else CUDNN_IS_FASTER)
        if found.shape[1] == 1 or max(found.shape[2:]) == 1:
            return Declined("the convolution's result is in both formats, between which PyTorch's norms choose")
        return cls(request, found).if_norm_suits(t)

    @classmethod
    def why_never(cls, spec: ChainSpec, x: Tensor, weight: Tensor, y: Tensor, differentiable: bool) -> str | None:
        assert spec.conv is not None
        if isinstance(shape := read_shape(spec.conv, x, weight, y.dtype), str):
            return shape
        if tuning.wants_fourth_channel(shape):
            return "the stem is faster with a fourth channel"
        return None if tuning.Pass.FORWARD in own_tiles(shape, expected_profile(x.device)) else CUDNN_IS_FASTER
