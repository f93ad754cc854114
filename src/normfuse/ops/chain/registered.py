"""Any route's plan for torch.compile. The route decides what is saved, so it is fixed when the call is traced."""

from typing import Any

from torch import Tensor

from normfuse.ops.chain.operands import BUFFERS, SCALARS, Gradients, Operands, Result
from normfuse.ops.chain.plan import Deferred, Plan, Request, Saved
from normfuse.ops.chain.spec import from_literal, literal
from normfuse.ops.routes.table import ROUTES
from normfuse.ops.shared.registered import Call, Operator, like_needed, require_strides

_MOST_SAVED = 3
_INPUTS = len(Gradients._fields)


class Registered:
    """Stands for an unbuilt plan, and calls registered operators where that would launch kernels."""

    registered = True

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._options = {"route": type(plan).__name__, "spec": literal(plan.spec), "grad": plan.differentiable}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._plan, name)

    def forward(self, t: Operands) -> tuple[Result, Saved]:
        *deferred, index_map = t.deferred or ((),)
        tensors = (*t._replace(residual=None).inputs, *deferred) if deferred else t.inputs
        call = Call(tensors, self._options, t.scalars, (self.mask_size, *index_map), t.buffers)
        out, total, *saved = _FORWARD(call, updates_stats=self.training)
        return Result(out, sum=total), _saved(self._plan, saved)

    def backward(
        self, grad: Tensor, fork_grad: Tensor | None, t: Operands, saved: Saved, needs: Gradients
    ) -> Gradients:
        options = self._options | {"needs": tuple(needs)}
        return Gradients(*_BACKWARD(Call((*t.inputs, grad, fork_grad, *saved), options, t.scalars, (self.mask_size,))))


def _operands(call: Call) -> Operands:
    groups = (Gradients._fields, call.tensors), (BUFFERS, call.buffers), (SCALARS, call.scalars)
    return Operands(**{name: value for names, values in groups for name, value in zip(names, values, strict=False)})


def _saved(plan: Plan, tensors: list[Any]) -> Saved:
    return plan.saved_type._make(tensors[: len(plan.saved_type._fields)])


def _described(call: Call) -> Plan:
    route = next(route for route in ROUTES if route.__name__ == call.options["route"])
    plan = route(Request(from_literal(call.options["spec"]), _operands(call), call.profile, call.options["grad"]))
    plan.mask_size, plan.is_registered = call.sizes[0], True
    return plan


def _built(call: Call, *like_output: Tensor | None) -> Plan:
    plan, t = _described(call), _operands(call)
    require_strides(plan.input_strides, t.x, t.stream)
    require_strides(plan.strides, t.residual, *like_output)
    plan.build()
    return plan


def _flat(total: Tensor | None, out: Tensor | None, saved: Saved) -> tuple[Tensor | None, ...]:
    return out, total, *saved, *[None] * (_MOST_SAVED - len(saved))


def _forward(plan: Plan, call: Call) -> tuple[Tensor | None, ...]:
    deferred: Any = call.tensors[_INPUTS:]
    t = _operands(call)._replace(deferred=Deferred(*deferred, tuple(call.sizes[1:])) if deferred else None)  # type: ignore[call-arg]
    result, saved = plan.forward(t)
    return _flat(result.sum, result.out, saved)


def _allocated(call: Call) -> tuple[Tensor | None, ...]:
    plan = _described(call)
    return _flat(plan.new_sum(), *plan.allocate())


def _backward(plan: Plan, call: Call) -> Gradients:
    grad, fork_grad, *saved = call.tensors[_INPUTS:]
    return plan.backward(grad, fork_grad, _operands(call), _saved(plan, saved), Gradients(*call.options["needs"]))


_FORWARD = Operator("chain", 2 + _MOST_SAVED, _built, _forward, _allocated, has_buffers=True)
_BACKWARD = Operator(
    "chain_backward",
    _INPUTS,
    lambda call: _built(call, *call.tensors[_INPUTS : _INPUTS + 2]),
    _backward,
    lambda call: like_needed(_operands(call)._replace(residual=call.tensors[_INPUTS]).inputs, call.options["needs"]),
)
