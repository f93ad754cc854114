"""Casts and permutes many weights in one launch, and takes their gradients back in one launch for each group.

Each weight has its own nodes in the autograd graph. With one node for a group, asking for one weight's gradient would
run, and free, what lies behind all of them. Autograd runs the youngest ready node first, so `attach` makes the nodes
just before the group's first convolution, in two rows. The younger row collects the gradients, and the first node of
the older converts them all. They then leave together while the rest of backward still runs.
"""

import functools
import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normfuse.ops.layout.weights.plan import Copies, Form, Plan, stored_as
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


def attach(prepared: list[Group], number: int, *weights: Tensor) -> list[Tensor]:
    """The tensors of one group, whose gradients go to `weights`."""
    tensors, gradients = list(prepared[number].tensors), _Gradients(prepared[number].backward)
    records = torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
    trained = [index for index, weight in enumerate(weights) if weight.requires_grad] * records
    for index in trained:
        tensors[index] = _apply((tensors, index, gradients), weights[index])
    for index in trained * (len(trained) > 1):
        alias: Any = tensors[index][...]
        alias.grad_fn.register_prehook(functools.partial(gradients.arrived.__setitem__, index))
        tensors[index] = alias
    return tensors


def rehearse(groups: tuple[tuple[Form, ...], ...], *weights: Tensor) -> Tensor:
    """Makes the launches of both directions, for precompiling."""
    needed = iter([weight.requires_grad for weight in weights])
    for group in prepare(groups, *weights):
        group.backward([tensor if next(needed) else None for tensor in group.tensors])
    return weights[0].detach()


class _Gradients:
    """One call's gradients for a group. Whatever order autograd takes, each is converted before it is returned."""

    def __init__(self, copies: Copies) -> None:
        self.arrived: dict[int, tuple[Tensor | None]] = {}
        self._copies = copies
        self._converted: dict[int, tuple[Tensor, Tensor]] = {}

    def take(self, index: int, grad: Tensor) -> Tensor:
        source, result = self._converted.pop(index, (None, grad))
        if source is grad:
            return result
        grads = [self.arrived.pop(place, (None,))[0] for place in range(len(self._copies.targets))]
        grads[index] = grad
        if needs_reference_backward(None, *grads):
            return stored_as(grad, self._copies.targets[index])
        pairs = enumerate(zip(grads, self._copies(grads), strict=True))
        found = {place: (given, result) for place, (given, result) in pairs if given is not None}
        result = found.pop(index)[1]
        self._converted.update(found)
        return result


class PreparedWeight(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[list[Tensor], int, _Gradients], weight: Tensor) -> Tensor:
        tensors, ctx.index, ctx.gradients = call
        ctx.set_materialize_grads(False)
        return tensors[ctx.index]

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None if grad is None else ctx.gradients.take(ctx.index, grad)


_apply = direct_apply(PreparedWeight)
