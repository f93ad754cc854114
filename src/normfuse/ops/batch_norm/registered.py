"""Batch norm's plan for torch.compile."""

from typing import Any

import torch
from torch import Tensor

from normfuse.ops.batch_norm.plan import Maybe, Plan, Wanted
from normfuse.ops.shared.memory import dense_strides
from normfuse.ops.shared.registered import Call, Operator, like_wanted, require_strides
from normfuse.runtime.plans import accumulator


class RegisteredPlan(Plan):
    registered = True
    route = "registered operator"

    def prepare(self, given: int) -> None:
        from torch.fx.experimental.symbolic_shapes import statically_known_true as known

        # The layout may depend on sizes that are not known yet, but its vectors are at least this long.
        unit = self.channels if known(self.positions == 1) else self.positions
        vector = next(size for size in (8, 4, 2, 1) if known(unit % size == 0))
        self.gate_bytes = self.count * self.channels // vector if self.saves_gates else 0

    def forward(
        self,
        x: Tensor,
        weight: Maybe,
        bias: Maybe,
        residual: Maybe,
        buffers: tuple,
        scalars: tuple,
        group: Any,
        shortcut: Maybe,
        partials: Maybe = None,
    ) -> Any:
        options = (self.training, self.activation, self.differentiable, self.deferred)
        call = Call((x, weight, bias, residual, shortcut), options, scalars, (self.gate_bytes,), buffers)
        return _FORWARD(call, moves=self.training)

    def backward(self, grad: Tensor, fork_grad: Maybe, kept: tuple, wanted: Wanted, slope: float, group: Any) -> Any:
        # An operator may not return its input.
        passes = wanted[3] and fork_grad is None and self.activation is None
        options = (self.training, self.activation, (*wanted[:3], wanted[3] and not passes))
        *gradients, dresidual = _BACKWARD(Call((grad, fork_grad, *kept), options, (slope,)))
        return *gradients, grad if passes else dresidual


def _plan(call: Call, x: Tensor, alike: tuple[Maybe, ...], **traits: Any) -> Plan:
    strides = dense_strides(x.shape, x.stride())
    require_strides(strides, x, *alike)
    return Plan(call.profile, x, strides, training=call.options[0], activation=call.options[1], **traits)


def _plan_forward(call: Call) -> Plan:
    (x, _, _, residual, _), (_, _, differentiable, deferred) = call.tensors, call.options
    plan = _plan(call, x, (residual,), residual=residual is not None, differentiable=differentiable, deferred=deferred)
    [plan.gate_bytes] = call.sizes
    return plan


def _describe_forward(call: Call) -> tuple[Maybe, ...]:
    x, (_, _, differentiable, deferred), [gate_bytes] = call.tensors[0], call.options, call.sizes
    saved = x.new_empty((4 if deferred else 2, x.shape[1]), dtype=accumulator(x.dtype))
    gates = x.new_empty(gate_bytes, dtype=torch.uint8) if gate_bytes else None
    return None if deferred else torch.empty_like(x), saved if deferred or differentiable else None, gates


def _plan_backward(call: Call) -> Plan:
    grad, fork_grad, x, residual = call.tensors[:4]
    return _plan(call, x, (grad, fork_grad, residual), residual=False, differentiable=True)


def _describe_backward(call: Call) -> list[Maybe]:
    _, _, x, _, _, weight, bias, _ = call.tensors
    return like_wanted((x, weight, bias, x), call.options[2])


_FORWARD = Operator(
    "batch_norm",
    3,
    _plan_forward,
    lambda plan, call: plan.forward(*call.tensors[:4], call.buffers, call.scalars, None, call.tensors[4]),
    _describe_forward,
    has_buffers=True,
)
_BACKWARD = Operator(
    "batch_norm_backward",
    4,
    _plan_backward,
    lambda plan, call: plan.backward(*call.tensors[:2], call.tensors[2:], call.options[2], *call.scalars, None),
    _describe_backward,
)
