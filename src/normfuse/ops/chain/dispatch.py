"""The dispatcher: for each call of a chain, a route's plan or the reason why PyTorch runs its outermost stage."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.fx.node import map_aggregate

from normfuse.ops.chain import checks, function, reference, stages
from normfuse.ops.chain.plan import OTHER_CONVOLUTION, Declined, Plan, Request
from normfuse.ops.chain.registered import Registered
from normfuse.ops.chain.residual_unit import UnitOp, unit_reference
from normfuse.ops.chain.spec import ChainSpec, Operands, from_literal, literal
from normfuse.ops.routes.table import ROUTES
from normfuse.ops.shared.checks import autocast_dtype
from normfuse.runtime import backend, tracing
from normfuse.runtime.compat.distributed import named_group
from normfuse.runtime.compat.modes import is_traced
from normfuse.runtime.plans import GuardedPlans
from normfuse.runtime.profiles import Profile

Decision = Plan | Declined

_decisions: GuardedPlans[Decision] = GuardedPlans()
_NO_ROUTE = Declined(None)
_OTHER = Declined(OTHER_CONVOLUTION)


class ChainOp:
    """Runs the chains of one spec. It is the target of a fused node."""

    __name__ = "chain"

    def __init__(self, spec: ChainSpec, make: Callable[[ChainSpec], Any]) -> None:
        """`make` gives the operator for a part of this chain."""
        self.spec, self.stage = spec, stages.outermost(spec)
        self._routes = _routes_for(spec, self.stage.name)
        self._rest = functools.cache(lambda: make(stages.outermost(spec).without(spec)))

    def __call__(self, t: Operands) -> Any:
        if isinstance(t.group, str):
            t = t._replace(group=named_group(t.group))
        return self.execute(self.decide(t), t)

    def execute(self, decision: Decision, t: Operands) -> Any:
        if isinstance(decision, Declined):
            return self.stage.run(self.spec, t, self._rest())
        return function.run(decision, t)

    def decide(self, t: Operands) -> Decision:
        """Checks the arguments and chooses a route: once for each signature, or each time if the call is traced."""
        if not self._routes:
            return _NO_ROUTE
        if is_traced():
            return self._decide(t, traced=True)
        key = (
            self, type(t.momentum), type(t.eps), (type(t.eps) is float and t.eps > 0) or t.eps, type(t.slope),
            t.group and t.group.size(), torch.is_grad_enabled(),
            (self.spec.conv or t.slopes is not None) and autocast_dtype(t.x),
            backend.settings(),
        )  # fmt: skip
        try:
            return _decisions.find(t.tensors, key)
        except LookupError:
            pass
        return _decisions.remember(t.tensors, key, self._decide(t, traced=False))

    def _decide(self, t: Operands, traced: bool) -> Decision:
        if not self.spec.replaces_eager:
            checks.check(self.spec, t)
        if traced and (self.spec.norm.synchronized or not tracing.records((t.x, t.residual), *t.scalars)):
            return Declined(backend.TRACED)
        if self.spec.replaces_eager and (fault := checks.fault(self.spec, t)):
            return Declined(fault)
        counter = t.counter
        if counter is not None and (counter.device, counter.dtype, counter.numel()) != (t.x.device, torch.int64, 1):
            return Declined("the batch counter is not one int64 on the input's device")
        if traced and not all(buffer is None or buffer.stride() == (1,) for buffer in (t.running_mean, t.running_var)):
            return Declined("the running statistics are not dense in memory")
        return self.plan(t, traced)

    def plan(self, t: Operands, traced: bool) -> Decision:
        def built(profile: Profile) -> Any:
            choice = self.choose(t, profile, traced)
            if isinstance(choice, Declined):
                return choice
            choice.ready, choice.copied = function.is_ready(choice, t), function.to_copy(choice, t)
            if traced:
                return Registered(choice)
            choice.build()
            return choice

        # Only the norm itself is an error to leave to PyTorch under NORMFUSE_BACKEND=triton.
        found = backend.plan_or_reason(built, *t.tensors, optional=self.stage.name != "norm")
        return Declined(found) if isinstance(found, str) else found

    def choose(self, t: Operands, profile: Profile, traced: bool = False) -> Decision:
        """The first plan that a route offers, or else the first reason that one gives."""
        differentiable = torch.is_grad_enabled() and any(v is not None and v.requires_grad for v in t.inputs)
        request = Request(self.spec, t, profile, differentiable, self.spec.conv and autocast_dtype(t.x), traced)  # type: ignore[arg-type]
        choices = [route.choose(request) for route in self._routes]
        offered: list[Decision] = [choice for choice in choices if isinstance(choice, Plan)]
        reasons = sorted((choice for choice in choices if choice != _NO_ROUTE), key=lambda choice: choice == _OTHER)
        return next(iter(offered or reasons), _NO_ROUTE)


def _routes_for(spec: ChainSpec, stage: str) -> list[type[Plan]]:
    return [r for r in ROUTES if stage in r.stages and spec.norm.kind in r.norms and spec.extras <= r.extras]


def why_conv_is_left_out(spec: ChainSpec, x: Any, weight: Any, y: Any, differentiable: bool) -> str | None:
    """Why no route would take a convolution with these example values, whatever else a call brings."""
    reasons = [route.why_never(spec, x, weight, y, differentiable) for route in _routes_for(spec, "conv")]
    default = "no route takes a convolution before this norm"
    return min(reasons, key=lambda reason: reason == OTHER_CONVOLUTION, default=default) if all(reasons) else None


def new_op(spec: ChainSpec, make: Callable[[ChainSpec], Any], kind: Callable[..., ChainOp] = ChainOp) -> Any:
    return kind(spec, make) if spec.shortcut is None else UnitOp(spec, make)


@functools.lru_cache(1024)
def _shared_op(spec: ChainSpec) -> Any:
    return new_op(spec, chain_op)


def chain_op(spec: ChainSpec) -> Any:
    """The operator for `spec`. It takes the chain's `Operands`, and in a residual unit the shortcut's too."""
    try:
        return _shared_op(spec)
    except TypeError:  # What cannot be hashed gets its error from the checks.
        return new_op(spec, chain_op)


def run(spec: ChainSpec, t: Operands, *shortcut: Operands) -> Any:
    """For the public functions and modules, which Dynamo may be tracing."""
    if not torch.compiler.is_dynamo_compiling():
        return chain_op(spec)(t, *shortcut)
    # `fuse` matches the reference again, and may then extend the chain. But these have no form that it could match.
    opaque = spec.norm.synchronized or ((spec.norm.cumulative or spec.keeps_order) and not tracing.is_for_compiler())
    if not opaque and not all([tracing.keeps_whole(one.x, *one.scalars) for one in (t, *shortcut)]):
        return unit_reference(spec, t, *shortcut) if shortcut else reference.forward(spec, t)
    checks.check(spec, t)
    tracing.prepare()
    named = t._replace(group=t.group.group_name) if spec.norm.synchronized else t
    return tracing.call("chain", literal(spec), *[tuple(one) for one in (named, *shortcut)])


def _run_node(spec: tuple, *operands: tuple) -> Any:
    return chain_op(from_literal(map_aggregate(spec, tracing.specialized)))(*(Operands(*values) for values in operands))


tracing.OPERATORS["chain"] = _run_node
