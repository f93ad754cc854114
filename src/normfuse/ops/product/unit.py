"""The residual unit `activation(BN(conv x) + BN(conv z))`, with neither normalized branch written to memory.

The shortcut takes its statistics and stops. The main branch's last kernel then normalizes it in registers. To
autograd the shortcut is an operator of its own, whose gradient is that of any residual.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from normfuse.ops import activations, batch_norm, product
from normfuse.ops.batch_norm import deferred
from normfuse.ops.batch_norm.checks import check_batch_norm
from normfuse.ops.product import function, tuning, twin
from normfuse.ops.product.checks import check_product
from normfuse.ops.product.problem import Maybe, Problem, Shortcut
from normfuse.runtime import compiler, notes, torch_private


class Branch(NamedTuple):
    """One branch of `residual_unit`: the arguments of `conv_batch_norm`. A 2-D `conv_weight` is a linear layer's."""

    input: Tensor
    conv_weight: Tensor
    conv_bias: Tensor | None
    running_mean: Tensor | None
    running_var: Tensor | None
    weight: Tensor | None = None
    bias: Tensor | None = None
    training: bool = False
    momentum: float = 0.1
    eps: float = 1e-5
    stride: int | tuple[int, ...] = 1
    padding: int | tuple[int, ...] | str = 0
    dilation: int | tuple[int, ...] = 1
    groups: int = 1


class Side(NamedTuple):
    """A branch as `product.chain` takes it. With no `matrix`, `x` is the product already."""

    matrix: Any
    offset: Maybe
    geometry: Any
    x: Tensor
    running_mean: Maybe
    running_var: Maybe
    weight: Maybe
    bias: Maybe
    training: bool
    momentum: float
    eps: float
    counter: Maybe

    def multiplied(self) -> "Side":
        return Side(None, None, None, twin.product(*self[:4]), *self[4:])

    def gram_plan(self, residual: Maybe = None, activation: Any = None, slope: float = 0.0) -> Any:
        plan = product.find_plan(
            *self[:11], residual, activation, slope, self.counter, True, torch_private.transformed()
        )
        return plan if plan is not None and plan.name == "gram" else None

    def can_defer(self) -> bool:
        return deferred.suits(*self[3:11], None, None, 0.0, self.counter)

    def needs_grad(self) -> bool:
        return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in self.inputs(None))

    def inputs(self, residual: Maybe) -> tuple:
        return self.x, self.matrix, self.offset, self.weight, self.bias, residual

    def buffers(self) -> tuple:
        return self.running_mean, self.running_var, self.counter


def residual_unit(
    main: Branch, shortcut: Branch, *, activation: str | None = None, negative_slope: float = 0.01
) -> Tensor:
    """`activation(conv_batch_norm(*main) + conv_batch_norm(*shortcut))`: a block's end with a projection shortcut."""
    sides = []
    for name, branch in (("main", main), ("shortcut", shortcut)):
        if not isinstance(branch, Branch):
            raise TypeError(f"{name} is a {type(branch).__name__}, but must be a normfuse.Branch")
        linear = isinstance(branch.conv_weight, Tensor) and branch.conv_weight.dim() == 2
        if linear and branch[10:] != (1, 0, 1, 1):
            raise ValueError(f"{name} has a 2-D conv_weight, so it takes no stride, padding, dilation or groups")
        check_product("linear" if linear else "conv", *branch[:3], branch.groups)
        geometry = None if linear else product.as_geometry(*branch[10:])
        sides.append((*branch[1:3], geometry, branch.input, *branch[3:10], None))
    return unit(sides[0], sides[1], activation, negative_slope)


def unit(first: tuple, second: tuple, activation: Any, slope: float, fork: bool = False, stock: bool = False) -> Any:
    """`first` and `second` have the fields of `Side`. `fork` and `stock` are as for `batch_norm.chain`."""
    traced, scalars = torch_private.must_use_twin(), (*first[9:11], *second[9:11], slope)
    if traced and compiler.keeps_whole(first[3], *scalars):
        return compiler.call("unit", first, second, activation, slope, fork, stock)
    main, other = Side(*first), Side(*second)
    if not stock and main.running_mean is not None and main.running_mean is other.running_mean:
        return _in_order(main.multiplied(), other.multiplied(), activation, slope)
    # A smooth activation's backward needs the sum's terms, and so a stored residual.
    defers = (not traced or compiler.records((main.x, other.x), *scalars)) and (
        activation is None or activation in activations.GATED
    )
    plan = main.gram_plan(None, activation, slope) if defers else None
    if plan is not None and (plan.problem.differentiable or not other.needs_grad()):
        shortcut = _as_product(other, plan.problem)
        if shortcut is None:
            other = other.multiplied()
            shortcut = _as_stored(other, plan.problem)
        if shortcut is not None:
            residual, source = shortcut
            plan = main.gram_plan(residual, activation, slope)
            assert plan is not None, "a residual does not take a product off the Gram route"
            return product.run(
                plan, main.inputs(residual), main.buffers(), (main.momentum, main.eps, slope), fork, source
            )
    main, other = main.multiplied(), other.multiplied()
    table = None
    if defers and deferred.suits(*main[3:11], other.x, activation, slope, main.counter) and other.can_defer():
        residual, table = deferred.batch_norm(*other[3:])
    else:
        if not stock:  # Before the shortcut moves its statistics.
            check_batch_norm(*main[3:11], other.x, activation, slope, world=1)
        residual = batch_norm.chain(*other[3:11], None, None, 0.0, other.counter, False, stock)
    return batch_norm.chain(*main[3:11], residual, activation, slope, main.counter, fork, stock, None, table)


compiler.OPERATORS["unit"] = unit


def _in_order(main: Side, other: Side, activation: Any, slope: float) -> Tensor:
    """For branches that share running statistics, which the main one must move first."""
    check_batch_norm(*other[3:11], main.x, activation, slope, world=1)
    residual = batch_norm.chain(*main[3:11], None, None, 0.0, main.counter)
    return batch_norm.chain(*other[3:11], residual, activation, slope, other.counter)


def _as_product(side: Side, main: Problem) -> tuple[Tensor, Shortcut] | None:
    """A stand-in for autograd, and what the main branch's kernel needs to compute the shortcut's product too."""
    plan = side.gram_plan()
    if plan is None or not main.matches(plan.problem) or not tuning.holds_both(main.k, plan.problem.k):
        return None
    inputs, scalars = (side.x.to(main.dtype), *side.inputs(None)[1:]), (float(side.momentum), float(side.eps), 0.0)
    table, matrix = plan.statistics(inputs, side.buffers(), scalars)
    if side.counter is not None:
        torch.autograd.graph.increment_version(side.counter)
    if (heard := notes.listener.get()) is not None:
        heard.append(notes.Note(f"{plan.route}, as a shortcut", None, plan.problem.kind))
    residual = function.apply_deferred((plan, scalars, (table, matrix, None)), *inputs)
    return residual, Shortcut(inputs[0], table, matrix, plan.problem.walk)


def _as_stored(side: Side, main: Problem) -> tuple[Tensor, Shortcut] | None:
    """The same, for a shortcut whose product is in memory."""
    if not (main.matches(side.x) and side.x.movedim(1, -1).is_contiguous() and side.can_defer()):
        return None
    residual, table = deferred.batch_norm(*side[3:])
    return residual, Shortcut(residual, table)
