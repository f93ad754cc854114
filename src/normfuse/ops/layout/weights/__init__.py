"""Casts and permutes many weights in one launch, and takes their gradients back in one launch for each group.

A group is one node in the autograd graph. Autograd runs the youngest ready node first, so `attach` makes that node
only just before the group's first convolution. Its gradients then leave while the rest of backward still runs.
"""

import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normfuse.ops.layout.weights.plan import Copies, Form, Plan
from normfuse.runtime import backend
from normfuse.runtime.compat.autograd import direct_apply, needs_reference_backward
from normfuse.runtime.plans import GuardedPlans

_plans: GuardedPlans[Plan] = GuardedPlans()


class Group(NamedTuple):
    tensors: list[Tensor]
    backward: Copies


def prepare(groups: tuple[tuple[Form, ...], ...], *weights: Tensor) -> list[Group]:
    """The weights in their forms, as yet unknown to autograd. `groups` has a form for each of them."""
    key = (groups, backend.settings())
    try:
        plan = _plans.find(weights, key)
    except LookupError:
        plan = _plans.remember(weights, key, Plan(groups, weights))
    with torch.no_grad():
        tensors = iter(plan.forward(weights))
    return [Group(list(itertools.islice(tensors, len(back.targets))), back) for back in plan.backward]


def attach(prepared: list[Group], number: int, *weights: Tensor) -> Any:
    """The tensors of one group, whose gradients go to `weights`."""
    return _apply(prepared[number], *weights)


def rehearse(groups: tuple[tuple[Form, ...], ...], *weights: Tensor) -> Tensor:
    """Makes the launches of both directions, for precompiling."""
    needed = iter([weight.requires_grad for weight in weights])
    for group in prepare(groups, *weights):
        group.backward([tensor if next(needed) else None for tensor in group.tensors])
    return weights[0].detach()


class PreparedWeights(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, group: Group, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.copies = group.backward
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(
            *(t for t, own in zip(group.tensors, weights, strict=True) if not own.requires_grad)
        )
        return tuple(group.tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if needs_reference_backward(None, *grads):
            return None, *ctx.copies.reference(grads)
        return None, *ctx.copies(grads)


_apply = direct_apply(PreparedWeights)
