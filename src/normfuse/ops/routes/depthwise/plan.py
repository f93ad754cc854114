"""The depthwise route's plan: the convolution with its moments, and then batch norm."""

import functools
from typing import Any

import torch
from torch import Tensor

from normfuse.ops.chain.operands import Gradients, Operands
from normfuse.ops.chain.plan import OTHER_CONVOLUTION, Request, Saved
from normfuse.ops.chain.spec import ChainSpec
from normfuse.ops.layout import wrappers
from normfuse.ops.routes import check
from normfuse.ops.routes.batch_norm.after_convolution import ConvolutionPlan
from normfuse.ops.routes.depthwise import tuning
from normfuse.ops.routes.depthwise.convolution import Convolution, Normalized, plan_convolution, read_shape
from normfuse.ops.routes.depthwise.prologue import through_norm
from normfuse.ops.shared.autograd import reference_gradients
from normfuse.runtime import backend


class DepthwisePlan(ConvolutionPlan):
    description = "depthwise, statistics in the epilogue"

    def __init__(self, request: Request, convolution: Convolution) -> None:
        super().__init__(request, convolution)
        # The kernel reads the norm's sums from its parameters' gradients, which must not be rounded.
        exact = all(
            v is not None and v.dtype == torch.float32 for v in (request.operands.weight, request.operands.bias)
        )
        self._goes_through_norm = (
            exact and not self.spec.residual and tuning.goes_through_norm(convolution.sizes, self.activation)
        )

    @staticmethod
    def convolution(request: Request) -> Convolution | str:
        spec, t = request.spec, request.operands
        assert spec.conv is not None
        if spec.conv.groups == 1:
            return OTHER_CONVOLUTION
        if request.traced:
            return backend.TRACED
        return plan_convolution(spec.conv, t.x, t.conv_weight, t.conv_bias, request.autocast, request.profile)

    @classmethod
    def why_never(cls, spec: ChainSpec, x: Tensor, weight: Tensor, y: Tensor, differentiable: bool) -> str | None:
        assert spec.conv is not None
        shape = read_shape(spec.conv, x, weight, y.dtype)
        return shape if isinstance(shape, str) else None

    def why_untrusted(self, t: Operands, needs: Any = None, prologue: check.Prologue | None = None) -> str | None:
        if self._goes_through_norm and self.profile.checks_convolutions:
            prologue = functools.partial(through_norm, self.activation)
        return super().why_untrusted(t, needs, prologue)

    def backward(
        self, grad: Tensor, fork_grad: Tensor | None, t: Operands, saved: Saved, needs: Gradients
    ) -> Gradients:
        wanted = needs.x, needs.conv_weight, False
        with_norm = any(wanted) and self._goes_through_norm and fork_grad is None and not self.pitch(grad)
        if not with_norm or self.why_untrusted(t, wanted):
            return super().backward(grad, fork_grad, t, saved, needs)
        sums = needs._replace(x=False, weight=True, bias=True)
        after = self._norm.backward(grad, None, t._replace(x=saved.y), saved, sums)
        norm = Normalized(saved.y, saved.table, t.weight, after.weight, after.bias, t.slope, self.activation)
        found = self._convolution.backward(grad, t.x, t.conv_weight, wanted, norm)
        after = after._replace(weight=after.weight if needs.weight else None, bias=after.bias if needs.bias else None)
        return self._with_convolutions(after, found, t, needs)

    def _from_output(self, dy: Tensor, t: Operands, wanted: check.Needs) -> Any:
        """Only now may it turn out that this kernel is needed, and not the one that forward had checked."""
        if not super().why_untrusted(t, wanted):
            return super()._from_output(dy, t, wanted)

        def convolve(x: Tensor, weight: Tensor) -> Tensor:
            return wrappers.convolve(self.spec.conv, x, weight.to(x.dtype), None)

        leaves = [one.detach().requires_grad_(need) for one, need in zip((t.x, t.conv_weight), wanted, strict=False)]
        return reference_gradients(convolve, leaves, wanted[:2], dy)
