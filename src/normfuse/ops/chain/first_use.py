"""Compares a whole chain with PyTorch before its first use, for routes whose product cannot run apart from its norm."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from normfuse.ops.chain import function, reference
from normfuse.ops.chain.operands import BUFFERS, Gradients, Operands, Result
from normfuse.ops.chain.plan import Plan
from normfuse.ops.pieces.check import check
from normfuse.ops.routes.check import verdict_once
from normfuse.ops.shared.contract import noise


def why_untrusted(plan: Plan, t: Operands) -> str | None:
    """Why PyTorch must run the product in this call, or None."""
    if not (plan.is_checked_whole and plan.profile.checks_convolutions):
        return plan.why_untrusted(t)
    return verdict_once(plan, (), plan.device, functools.partial(_compare, plan, t))


def _compare(plan: Plan, t: Operands) -> None:
    names = [name for name in (*Gradients._fields, *BUFFERS) if getattr(t, name) is not None]

    def finite(name: str) -> Tensor:
        given = getattr(t, name)
        values = given.detach().to(plan.dtype) if name == "x" else given.detach()
        values = values if values.isfinite().all() else noise(values, 0, 1.0)
        return (values.clone() if values.is_inference() else values).requires_grad_(
            plan.differentiable and given.requires_grad
        )

    def operands(values: Sequence[Any]) -> Operands:
        named = {name: one.clone() if name in BUFFERS else one for name, one in zip(names, values, strict=True)}
        return t._replace(**named, destination=None)

    def results(result: Result, own: Operands) -> list[Tensor]:
        return [one for one in (result.out, result.fork, own.running_mean, own.running_var) if one is not None]

    def ours(values: Sequence[Any]) -> list[Tensor]:
        return results(function.run(plan, own := operands(values)), own)

    def eager(*values: Any) -> list[Tensor]:
        own = operands(values)  # As under autocast, the product has its input's dtype.
        bias = None if own.conv_bias is None else own.conv_bias.to(own.x.dtype)
        own = own._replace(conv_weight=own.conv_weight.to(own.x.dtype), conv_bias=bias)
        return results(reference.forward(plan.spec._replace(replaces_eager=True), own), own)

    with torch.enable_grad():
        check(ours, eager, list(map(finite, names)))
