"""What the routes share that run a convolution with its moments, and then batch norm."""

from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from normfuse.ops.chain import checks
from normfuse.ops.chain.operands import Gradients, Operands, Result
from normfuse.ops.chain.plan import Declined, Plan, Request, Saved, Takes
from normfuse.ops.routes import check
from normfuse.ops.routes.batch_norm.normalizer import Normalizer
from normfuse.ops.routes.batch_norm.plan import chain_strides
from normfuse.ops.shared.memory import dense_strides

P = TypeVar("P", bound=Plan)


def with_its_norm(plan: P, t: Operands) -> P | Declined:
    """For a plan with its convolution's shape and strides. It is declined if PyTorch must run or refuse the rest."""
    spec = plan.spec._replace(conv=None)
    if reason := checks.fault(spec, t._replace(x=plan.placeholder())) or plan.why_not_added(t.residual):
        return Declined(reason)
    is_one = [type(size) is int and size == 1 for size in plan.shape]
    if len(is_one) > 2 and (is_one[1] or all(is_one[2:])):  # It is in both formats, between which the norm chooses.
        y = torch.empty_strided(plan.shape, plan.strides, dtype=plan.dtype, device=plan.device)
        plan.strides = chain_strides(spec, t._replace(x=y))
    return plan


class ConvolutionSaved(NamedTuple):
    table: Tensor
    mask: Any
    y: Tensor


class ConvolutionPlan(Plan):
    takes = (Takes("conv batch training", "residual activation fork destination"),)
    saved_type, takes_slices = ConvolutionSaved, True

    def __init__(self, request: Request, convolution: Any) -> None:
        """`convolution` is a `check.Convolution` with a `shape`, `strides` and `splits`."""
        super().__init__(request)
        self._convolution, self.input_strides = convolution, self.strides_to_read(request)
        self.shape, self.strides = convolution.shape, convolution.strides

    @staticmethod
    def convolution(request: Request) -> Any:
        """The launches for the request's convolution, or why this route has none."""
        raise NotImplementedError

    @staticmethod
    def strides_to_read(request: Request) -> tuple[int, ...]:
        x = request.operands.x
        return x.stride() if request.autocast in (None, x.dtype) else dense_strides(x.shape, x.stride())

    @classmethod
    def choose(cls, request: Request) -> Plan | Declined:
        found = cls.convolution(request)
        return Declined(found) if isinstance(found, str) else with_its_norm(cls(request, found), request.operands)

    def build(self) -> None:
        self._norm = Normalizer(self, given_moments=self._convolution.splits)

    def why_untrusted(self, t: Operands, needs: Any = None, prologue: check.Prologue | None = None) -> str | None:
        if not self.profile.checks_convolutions:
            return None
        assert self.spec.conv is not None
        needs = needs or (*(self.differentiable and one.requires_grad for one in (t.x, t.conv_weight)), False)
        given = self.spec.conv, t.x, t.conv_weight, t.conv_bias, needs
        return check.why_untrusted(self._convolution, *given, splits=self._convolution.splits, prologue=prologue)

    def forward(self, t: Operands) -> tuple[Result, Saved]:
        partials = self._norm.statistics.scratch(3 * self._convolution.splits + 1)
        y = self._convolution.forward(t.x, t.conv_weight, t.conv_bias, partials)
        result, saved = self._norm.forward(t._replace(x=y), partials)
        return result, ConvolutionSaved(saved.table, saved.mask, y)

    def backward(
        self, grad: Tensor, fork_grad: Tensor | None, t: Operands, saved: Saved, needs: Gradients
    ) -> Gradients:
        wanted = needs.x, needs.conv_weight, False
        after = self._norm.backward(grad, fork_grad, t._replace(x=saved.y), saved, needs._replace(x=any(wanted)))
        return self._with_convolutions(after, self._from_output(after.x, t, wanted) if any(wanted) else (), t, needs)

    def _from_output(self, dy: Tensor, t: Operands, wanted: check.Needs) -> Any:
        """The gradients of the convolution's input and weight."""
        return self._convolution.backward(dy, t.x, t.conv_weight, wanted)

    @staticmethod
    def _with_convolutions(after: Gradients, found: Any, t: Operands, needs: Gradients) -> Gradients:
        """The norm takes the convolution's bias away again."""
        (dx, dweight, *_), dbias = found or (None, None), torch.zeros_like(t.conv_bias) if needs.conv_bias else None
        return after._replace(x=dx, conv_weight=dweight, conv_bias=dbias)

    def mask(self, saved: Saved) -> Tensor | None:
        return self._norm.mask(saved)
