"""The fused products' plan for torch.compile. The route decides what is kept, so it is fixed when traced."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from normfuse.ops.product import plan_gram, plan_whole
from normfuse.ops.product.describe import describe
from normfuse.ops.product.problem import Maybe, Problem, Shortcut
from normfuse.ops.shared.registered import Call, Operator, like_wanted, require_strides


@dataclasses.dataclass
class RegisteredPlan:
    name: str
    problem: Problem
    route: str = "registered operator"
    registered = True

    def _options(self, *more: Any) -> tuple[Any, ...]:
        problem = self.problem
        traits = (problem.training, problem.activation, problem.residual, problem.differentiable)
        return self.name, problem.geometry and tuple(problem.geometry), traits, *more

    def statistics(self, inputs: tuple, buffers: tuple, scalars: tuple) -> tuple[Tensor, Tensor]:
        table, matrix = _STATISTICS(Call(inputs, self._options(), scalars, (), buffers), self.problem.training)
        return table, inputs[1] if matrix is None else matrix

    def forward(self, inputs: tuple, buffers: tuple, scalars: tuple, shortcut: Shortcut | None) -> tuple[Tensor, tuple]:
        tensors, walk = (inputs, ()) if shortcut is None else ((*inputs[:5], None, *shortcut[:3]), shortcut.walk)
        out, table, matrix, gates = _FORWARD(
            Call(tensors, self._options(), scalars, walk, buffers), self.problem.training
        )
        return out, (table,) if self.name == "whole" else (table, inputs[1] if matrix is None else matrix, gates)

    def backward(
        self, grad: Tensor, fork_grad: Maybe, inputs: tuple, kept: tuple, wanted: tuple[bool, ...], slope: float
    ) -> tuple[Maybe, ...]:
        # An operator may not return its input.
        passes = wanted[5] and fork_grad is None and self.problem.activation is None
        options = self._options((*wanted[:5], wanted[5] and not passes))
        *gradients, dresidual = _BACKWARD(Call((*inputs, grad, fork_grad, *kept), options, (slope,)))
        return *gradients, grad if passes else dresidual

    def opened(self, kept: tuple) -> Maybe:
        raise RuntimeError("torch.compile has no second derivatives")


def _problem(call: Call) -> Problem:
    (x, matrix, offset), (_, geometry, traits, *_) = call.tensors[:3], call.options
    return describe(x, matrix, offset, geometry, x.dtype if x.element_size() == 2 else None, *traits)


def _plan(call: Call, *like_output: Maybe) -> Any:
    problem = _problem(call)
    require_strides(problem.strides, call.tensors[5], *like_output)
    return (plan_whole.WholePlan if call.options[0] == "whole" else plan_gram.GramPlan)(problem)


def _new(call: Call, results: Sequence[Maybe]) -> list[Maybe]:
    """Leaves out the matrix, where the kernels read it as it is."""
    return [None if result is call.tensors[1] else result for result in results]


def _forward(plan: Any, call: Call) -> list[Maybe]:
    shortcut = Shortcut(*call.tensors[6:], tuple(call.sizes)) if call.sizes else None  # type: ignore[call-arg]
    out, kept = plan.forward(tuple(call.tensors[:6]), call.buffers, call.scalars, shortcut)
    return _new(call, (out, *kept, None, None)[:4])


def _describe_forward(call: Call) -> list[Maybe]:
    problem = _problem(call)
    if call.options[0] == "whole":
        sizes = (plan_whole.saved_size(problem) if problem.differentiable else 0, 0, 0)
    else:
        sizes = plan_gram.kept_sizes(problem)
    dtypes = (torch.float32, problem.dtype, torch.int32)
    kept = (problem.scratch(size, dtype) if size else None for size, dtype in zip(sizes, dtypes, strict=True))
    return [problem.new_output(), *kept]


_STATISTICS = Operator(
    "product_statistics",
    2,
    _plan,
    lambda plan, call: _new(call, plan.statistics(call.tensors, call.buffers, call.scalars)),
    lambda call: _describe_forward(call)[1:3],
    has_buffers=True,
)
_FORWARD = Operator("product", 4, _plan, _forward, _describe_forward, has_buffers=True)
_BACKWARD = Operator(
    "product_backward",
    6,
    lambda call: _plan(call, *call.tensors[6:8]),
    lambda plan, call: plan.backward(
        *call.tensors[6:8], tuple(call.tensors[:6]), call.tensors[8:], call.options[3], *call.scalars
    ),
    lambda call: like_wanted((*call.tensors[:5], call.tensors[6]), call.options[3]),
)
