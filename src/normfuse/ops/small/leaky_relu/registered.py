"""Leaky ReLU's plan for torch.compile."""

import torch
import torch.nn.functional as F
from torch import Tensor

from normfuse.ops.shared.memory import cdiv, dense_strides, result_strides
from normfuse.ops.shared.registered import Call, Operator, require_strides
from normfuse.ops.small.leaky_relu.plan import Plan
from normfuse.runtime.profiles import Profile


class RegisteredPlan:
    registered = True
    dense = False
    """So that it is never asked to work in place."""

    def __init__(self, profile: Profile, x: Tensor, differentiable: bool) -> None:
        self.differentiable, self.strides = differentiable, result_strides(x.shape, F.leaky_relu, x)

    def forward(self, x: Tensor, slope: float, in_place: bool) -> list[Tensor | None]:
        return _FORWARD(Call((x,), (self.differentiable,), (slope,)))

    def backward(self, grad: Tensor, mask_bits: Tensor, slope: float) -> Tensor:
        return _BACKWARD(Call((grad, mask_bits), (True,), (slope,)))[0]


def _plan(call: Call) -> Plan:
    x = call.tensors[0]
    require_strides(dense_strides(x.shape, x.stride()), x)
    return Plan(call.profile, x, *call.options)


def _describe_forward(call: Call) -> tuple[Tensor, Tensor | None]:
    [x], [differentiable] = call.tensors, call.options
    return torch.empty_like(x), x.new_empty(cdiv(x.numel(), 8), dtype=torch.uint8) if differentiable else None


_FORWARD = Operator(
    "leaky_relu", 2, _plan, lambda plan, call: plan.forward(*call.tensors, *call.scalars, False), _describe_forward
)
_BACKWARD = Operator(
    "leaky_relu_backward",
    1,
    _plan,
    lambda plan, call: [plan.backward(*call.tensors, *call.scalars)],
    lambda call: [torch.empty_like(call.tensors[0])],
)
