"""A batch norm that takes its statistics and stops. The kernel that adds its result normalizes it in registers."""

from typing import Any

import torch
from torch import Tensor

from normfuse.ops.batch_norm import function, route
from normfuse.ops.batch_norm.plan import Maybe, Plan
from normfuse.runtime import notes, torch_private


def suits(*arguments: Any) -> bool:
    """Whether the kernels take this call, given as to `route`, just as it is."""
    plan, fuses_residual, ready = route(*arguments, stock=True, traced=torch_private.transformed())  # type: ignore[misc]
    return (
        isinstance(plan, Plan)
        and fuses_residual
        and ready
        and not any(isinstance(value, Tensor) and value.is_neg() for value in arguments)
    )


def batch_norm(
    x: Tensor,
    running_mean: Maybe,
    running_var: Maybe,
    weight: Maybe,
    bias: Maybe,
    training: bool,
    momentum: float,
    eps: float,
    counter: Maybe,
) -> tuple[Tensor, Tensor]:
    """An alias of `x` that autograd takes for the result, and a table of mean, invstd, scale and bias."""
    arguments = (x, running_mean, running_var, weight, bias, training, momentum, eps, None, None, 0.0, counter)
    plan = route(*arguments, True, role="deferred", traced=torch_private.transformed()).plan
    scalars = (float(momentum), float(eps), 0.0)
    assert isinstance(plan, Plan)
    _, table, _ = plan.forward(x, weight, bias, None, (running_mean, running_var, counter), scalars, None, None)
    assert table is not None
    if counter is not None:
        torch.autograd.graph.increment_version(counter)
    if (heard := notes.listener.get()) is not None:
        heard.append(notes.Note(f"{plan.route}, as a shortcut", None))
    return function.apply_deferred(x, weight, bias, None, (plan, scalars, table)), table
