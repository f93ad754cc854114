"""The pooled batch norm's plan for torch.compile."""

from typing import Any

from torch import Tensor

from normfuse.ops.batch_norm.plan import Maybe, Wanted
from normfuse.ops.pool.plan import Plan
from normfuse.ops.shared.registered import Call, Operator, like_wanted, require_strides
from normfuse.runtime.plans import accumulator


class RegisteredPlan(Plan):
    registered = True

    def prepare(self, x: Tensor) -> None:
        self._options = (self.window, self.training, self.activation, self.differentiable)

    def forward(self, x: Tensor, weight: Maybe, bias: Maybe, buffers: tuple, scalars: tuple) -> Any:
        return _FORWARD(Call((x, weight, bias), self._options, scalars, self.shape, buffers), self.training)

    def backward(self, grad: Tensor, fork_grad: Maybe, kept: tuple, wanted: Wanted, slope: float) -> Any:
        return _BACKWARD(Call((*kept, grad, fork_grad), (*self._options, wanted), (slope,), self.shape))


def _plan(call: Call) -> Plan:
    plan = Plan(call.profile, call.tensors[0], tuple(call.sizes), *call.options[:4])
    require_strides(plan.input_strides, call.tensors[0])
    require_strides(plan.strides, *call.tensors[3:5], *call.tensors[6:])
    return plan


def _describe_forward(call: Call) -> tuple[Maybe, ...]:
    x = call.tensors[0]
    outputs = RegisteredPlan(call.profile, x, tuple(call.sizes), *call.options).new_outputs()
    return *outputs, x.new_empty((4, x.shape[1]), dtype=accumulator(x.dtype))


_FORWARD = Operator(
    "batch_norm_max_pool",
    4,
    _plan,
    lambda plan, call: plan.forward(*call.tensors, call.buffers, call.scalars),
    _describe_forward,
    has_buffers=True,
)
_BACKWARD = Operator(
    "batch_norm_max_pool_backward",
    3,
    _plan,
    lambda plan, call: plan.backward(*call.tensors[6:], call.tensors[:6], call.options[4], *call.scalars),
    lambda call: like_wanted(call.tensors[:3], call.options[4]),
)
