"""L2 normalization, alone or after a gated blend."""

import functools
import numbers
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from normfuse.ops.shared import checks
from normfuse.ops.shared.memory import result_strides
from normfuse.ops.small.normalize import function, reference
from normfuse.ops.small.normalize.plan import Plan
from normfuse.ops.small.normalize.registered import RegisteredPlan
from normfuse.runtime import backend, tracing
from normfuse.runtime.compat.modes import is_traced
from normfuse.runtime.plans import GuardedPlans, accumulator
from normfuse.runtime.profiles import Profile, Unsupported

EPS_MODES = ("add", "clamp")

_plans: GuardedPlans[Plan | str] = GuardedPlans()


def gate_blend_normalize(
    a: Tensor, b: Tensor, gate: Tensor | float, dim: int = -1, eps: float = 1e-12, *, eps_mode: str = "add"
) -> Tensor:
    """Normalizes `v = gate * a + (1 - gate) * b` along `dim`. The three broadcast together, and there is no sigmoid.

    Args:
        eps_mode: "add" gives `v / sqrt(sum(v²) + eps)`, and "clamp" gives `v / max(norm(v), eps)`.
    """
    check_eps_mode(eps_mode)
    if b is None or gate is None:
        raise TypeError(f"{'b' if b is None else 'gate'} is None, but must be a Tensor")
    return blend_normalize(a, b, gate, dim, eps, eps_mode == "clamp", None)


def normalize(input: Tensor, p: float = 2.0, dim: int = 1, eps: float = 1e-12) -> Tensor:
    """`F.normalize` in one pass. Half precision is computed in float32. A `p` other than 2 goes to PyTorch."""
    if p != 2 or (isinstance(input, Tensor) and input.is_complex()):
        checks.tensor("input", input)
        return F.normalize(input, p, dim, eps)
    return blend_normalize(input, None, None, dim, eps, True, None)


def check_eps_mode(eps_mode: object) -> None:
    if eps_mode not in EPS_MODES:
        raise ValueError(f"eps_mode is {eps_mode!r}, but must be 'add' or 'clamp'")


def blend_normalize(
    a: Tensor, b: Tensor | None, gate: Any, dim: Any, eps: float, clamp: bool, dtype: torch.dtype | None
) -> Tensor:
    """Both public functions. `dtype` overrides the result's."""
    a, b, gate = operands(a, b, gate)
    plan = find_plan(a, b, gate, dim, eps, clamp, dtype)
    if isinstance(plan, str):
        if tracing.keeps_whole(a, eps):
            return tracing.call("normalize", a, b, gate, dim, eps, clamp, dtype)
        return reference.blend_normalize(a, b, gate, dim, eps, clamp, dtype or _result_dtype(a, b, gate))
    if any(plan.needs_grad):
        return function.apply(a, b, gate, plan, float(eps))
    return plan.forward((a, b, gate), float(eps))[0]


tracing.OPERATORS["normalize"] = blend_normalize


def operands(a: Any, b: Any, gate: Any) -> tuple[Any, Any, Any]:
    """Puts a scalar gate on the device, and resolves lazy negation. Anything odd is left for the checks."""
    if not isinstance(a, Tensor):
        return a, b, gate
    if not isinstance(gate, Tensor):
        if isinstance(gate, numbers.Real):
            gate = torch.full((), float(gate), dtype=accumulator(a.dtype), device=a.device)
    elif gate.is_cpu and not a.is_cpu and gate.dim() == 0:
        gate = gate.to(a.device)
    if torch.compiler.is_compiling():
        return a, b, gate
    if isinstance(b, Tensor) and isinstance(gate, Tensor) and (b.is_neg() or gate.is_neg()):
        b, gate = b.resolve_neg(), gate.resolve_neg()
    return a.resolve_neg() if a.is_neg() else a, b, gate


def find_plan(
    a: Tensor, b: Tensor | None, gate: Tensor | None, dim: Any, eps: float, clamp: bool, dtype: torch.dtype | None
) -> Plan | str:
    """Checks the arguments and plans the call, once for each signature. A string is the reason to use PyTorch."""
    traced = is_traced()
    if traced and not tracing.records((a, b, gate), eps):
        _check(a, b, gate, dim, eps)
        return backend.TRACED
    others = (
        dim if type(dim) is int else repr(dim), type(eps), clamp, dtype, torch.is_grad_enabled(), checks.autocasts(a),
        backend.settings(),
    )  # fmt: skip
    try:
        if not traced:
            return _plans.find((a, b, gate), others)
    except LookupError:
        pass
    shape, dims = _check(a, b, gate, dim, eps)
    if not shape:
        return "the tensor is a single number"

    def make(profile: Profile) -> Plan:
        if len(dims) != 1:
            raise Unsupported(f"dim is {dim}, and the kernels normalize along one dimension")
        strides = result_strides(
            shape, lambda *given: reference.blend(*given) * 1, *(t for t in (a, b, gate) if t is not None)
        )
        needs_grad = tuple(t is not None and t.requires_grad and torch.is_grad_enabled() for t in (a, b, gate))
        kind: Any = RegisteredPlan if traced else Plan
        result = (shape, strides, dtype or _result_dtype(a, b, gate))
        return kind(profile, (a, b, gate), *result, int(dims[0]) % len(shape), bool(clamp), needs_grad)

    plan = backend.plan_or_reason(make, a, b, gate)
    return plan if traced else _plans.remember((a, b, gate), others, plan)


def _result_dtype(a: Tensor, b: Tensor | None, gate: Tensor | None) -> torch.dtype:
    given = [tensor for tensor in (a, b, gate) if tensor is not None and tensor.is_floating_point()]
    # A 0-d tensor does not promote the others. On a GPU, autocast runs sums and norms in float32.
    dtype = functools.reduce(torch.promote_types, [t.dtype for t in given if t.dim()] or [t.dtype for t in given])
    return torch.float32 if dtype.itemsize == 2 and not a.is_cpu and checks.autocasts(a) else dtype


def _check(a: Tensor, b: Any, gate: Any, dim: Any, eps: Any) -> tuple[torch.Size, list[int]]:
    """Returns the result's shape and the dimensions to normalize along."""
    checks.floating("input" if b is None else "a", a)
    checks.number("eps", eps)
    shape = a.shape
    if b is not None:
        checks.floating("b", b)
        checks.real("gate", gate)
        checks.same_device("b", b, "a", a)
        checks.same_device("gate", gate, "a", a)
        shape = checks.broadcast_shape(a=a, b=b, gate=gate)
    rank = max(len(shape), 1)
    dims = list(range(rank)) if dim is None else list(dim) if isinstance(dim, tuple | list) else [dim]
    for one in dims:
        if not isinstance(one, numbers.Integral):
            raise TypeError(f"dim is {dim!r}, but must be an int")
        if not -rank <= int(one) < rank:
            raise DimensionError(f"dim is {dim}, but must be in [{-rank}, {rank - 1}] for shape {tuple(shape)}")
    return shape, dims


class DimensionError(IndexError, ValueError):
    """A `dim` out of range. PyTorch raises an IndexError for that, and normfuse a ValueError for bad values."""
