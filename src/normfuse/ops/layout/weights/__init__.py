"""Casts and permutes many weights in one launch, and takes their gradients back in one launch for each group.

A group is one node in the autograd graph. Autograd runs the youngest ready node first, so `attach` makes that node
only just before the group's first convolution. Its gradients then leave while the rest of backward still runs.

Asking for one gradient of a group, as `backward(inputs=...)` does, runs and frees what lies behind all of them. So each
weight has a node of its own until a whole backward pass has been seen, and for good once a partial one has.
"""

import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normfuse.ops.layout.weights.plan import Copies, Form, Plan, stored_as
from normfuse.runtime import backend, cuda_graphs
from normfuse.runtime.compat.autograd import direct_apply, is_partial_backward, needs_reference_backward
from normfuse.runtime.plans import GuardedPlans

_plans: GuardedPlans[Plan] = GuardedPlans()


class Group(NamedTuple):
    tensors: list[Tensor]
    backward: Copies
    plan: Plan
    is_joined: bool


def prepare(groups: tuple[tuple[Form, ...], ...], *weights: Tensor, caller: int | None = None) -> list[Group]:
    """The weights in their forms, as yet unknown to autograd. `groups` has a form for each of them.

    Backward passes are watched for each `caller`. With none, they are taken to be whole.
    """
    key = (groups, caller, backend.settings())
    try:
        plan = _plans.find(weights, key)
    except LookupError:
        plan = _plans.remember(weights, key, Plan(groups, weights))
    with torch.no_grad():
        tensors = iter(plan.forward(weights))
    joined = caller is None or (plan.seen_whole and not plan.seen_partial)
    return [Group(list(itertools.islice(tensors, len(back.targets))), back, plan, joined) for back in plan.backward]


def attach(prepared: list[Group], number: int, *weights: Tensor) -> Any:
    """The tensors of one group, whose gradients go to `weights`."""
    group = prepared[number]
    if group.is_joined:
        return _apply(group, *weights)
    return [_apply_to_one(group, index, weight) for index, weight in enumerate(weights)]


def rehearse(groups: tuple[tuple[Form, ...], ...], *weights: Tensor) -> Tensor:
    """Makes the launches of both directions, for precompiling."""
    needed = iter([weight.requires_grad for weight in weights])
    for group in prepare(groups, *weights):
        group.backward([tensor if next(needed) else None for tensor in group.tensors])
    return weights[0].detach()


class PreparedWeights(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, group: Group, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.copies, ctx.plan = group.backward, group.plan
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(
            *(t for t, own in zip(group.tensors, weights, strict=True) if not own.requires_grad)
        )
        return tuple(group.tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if is_partial_backward() and not cuda_graphs.current_capture():
            ctx.plan.seen_partial = True
        if needs_reference_backward(None, *grads):
            return None, *ctx.copies.reference(grads)
        return None, *ctx.copies(grads)


class PreparedWeight(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, group: Group, index: int, weight: Tensor) -> Tensor:
        ctx.target, ctx.plan = group.backward.targets[index], group.plan
        ctx.set_materialize_grads(False)
        return group.tensors[index]

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if not is_partial_backward():
            ctx.plan.seen_whole = True
        elif not cuda_graphs.current_capture():
            ctx.plan.seen_partial = True
        return None, None, None if grad is None else stored_as(grad, ctx.target)


_apply, _apply_to_one = direct_apply(PreparedWeights), direct_apply(PreparedWeight)
