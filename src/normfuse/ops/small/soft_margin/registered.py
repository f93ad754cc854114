"""The soft margin loss's plan for torch.compile."""

import torch
from torch import Tensor

from normfuse.ops.shared.memory import result_strides
from normfuse.ops.shared.registered import Call, Operator, dtype_name, finished, like_needed, require_strides
from normfuse.ops.small.soft_margin.plan import Plan
from normfuse.runtime.profiles import Profile


class RegisteredPlan:
    registered = True

    def __init__(
        self,
        profile: Profile,
        x: Tensor,
        target: Tensor,
        reduction: str,
        dtype: torch.dtype,
        needs_grad: tuple[bool, ...],
    ) -> None:
        self.reduction, self.needs_grad, self.strides = reduction, needs_grad, result_strides(x.shape, torch.neg, x)
        self.operand_strides = (x.stride(), target.stride())
        self._options = (reduction, dtype_name(dtype), needs_grad)

    def forward(self, x: Tensor, target: Tensor) -> Tensor:
        return _FORWARD(Call((x, target), self._options, (), self.strides))[0]

    def backward(self, x: Tensor, target: Tensor, grad: Tensor) -> list[Tensor | None]:
        return _BACKWARD(Call((x, target, grad), self._options))


def _plan(call: Call) -> Plan:
    (x, target, *grad), (reduction, dtype, needs_grad) = call.tensors, call.options
    plan = Plan(call.profile, x, target, reduction, getattr(torch, dtype), needs_grad)
    require_strides(plan.strides if reduction == "none" else (), *grad)
    return plan


def _describe_forward(call: Call) -> list[Tensor]:
    x, (reduction, dtype, _) = call.tensors[0], call.options
    shape, strides = (x.shape, call.sizes) if reduction == "none" else ((), ())
    return [x.new_empty_strided(shape, strides, dtype=getattr(torch, dtype))]


_FORWARD = Operator("soft_margin_loss", 1, _plan, lambda plan, call: [plan.forward(*call.tensors)], _describe_forward)
_BACKWARD = Operator(
    "soft_margin_loss_backward",
    2,
    _plan,
    lambda plan, call: finished(plan.backward(*call.tensors), call.tensors[:2]),
    lambda call: like_needed(call.tensors[:2], call.options[2]),
)
