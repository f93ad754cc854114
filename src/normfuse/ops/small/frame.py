"""What the public small operators share: a plan cache, an autograd function, and operators for torch.compile."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from normfuse.ops.shared import checks
from normfuse.ops.shared.autograd import no_gradients, reference_gradients
from normfuse.ops.shared.memory import conform
from normfuse.ops.shared.registered import Call, Operator, dtype_name, finished, like_needed, require_strides
from normfuse.runtime import backend, tracing
from normfuse.runtime.compat.autograd import direct_apply, needs_reference_backward
from normfuse.runtime.compat.modes import is_traced
from normfuse.runtime.plans import GuardedPlans
from normfuse.runtime.profiles import Profile

Tensors = tuple[Any, ...]
_plans: GuardedPlans[Any] = GuardedPlans()


class Plan:
    """An operator is a subclass. Its calls have tensors, at most one float, and arguments that select the plan."""

    operators: ClassVar[tuple[Operator, Operator]]
    description: str
    traced = False
    """Whether a compiler has fixed what it saves, before the sizes were known."""

    def __init__(self, tensors: Tensors, shape: Any, strides: Any, dtype: str, needs_grad: Any, **options: Any) -> None:
        """`shape`, `strides` and `dtype` are the result's. Sizes may be symbolic until `build`."""
        self.shape, self.strides, self.dtype = torch.Size(shape), tuple(strides), getattr(torch, dtype)
        self.device, self.needs_grad, self.options = tensors[0].device, needs_grad, options
        self.operand_strides = _strides(tensors)

    @staticmethod
    def check(*arguments: Any) -> str | None:
        """Raises for bad arguments. Returns a reason if no kernel is meant for these."""
        raise NotImplementedError

    @staticmethod
    def describe(*arguments: Any) -> tuple[Any, Any, torch.dtype, dict[str, Any]]:
        """The result's shape, strides and dtype, and options that are Python literals."""
        raise NotImplementedError

    def build(self, profile: Profile, tensors: Tensors) -> None:
        raise NotImplementedError

    def forward(self, tensors: Tensors, number: float) -> tuple[Tensor, Tensor | None]:
        """The result, and what backward needs beside the tensors."""
        raise NotImplementedError

    def backward(self, tensors: Tensors, saved: Any, grad: Tensor, number: float) -> list[Tensor | None]:
        """Gradients that autograd finishes: it sums over the dimensions that still broadcast, and then rounds."""
        raise NotImplementedError

    def reference(self, tensors: Tensors, number: float) -> Tensor:
        raise NotImplementedError

    def new_saved(self) -> Tensor | None:
        return None

    def new_result(self, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=dtype or self.dtype, device=self.device)


def find_plan(kind: type[Plan], tensors: Tensors, number: Any, *arguments: Any) -> Any:
    """Checks and plans a call, once for each signature. A string is the reason to use PyTorch."""
    if traced := is_traced():
        if not tracing.records(tensors, number):
            return kind.check(*tensors, number, *arguments) or backend.TRACED
    else:
        key = kind, type(number), repr(arguments), torch.is_grad_enabled(), checks.autocasts(tensors[0])
        try:
            return _plans.find(tensors, (*key, backend.settings()))
        except LookupError:
            pass

    def make(profile: Profile) -> Any:
        shape, strides, dtype, options = kind.describe(*tensors, *arguments)
        needs_grad = tuple(t is not None and t.requires_grad and torch.is_grad_enabled() for t in tensors)
        plan = kind(tensors, shape, strides, dtype_name(dtype), needs_grad, **options)
        return _Registered(plan) if traced else plan.build(profile, tensors) or plan  # type: ignore[func-returns-value]

    plan = kind.check(*tensors, number, *arguments) or backend.plan_or_reason(make, *tensors)
    return plan if traced else _plans.remember(tensors, (*key, backend.settings()), plan)


def run(plan: Plan, tensors: Tensors, number: float) -> Tensor:
    return _apply(plan, number, *tensors) if any(plan.needs_grad) else plan.forward(tensors, number)[0]


def _strides(tensors: Any) -> list[Any]:
    return [None if tensor is None else tensor.stride() for tensor in tensors]


class FusedOperator(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: Plan, number: float, *tensors: Any) -> Tensor:
        out, saved = plan.forward(tensors, number)
        ctx.save_for_backward(*tensors, saved)
        ctx.set_materialize_grads(False)
        ctx.call = plan, number
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return no_gradients(ctx)
        (plan, number), (*tensors, saved) = ctx.call, ctx.saved_tensors
        # Saved-tensor hooks may hand back other strides than those planned for.
        if needs_reference_backward(plan, grad) or _strides(tensors) != plan.operand_strides:
            found = reference_gradients(lambda *given: plan.reference(given, number), tensors, plan.needs_grad, grad)
            return None, None, *found
        return None, None, *plan.backward(tensors, saved, conform(grad, plan.strides), number)


_apply = direct_apply(FusedOperator)


class _Registered:
    """Stands for an unbuilt plan, and calls registered operators where that would launch kernels."""

    registered = True

    def __init__(self, plan: Plan) -> None:
        self._plan, (self._forward, self._backward) = plan, plan.operators
        options = {"dtype": dtype_name(plan.dtype), "needs_grad": plan.needs_grad, **plan.options}
        self._call = Call((), options, (), (*plan.shape, *plan.strides))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._plan, name)

    def forward(self, tensors: Tensors, number: float) -> list[Tensor | None]:
        return self._forward(self._call._replace(tensors=tensors, scalars=[number]))

    def backward(self, tensors: Tensors, saved: Any, grad: Tensor, number: float) -> list[Tensor | None]:
        return self._backward(self._call._replace(tensors=(*tensors, saved, grad), scalars=[number]))


def register(kind: type[Plan], name: str, count: int) -> None:
    """Puts an operator of `count` tensors under `torch.ops.normfuse`."""

    def described(call: Call) -> Plan:
        rank = len(call.sizes) // 2
        return kind(tuple(call.tensors[:count]), call.sizes[:rank], call.sizes[rank:], **call.options)

    def built(call: Call) -> Plan:
        plan = described(call)
        require_strides(plan.strides, *call.tensors[count + 1 :])
        plan.traced = True
        plan.build(call.profile, tuple(call.tensors[:count]))
        return plan

    def backward(plan: Plan, call: Call) -> list[Tensor | None]:
        *tensors, saved, grad = call.tensors
        return finished(plan.backward(tuple(tensors), saved, grad, *call.scalars), tensors)

    def allocate(call: Call) -> tuple[Tensor, Tensor | None]:
        plan = described(call)
        return plan.new_result(), plan.new_saved() if any(plan.needs_grad) else None

    def gradients(call: Call) -> list[Tensor | None]:
        return like_needed(call.tensors[:count], call.options["needs_grad"])

    kind.operators = (
        Operator(name, 2, built, lambda plan, call: plan.forward(call.tensors, *call.scalars), allocate),
        Operator(f"{name}_backward", count, built, backward, gradients),
    )
