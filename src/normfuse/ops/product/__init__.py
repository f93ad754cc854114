"""A linear layer or a convolution, then batch norm with its residual and activation."""

from typing import Any

import torch
from torch import Tensor

from normfuse.ops import batch_norm
from normfuse.ops.product import function, twin
from normfuse.ops.product.checks import check_product
from normfuse.ops.product.problem import Maybe, Plan, Shortcut
from normfuse.ops.product.routing import route
from normfuse.ops.shared import checks
from normfuse.runtime import compiler, notes, torch_private


def linear_batch_norm(
    input: Tensor,
    linear_weight: Tensor,
    linear_bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
    activation: str | None = None,
    negative_slope: float = 0.01,
    process_group: Any = None,
) -> Tensor:
    """`batch_norm(F.linear(input, linear_weight, linear_bias), ...)` for 2-D input, fused."""
    arguments = (input, running_mean, running_var, weight, bias, training, momentum, eps)
    return chain(
        linear_weight, linear_bias, None, *arguments, residual, activation, negative_slope, group=process_group
    )


def conv_batch_norm(
    input: Tensor,
    conv_weight: Tensor,
    conv_bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    stride: int | tuple[int, ...] = 1,
    padding: int | tuple[int, ...] | str = 0,
    dilation: int | tuple[int, ...] = 1,
    groups: int = 1,
    residual: Tensor | None = None,
    activation: str | None = None,
    negative_slope: float = 0.01,
    process_group: Any = None,
) -> Tensor:
    """`batch_norm(F.convNd(...), ...)` for N = 1, 2 or 3. A 1x1 convolution of channels-last input can be fused."""
    product = (conv_weight, conv_bias, as_geometry(stride, padding, dilation, groups))
    arguments = (*product, input, running_mean, running_var, weight, bias, training, momentum, eps)
    return chain(*arguments, residual, activation, negative_slope, group=process_group)


def as_geometry(*arguments: Any) -> tuple[Any, ...]:
    """Stride, padding, dilation and groups in a form that can be part of a plan's key."""
    return tuple(tuple(value) if isinstance(value, list) else value for value in arguments)


def chain(
    matrix: Tensor,
    offset: Maybe,
    geometry: Any,
    x: Tensor,
    running_mean: Maybe,
    running_var: Maybe,
    weight: Maybe,
    bias: Maybe,
    training: bool,
    momentum: float,
    eps: float,
    residual: Maybe,
    activation: str | None,
    slope: float,
    counter: Maybe = None,
    fork: bool = False,
    stock: bool = False,
    group: Any = None,
) -> Any:
    """A product, then `batch_norm.chain`. `offset` is the product's bias, and a linear one has no `geometry`."""
    rest = (running_mean, running_var, weight, bias, training, momentum, eps, residual, activation, slope, counter)
    if group is None:
        traced = torch_private.must_use_twin()
        if traced and compiler.keeps_whole(x, momentum, eps, slope):
            return compiler.call("product", matrix, offset, geometry, x, *rest, fork, stock)
        if not traced or compiler.records((x, residual), momentum, eps, slope):
            plan = find_plan(matrix, offset, geometry, x, *rest, False, traced)
            if plan is not None:
                inputs = (x, matrix, offset, weight, bias, residual)
                return run(plan, inputs, (running_mean, running_var, counter), (momentum, eps, slope), fork)
    return batch_norm.chain(library_product(matrix, offset, geometry, x, stock), *rest, fork, stock, group)


compiler.OPERATORS["product"] = chain


def find_plan(matrix: Any, offset: Any, geometry: Any, x: Any, *rest: Any) -> Plan | None:
    plan = route(matrix, offset, geometry, x, *rest) if isinstance(x, Tensor) and matrix is not None else None
    residual = rest[7]
    if plan is None or x.is_neg() or matrix.is_neg() or (residual is not None and residual.is_neg()):
        return None
    return plan


def library_product(matrix: Any, offset: Maybe, geometry: Any, x: Tensor, stock: bool) -> Tensor:
    if not stock:
        check_product("linear" if geometry is None else "conv", x, matrix, offset, geometry[3] if geometry else 1)
    return twin.product(matrix, offset, geometry, x)


def run(plan: Plan, inputs: tuple, buffers: tuple, scalars: tuple, fork: bool, shortcut: Shortcut | None = None) -> Any:
    problem, scalars = plan.problem, tuple(map(float, scalars))
    if inputs[0].dtype != problem.dtype:
        inputs = (inputs[0].to(problem.dtype), *inputs[1:])
    if problem.differentiable:
        checks.saveable(inputs[0], inputs[5] if problem.smooth else None)
        out = function.apply((plan, buffers, scalars, fork, shortcut), *inputs)
    else:
        out = plan.forward(inputs, buffers, scalars, shortcut)[0]
        out = (out, out) if fork else out
    if buffers[2] is not None:
        torch.autograd.graph.increment_version(buffers[2])
    if (heard := notes.listener.get()) is not None:
        heard.append(notes.Note(plan.route, None, problem.kind))
    return out
