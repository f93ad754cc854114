"""The narrow route's plan: the convolution with its moments, and then batch norm."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from normfuse.ops.chain import checks
from normfuse.ops.chain.operands import Gradients, Operands, Result
from normfuse.ops.chain.plan import OTHER_CONVOLUTION, Declined, Plan, Request, Saved, Takes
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
from normfuse.ops.routes import check
from normfuse.ops.routes.batch_norm.normalizer import Normalizer
from normfuse.runtime import backend


class NarrowSaved(NamedTuple):
    table: Tensor
    mask: Any
    y: Tensor


class NarrowPlan(Plan):
    takes = (Takes("conv batch training", "residual activation fork destination"),)
    saved_type, description = NarrowSaved, "narrow, statistics in the epilogue"
    takes_slices = True

    def __init__(self, request: Request, convolution: Convolution) -> None:
        super().__init__(request)
        x, self._convolution = request.operands.x, convolution
        self.shape, self.strides = convolution.shape, convolution.strides
        self.input_strides = x.stride() if x.dtype == self.dtype else strides_of(x.shape, True)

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
        plan = cls(request, found)
        after = spec._replace(conv=None), t._replace(x=plan.placeholder())
        reason = checks.fault(*after) or plan.why_not_added(t.residual)
        return Declined(reason) if reason else plan

    @classmethod
    def why_never(cls, spec: ChainSpec, x: Tensor, weight: Tensor, y: Tensor, differentiable: bool) -> str | None:
        assert spec.conv is not None
        if isinstance(shape := read_shape(spec.conv, x, weight, y.dtype), str):
            return shape
        if tuning.wants_fourth_channel(shape):
            return "the stem is faster with a fourth channel"
        return None if tuning.Pass.FORWARD in own_tiles(shape, expected_profile(x.device)) else CUDNN_IS_FASTER

    def build(self) -> None:
        self._norm = Normalizer(self, given_moments=self._convolution.splits)

    def why_untrusted(self, t: Operands) -> str | None:
        assert self.spec.conv is not None
        needs = self.differentiable and t.x.requires_grad, self.differentiable and t.conv_weight.requires_grad, False
        given = t.x, t.conv_weight, t.conv_bias
        return check.why_untrusted(self._convolution, self.spec.conv, *given, needs, splits=self._convolution.splits)

    def forward(self, t: Operands) -> tuple[Result, Saved]:
        partials = self._norm.statistics.scratch(3 * self._convolution.splits + 1)
        y = self._convolution.forward(t.x, t.conv_weight, t.conv_bias, partials)
        result, saved = self._norm.forward(t._replace(x=y), partials)
        return result, NarrowSaved(saved.table, saved.mask, y)

    def backward(
        self, grad: Tensor, fork_grad: Tensor | None, t: Operands, saved: Saved, needs: Gradients
    ) -> Gradients:
        needs_dy, dx, dconv_weight = needs.x or needs.conv_weight, None, None
        after = self._norm.backward(grad, fork_grad, t._replace(x=saved.y), saved, needs._replace(x=needs_dy))
        if needs_dy:
            wanted = needs.x, needs.conv_weight, False
            dx, dconv_weight, _ = self._convolution.backward(after.x, t.x, t.conv_weight, wanted)
        dconv_bias = torch.zeros_like(t.conv_bias) if needs.conv_bias else None
        return after._replace(x=dx, conv_weight=dconv_weight, conv_bias=dconv_bias)

    def mask(self, saved: Saved) -> Tensor | None:
        return self._norm.mask(saved)
