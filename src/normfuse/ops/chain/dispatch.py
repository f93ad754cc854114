"""The dispatcher: for each call of a chain, a route's plan or the reason why PyTorch runs its outermost stage."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.fx.node import map_aggregate

from normfuse.ops.chain import checks, first_use, function, reference, stages
from normfuse.ops.chain.operands import Operands, Result
from normfuse.ops.chain.plan import OTHER_CONVOLUTION, Declined, Plan, Request
from normfuse.ops.chain.registered import Registered
from normfuse.ops.chain.residual_unit import UnitOp, branches, unit_reference
from normfuse.ops.chain.spec import ChainSpec, from_literal, literal
from normfuse.ops.conv.narrow import cudnn
from normfuse.ops.conv.narrow.narrow import convolved
from normfuse.ops.routes.table import ROUTES
from normfuse.ops.shared.checks import autocast_dtype
from normfuse.runtime import backend, tracing
from normfuse.runtime.compat.distributed import named_group
from normfuse.runtime.compat.modes import is_traced
from normfuse.runtime.plans import GuardedPlans
from normfuse.runtime.profiles import Profile

Decision = Plan | Declined

_decisions: GuardedPlans[Decision] = GuardedPlans()


class ChainOp:
    """Runs the chains of one spec. It is the target of a fused node."""

    __name__ = "chain"

    def __init__(self, spec: ChainSpec, make: Callable[[ChainSpec], Any]) -> None:
        """`make` gives the operator for a part of this chain."""
        self.spec, self.stage = spec, stages.outermost(spec)
        self._routes = _routes_for(spec)
        self._untaken = Declined(None if self.stage.is_free else _why_untaken(spec))
        self._rest = functools.cache(lambda: make(stages.outermost(spec).without(spec)).run)

    def __call__(self, t: Operands) -> Any:
        if isinstance(t.group, str):
            t = t._replace(group=named_group(t.group))
        return self.execute(self.decide(t), t).outputs(self.spec)

    def run(self, t: Operands) -> Result:
        return self.execute(self.decide(t), t)

    def execute(self, decision: Decision, t: Operands) -> Result:
        if not isinstance(decision, Declined):
            return function.run(decision, t)
        if self.stage.name == "conv":  # Some of its passes may still be ours.
            return self._rest()(convolved(self.spec.conv, t))
        return self.stage.run(self.spec, t, self._rest())

    def decide(self, t: Operands) -> Decision:
        """Checks the arguments and chooses a route: once for each signature, or each time if the call is traced."""
        if not self._routes and (self.stage.is_free or self.spec.replaces_eager):
            return self._untaken
        if is_traced():
            return self._decide(t, traced=True)
        key = (
            self, type(t.momentum), type(t.eps), (type(t.eps) is float and t.eps > 0) or t.eps, type(t.slope),
            t.group and t.group.size(), torch.is_grad_enabled(),
            (self.spec.conv or t.slopes is not None) and autocast_dtype(t.x),
            self.spec.conv and (torch.backends.cudnn.enabled, backend.is_deterministic()), backend.settings(),
        )  # fmt: skip
        try:
            decision = _decisions.find(t.tensors, key)
        except LookupError:
            decision = None
        if decision is None:
            decision = self._decide(t, traced=False)
            if not self.spec.conv or cudnn.can_be_tried():
                _decisions.remember(t.tensors, key, decision)
        if self.spec.conv and isinstance(decision, Plan) and (reason := first_use.why_untrusted(decision, t)):
            return Declined(reason)
        return decision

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
        declined = []
        for route in self._routes:
            if isinstance(choice := route.choose(request), Plan):
                return choice
            declined.append(choice)
        return min(declined, key=lambda one: one.reason == OTHER_CONVOLUTION, default=self._untaken)


def _routes_for(spec: ChainSpec, *wanted: str) -> list[type[Plan]]:
    features = spec.features.union(wanted)
    return [route for route in ROUTES if any(takes.holds(features) for takes in route.takes)]


def _why_untaken(spec: ChainSpec) -> str:
    return f"the kernels do not have {' + '.join(map(str, spec.stage_names))} in this form"


def _costly(spec: ChainSpec) -> ChainSpec:
    """Without the outer stages that PyTorch runs for free."""
    stage = stages.outermost(spec)
    return _costly(stage.without(spec)) if stage.is_free else spec


def why_not(spec: ChainSpec, *wanted: str) -> str | None:
    """Why no route takes such a chain whole, whatever its operands. `wanted` are further words of `Takes`."""
    parts = [_costly(spec)]
    if spec.shortcut is not None:
        main, side = branches(spec)
        parts = [main._replace(conv=None, role="adds_deferred"), side._replace(conv=None, role="deferred")]
    return None if all(_routes_for(part, *wanted) for part in parts) else _why_untaken(spec)


def why_conv_is_left_out(spec: ChainSpec, x: Any, weight: Any, y: Any, differentiable: bool) -> str | None:
    """Why no route would take a convolution with these example values, whatever else a call brings."""
    reasons = [route.why_never(spec, x, weight, y, differentiable) for route in _routes_for(_costly(spec))]
    return min(reasons, key=OTHER_CONVOLUTION.__eq__, default=_why_untaken(spec)) if all(reasons) else None


def new_op(spec: ChainSpec, make: Callable[[ChainSpec], Any], kind: Callable[..., ChainOp] = ChainOp) -> Any:
    return kind(spec, make) if spec.shortcut is None else UnitOp(spec, make)


@functools.lru_cache(1024)
def _shared_op(spec: ChainSpec, spelling: str | None) -> Any:
    """`spelling` tells a stride of 1 from one of 1.0, which PyTorch refuses."""
    return new_op(spec, chain_op)


def chain_op(spec: ChainSpec) -> Any:
    """The operator for `spec`. It takes the chain's `Operands`, and in a residual unit the shortcut's too."""
    try:
        geometry = spec.conv, spec.pool, spec.shortcut and spec.shortcut.conv
        return _shared_op(spec, repr(geometry) if any(geometry) else None)
    except TypeError:  # What cannot be hashed gets its error from the checks.
        return new_op(spec, chain_op)


def run(spec: ChainSpec, t: Operands, *shortcut: Operands) -> Any:
    """For the public functions and modules, which Dynamo may be tracing."""
    if not torch.compiler.is_dynamo_compiling():
        return chain_op(spec)(t, *shortcut)
    # `fuse` matches the reference again, and may then extend the chain. But these have no form that it could match.
    has_spelling = not (spec.norm.cumulative or (spec.keeps_order and spec.norm.row.by_sample))
    opaque = spec.norm.synchronized or not (has_spelling or tracing.is_for_compiler())
    if not opaque and not all([tracing.keeps_whole(one.x, *one.scalars) for one in (t, *shortcut)]):
        return unit_reference(spec, t, *shortcut) if shortcut else reference.forward(spec, t).outputs(spec)
    checks.check(spec, t)
    tracing.prepare()
    named = t._replace(group=t.group.group_name) if spec.norm.synchronized else t
    return tracing.call("chain", literal(spec), *[tuple(one) for one in (named, *shortcut)])


def _run_node(spec: tuple, *operands: tuple) -> Any:
    return chain_op(from_literal(map_aggregate(spec, tracing.specialized)))(*(Operands(*values) for values in operands))


tracing.OPERATORS["chain"] = _run_node
