"""Depthwise and narrow convolutions, on the kernels that training uses."""

from typing import Any

from torch import Tensor

from normfuse.ops.chain.operands import Operands, Result
from normfuse.ops.chain.plan import Declined, Plan, Request, Saved, Takes
from normfuse.ops.chain.spec import ChainSpec
from normfuse.ops.conv.narrow.convolution import Ending
from normfuse.ops.routes.batch_norm.after_convolution import with_its_norm
from normfuse.ops.routes.depthwise.plan import DepthwisePlan
from normfuse.ops.routes.inference.plan import CHAINS, InferencePlan, norm_of
from normfuse.ops.routes.narrow.plan import NarrowPlan


class _FilterPlan(InferencePlan):
    in_training: Any
    """The route that takes the same convolutions."""

    def __init__(self, request: Request, convolution: Any) -> None:
        super().__init__(request)
        self._convolution, self.input_strides = convolution, self.in_training.strides_to_read(request)
        self.shape, self.strides = convolution.shape, convolution.strides

    @classmethod
    def offer(cls, request: Request) -> Plan | Declined:
        found = cls.in_training.convolution(request)
        return Declined(found) if isinstance(found, str) else with_its_norm(cls(request, found), request.operands)

    @classmethod
    def why_no_offer(cls, spec: ChainSpec, x: Tensor, weight: Tensor, y: Tensor) -> str | None:
        return cls.in_training.why_never(spec, x, weight, y, False)

    def build(self) -> None:
        """The convolution makes its launches when it first needs them."""


class DepthwiseInferencePlan(_FilterPlan):
    takes = (Takes("conv eval", CHAINS),)
    in_training, description = DepthwisePlan, "in the depthwise convolution's epilogue"

    def forward(self, t: Operands) -> tuple[Result, Saved]:
        given = t.x, t.conv_weight, t.conv_bias
        out = self._convolution.forward(*given, None, self.activation, slope=t.slope, **norm_of(t))
        return Result(out if out.stride() == self.strides else out.as_strided(self.shape, self.strides)), None


class NarrowInferencePlan(_FilterPlan):
    in_training, description, takes_slices = NarrowPlan, "in the narrow convolution's epilogue", True

    def forward(self, t: Operands) -> tuple[Result, Saved]:
        given = t.x, t.conv_weight, t.conv_bias, None, t.residual, Ending(1.0, self.activation, t.slope)
        return Result(self._convolution.forward(*given, self.destination(t), **norm_of(t))), None
