"""The residual unit `activation(norm(conv x) + norm(conv z))`, with neither normalized branch written to memory.

The shortcut takes its statistics and stops. The main branch's last kernel then normalizes it in registers. To
autograd the shortcut is an operator of its own, whose gradient is that of any residual.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from normfuse.ops import activations
from normfuse.ops.chain import checks, reference
from normfuse.ops.chain.operands import Operands, Result
from normfuse.ops.chain.plan import Declined
from normfuse.ops.chain.spec import ChainSpec
from normfuse.ops.conv.narrow.narrow import convolved


def branches(spec: ChainSpec) -> tuple[ChainSpec, Any]:
    return spec._replace(shortcut=None), spec.shortcut


def unit_reference(spec: ChainSpec, main: Operands, side: Operands) -> Tensor:
    first, second = branches(spec)
    y = reference.forward(first._replace(residual=False, activation=None), main).out
    return activations.reference(y + reference.forward(second, side).out, spec.activation, main.slope)


class _Branch:
    """The operators for one branch: with its convolution, after it, and as an ordinary chain after it."""

    def __init__(self, spec: ChainSpec, role: Any, make: Callable[[ChainSpec], Any]) -> None:
        self._with_conv = spec.conv and make(spec._replace(role=role))
        self._after_conv, self.ordinary = (make(spec._replace(conv=None, role=one)) for one in (role, None))

    def choose(self, t: Operands, may_fuse_conv: Callable[[Any], bool]) -> tuple[Any, Any, Operands]:
        """An operator, its decision and its operands. The convolution runs now unless that decision includes it."""
        if self._with_conv:
            decision = self._with_conv.decide(t)
            if not isinstance(decision, Declined) and may_fuse_conv(decision):
                return self._with_conv, decision, t
            t = convolved(self._with_conv.spec.conv, t)
        return self._after_conv, self._after_conv.decide(t), t


class UnitOp:
    """Runs the residual units of one spec. Both branches are checked before either updates its statistics."""

    __name__ = "residual_unit"

    def __init__(self, spec: ChainSpec, make: Callable[[ChainSpec], Any]) -> None:
        self.spec, (main, side) = spec, branches(spec)
        self._main, self._side = _Branch(main, "adds_deferred", make), _Branch(side, "deferred", make)
        self._make = make

    def __call__(self, main: Operands, side: Operands) -> Any:
        return self.run(main, side).outputs(self.spec)

    def run(self, main: Operands, side: Operands) -> Result:
        spec = self.spec
        shared = not spec.replaces_eager and main.running_mean is not None and main.running_mean is side.running_mean
        # A smooth activation's backward needs the sum's terms, and so a stored residual.
        main_op, plan, main = self._main.choose(main, lambda plan: not activations.is_smooth(spec.activation))
        defers = not (shared or isinstance(plan, Declined) or activations.is_smooth(spec.activation))
        side_op, side_plan, side = self._side.choose(side, lambda side_plan: defers and plan.accepts(side_plan))
        if defers and not isinstance(side_plan, Declined) and plan.accepts(side_plan):
            added = side_op.execute(side_plan, side)
            return main_op.execute(plan, main._replace(residual=added.out, deferred=added.deferred))
        if main_op.spec.conv:
            main = convolved(spec.conv, main)
        first, second = self._main.ordinary, self._side.ordinary
        if not spec.replaces_eager:
            checks.check_residual(main.x, side.x)
        if not shared:
            return first.run(main._replace(residual=second(side)))
        # The main branch must move shared statistics first.
        y = self._make(first.spec._replace(residual=False, activation=None))(main)
        ending = second.spec._replace(residual=True, activation=spec.activation)
        return self._make(ending).run(side._replace(residual=y, slope=main.slope))
