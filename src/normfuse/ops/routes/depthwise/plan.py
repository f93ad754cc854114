"""The depthwise route's plan: the convolution with its moments, and then batch norm."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normfuse.ops.chain import checks
from normfuse.ops.chain.operands import Gradients, Operands, Result
from normfuse.ops.chain.plan import OTHER_CONVOLUTION, Declined, Plan, Request, Saved, Takes
from normfuse.ops.chain.spec import ChainSpec
from normfuse.ops.layout import wrappers
from normfuse.ops.routes import check
from normfuse.ops.routes.batch_norm.normalizer import Normalizer
from normfuse.ops.routes.depthwise import tuning
from normfuse.ops.routes.depthwise.convolution import Convolution, Normalized, plan_convolution, read_shape
from normfuse.ops.routes.depthwise.prologue import through_norm
from normfuse.ops.shared.autograd import reference_gradients
from normfuse.runtime import backend


class DepthwiseSaved(NamedTuple):
    table: Tensor
    mask: Any
    y: Tensor


class DepthwisePlan(Plan):
    takes = (Takes("conv batch training", "residual activation fork destination"),)
    saved_type, description = DepthwiseSaved, "depthwise, statistics in the epilogue"
    takes_slices = True

    def __init__(self, request: Request, convolution: Convolution) -> None:
        super().__init__(request)
        self._convolution, self.input_strides = convolution, request.operands.x.stride()
        self.shape, self.strides = convolution.shape, convolution.strides
        # The kernel reads the norm's sums from its parameters' gradients, which must not be rounded.
        exact = all(
            v is not None and v.dtype == torch.float32 for v in (request.operands.weight, request.operands.bias)
        )
        self._goes_through_norm = (
            exact and not self.spec.residual and tuning.goes_through_norm(convolution.sizes, self.activation)
        )

    @classmethod
    def choose(cls, request: Request) -> Plan | Declined:
        spec, t = request.spec, request.operands
        assert spec.conv is not None
        if spec.conv.groups == 1:
            return Declined(OTHER_CONVOLUTION)
        if request.traced:
            return Declined(backend.TRACED)
        found = plan_convolution(spec.conv, t.x, t.conv_weight, t.conv_bias, request.autocast, request.profile)
        if isinstance(found, str):
            return Declined(found)
        plan = cls(request, found)
        after = spec._replace(conv=None), t._replace(x=plan.placeholder())
        reason = checks.fault(*after) or plan.why_not_added(t.residual)
        return Declined(reason) if reason else plan

    @classmethod
    def why_never(cls, spec: ChainSpec, x: Tensor, weight: Tensor, y: Tensor, differentiable: bool) -> str | None:
        assert spec.conv is not None
        shape = read_shape(spec.conv, x, weight, y.dtype)
        return shape if isinstance(shape, str) else None

    def build(self) -> None:
        self._norm = Normalizer(self, given_moments=self._convolution.splits)

    def why_untrusted(self, t: Operands) -> str | None:
        needs = self.differentiable and t.x.requires_grad, self.differentiable and t.conv_weight.requires_grad, False
        return self._why_untrusted(t, needs, self._goes_through_norm)

    def _why_untrusted(self, t: Operands, needs: check.Needs, with_norm: bool) -> str | None:
        if not self.profile.checks_convolutions:
            return None
        assert self.spec.conv is not None
        return check.why_untrusted(
            self._convolution, self.spec.conv, t.x, t.conv_weight, t.conv_bias, needs, splits=self._convolution.splits,
            prologue=functools.partial(through_norm, self.activation) if with_norm else None,
        )  # fmt: skip

    def forward(self, t: Operands) -> tuple[Result, Saved]:
        partials = self._norm.statistics.scratch(3 * self._convolution.splits + 1)
        y = self._convolution.forward(t.x, t.conv_weight, t.conv_bias, partials)
        result, saved = self._norm.forward(t._replace(x=y), partials)
        return result, DepthwiseSaved(saved.table, saved.mask, y)

    def backward(
        self, grad: Tensor, fork_grad: Tensor | None, t: Operands, saved: Saved, needs: Gradients
    ) -> Gradients:
        needs_dy, dx, dconv_weight = needs.x or needs.conv_weight, None, None
        wanted, operands = (needs.x, needs.conv_weight, False), t._replace(x=saved.y)
        with_norm = needs_dy and self._goes_through_norm and fork_grad is None and not self.pitch(grad)
        if with_norm and not self._why_untrusted(t, wanted, True):
            after = self._norm.backward(grad, None, operands, saved, needs._replace(x=False, weight=True, bias=True))
            norm = Normalized(saved.y, saved.table, t.weight, after.weight, after.bias, t.slope, self.activation)
            dx, dconv_weight, _ = self._convolution.backward(grad, t.x, t.conv_weight, wanted, norm)
            after = after._replace(
                weight=after.weight if needs.weight else None, bias=after.bias if needs.bias else None
            )
        else:
            after = self._norm.backward(grad, fork_grad, operands, saved, needs._replace(x=needs_dy))
            # Only now may it turn out that this kernel is needed, and not the one that forward had checked.
            if needs_dy and self._why_untrusted(t, wanted, False):
                dx, dconv_weight = self._library_backward(after.x, t, wanted[:2])
            elif needs_dy:
                dx, dconv_weight, _ = self._convolution.backward(after.x, t.x, t.conv_weight, wanted)
        dconv_bias = torch.zeros_like(t.conv_bias) if needs.conv_bias else None
        return after._replace(x=dx, conv_weight=dconv_weight, conv_bias=dconv_bias)

    def _library_backward(self, dy: Tensor, t: Operands, needs: tuple[bool, bool]) -> list[Any]:
        def convolve(x: Tensor, weight: Tensor) -> Tensor:
            return wrappers.convolve(self.spec.conv, x, weight.to(x.dtype), None)

        leaves = [one.detach().requires_grad_(need) for one, need in zip((t.x, t.conv_weight), needs, strict=True)]
        return reference_gradients(convolve, leaves, needs, dy)

    def mask(self, saved: Saved) -> Tensor | None:
        return self._norm.mask(saved)
