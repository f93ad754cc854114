"""A backward pass that wants only a chain's later stages, after a write to what an earlier stage saved.

Eager would not run that stage's backward, and so would not raise.
"""

import copy
from typing import Any

import torch
from torch import Tensor

from normfuse.ops import activations
from normfuse.ops.chain import reference
from normfuse.ops.chain.operands import Gradients, Operands
from normfuse.ops.chain.plan import Plan, Saved
from normfuse.runtime.compat.autograd import adds_to_unneeded, is_about_a_write, next_nodes, saved_except, will_run
from normfuse.runtime.plans import accumulator

_SAVED = ("x", "conv_weight", "weight", "residual", "slopes", "drop_scale", "stream", "branch_scale", "sum")
"""The operands that `FusedChain` saves, in their order."""


def unpack(ctx: Any, plan: Plan, needs: Gradients, error: RuntimeError) -> tuple[list[Any], Gradients]:
    """The saved tensors with None for those that this pass can do without, and the gradients that it wants.

    `error` came from unpacking them all. It is raised again if they cannot be spared.
    """
    if not is_about_a_write(error):
        raise error
    nodes = iter(next_nodes(ctx))
    edges = Gradients._make(next(nodes) if need else None for need in needs)
    needs = Gradients._make(map(will_run, edges))
    wanted = {name for name, need in needs._asdict().items() if need}
    if plan.spec.modulated and needs.bias and adds_to_unneeded(edges.bias):
        wanted = wanted - {"bias"} | {"shift"}
    if not (spared := _spared(plan, wanted)):
        raise error
    spared += ("narrowed",) * ("conv_weight" in spared)  # It may be a view of that.
    places = {place for place, name in enumerate((*_SAVED, *plan.saved_type._fields)) if name in spared}
    return saved_except(ctx, places, error), needs


def _spared(plan: Plan, wanted: set[str]) -> tuple[str, ...]:
    """The operands that neither eager nor `backward` reads for these gradients."""
    spec = plan.spec
    is_linear = plan.activation is None or (spec.residual and activations.is_masked(plan.activation))
    if is_linear and wanted <= {"residual", "shift"}:
        return _SAVED
    if spec.norm.row.is_trailing:
        has_sum = plan.saves_sum or (spec.norm.kind == "no" and is_linear)
        stops_at_sum = has_sum and wanted <= {"stream", "weight", "bias", "shift"}
        return ("x", "stream", "branch_scale", "drop_scale") if stops_at_sum else ()
    # What follows takes the statistics as constants, which a second derivative may not.
    has_table = not (spec.norm.synchronized or (spec.norm.by_sample and plan.training) or torch.is_grad_enabled())
    if not (has_table and wanted <= {"residual", "slopes", "weight", "bias"}):
        return ()
    scale_will_do = wanted.isdisjoint({"weight", "bias"}) and not _is_whole_batch(plan)
    return ("x", "conv_weight") * _keeps_product(plan) + ("weight",) * scale_will_do


def _is_whole_batch(plan: Plan) -> bool:
    """That route's table has no scale. After its four rows comes the normalized product."""
    return getattr(plan, "name", None) == "small_batch"


def _keeps_product(plan: Plan) -> bool:
    return plan.spec.conv is not None and ("y" in plan.saved_type._fields or _is_whole_batch(plan))


def _product(plan: Plan, saved: Saved) -> Tensor:
    """The convolution's result."""
    if not _is_whole_batch(plan):
        return saved.y
    channels = plan.shape[1]
    mean, invstd = saved.table[: 2 * channels].view(2, channels, *[1] * (len(plan.shape) - 2))
    return saved.table[4 * channels :].as_strided(plan.shape, plan.strides) / invstd + mean


def backward(
    plan: Plan, grad: Tensor | None, fork_grad: Tensor | None, t: Operands, saved: Saved, needs: Gradients
) -> Gradients:
    """From what `unpack` returned."""
    spec = plan.spec
    if not any(needs):
        return Gradients()
    if spec.norm.row.is_trailing and (t.sum is not None or needs.stream):
        return reference.backward_along_rows(plan, grad, fork_grad, t, saved, needs)
    if grad is None:
        return Gradients()
    grad = grad + fork_grad if spec.fork and fork_grad is not None else grad
    if spec.modulated:
        grad = reference.masked(plan, grad, plan.mask(saved), t.slope)
        positions = range(1, grad.dim() - 1) if spec.norm.row.is_trailing else range(2, grad.dim())
        wide = grad.to(accumulator(grad.dtype))
        sums = wide.sum(list(positions)) if positions else wide
        dbias = sums.sum_to_size(t.bias.shape) if needs.bias else None
        return Gradients(bias=dbias, residual=grad if needs.residual else None)
    later = copy.copy(plan)  # It normalizes by the saved table, as in eval mode.
    has_parameters = needs.weight or needs.bias or _is_whole_batch(plan)
    later.training, later.saves_parameters = False, plan.saves_parameters and has_parameters
    if _keeps_product(plan):
        later.spec, t = spec._replace(conv=None), t._replace(x=_product(plan, saved))
    return reference.backward(later, grad, t, saved, needs)
