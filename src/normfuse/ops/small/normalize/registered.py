"""The normalization's plan for torch.compile."""

import math
from typing import Any

import torch
from torch import Tensor

from normfuse.ops.shared.registered import Call, Operator, dtype_name, finished, like_needed, require_strides
from normfuse.ops.small.normalize.plan import Plan
from normfuse.runtime.plans import accumulator
from normfuse.runtime.profiles import Profile


class RegisteredPlan:
    registered = True

    def __init__(
        self,
        profile: Profile,
        operands: tuple[Tensor | None, ...],
        shape: torch.Size,
        strides: tuple[int, ...],
        dtype: torch.dtype,
        dim: int,
        clamp: bool,
        needs_grad: tuple[bool, ...],
    ) -> None:
        self.strides, self.needs_grad = strides, needs_grad
        self.operand_strides = tuple(None if tensor is None else tensor.stride() for tensor in operands)
        self._options, self._sizes = (dtype_name(dtype), dim, clamp, needs_grad), (*shape, *strides)

    def forward(self, operands: tuple[Tensor | None, ...], eps: float) -> list[Tensor | None]:
        return _FORWARD(Call(operands, self._options, (eps,), self._sizes))

    def backward(
        self, operands: tuple[Tensor | None, ...], saved: Tensor | None, grad: Tensor, eps: float
    ) -> list[Tensor | None]:
        return _BACKWARD(Call((*operands, saved, grad), self._options, (eps,), self._sizes))


def _result(call: Call) -> tuple[torch.Size, tuple[int, ...], torch.dtype]:
    rank = len(call.sizes) // 2
    return torch.Size(call.sizes[:rank]), tuple(call.sizes[rank:]), getattr(torch, call.options[0])


def _plan(call: Call) -> Plan:
    shape, strides, dtype = _result(call)
    require_strides(strides, *call.tensors[4:])
    _, dim, clamp, needs_grad = call.options
    # What is saved must not depend on a row's length, which may be symbolic.
    return Plan(call.profile, tuple(call.tensors[:3]), shape, strides, dtype, dim, clamp, needs_grad, always_saves=True)


def _describe_forward(call: Call) -> tuple[Any, ...]:
    (shape, strides, dtype), (_, dim, _, needs_grad), a = _result(call), call.options, call.tensors[0]
    saved = a.new_empty(math.prod((*shape[:dim], *shape[dim + 1 :])), dtype=accumulator(dtype))
    return a.new_empty_strided(shape, strides, dtype=dtype), saved if any(needs_grad) else None


def _backward(plan: Plan, call: Call) -> list[Tensor | None]:
    *operands, saved, grad = call.tensors
    return finished(plan.backward(tuple(operands), saved, grad, *call.scalars), operands)


_FORWARD = Operator(
    "normalize", 2, _plan, lambda plan, call: plan.forward(call.tensors, *call.scalars), _describe_forward
)
_BACKWARD = Operator(
    "normalize_backward", 3, _plan, _backward, lambda call: like_needed(call.tensors[:3], call.options[3])
)
