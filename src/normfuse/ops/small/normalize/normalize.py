"""L2 normalization, alone or after a gated blend."""

import numbers
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from normfuse.ops.shared import checks
from normfuse.ops.small import frame
from normfuse.ops.small.normalize import reference
from normfuse.ops.small.normalize.plan import Plan
from normfuse.runtime import tracing
from normfuse.runtime.plans import accumulator

EPS_MODES = ("add", "clamp")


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
        return reference.blend_normalize(a, b, gate, dim, eps, clamp, dtype or reference.result_dtype(a, b, gate))
    return frame.run(plan, (a, b, gate), float(eps))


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


def find_plan(a: Tensor, b: Any, gate: Any, dim: Any, eps: float, clamp: bool, dtype: torch.dtype | None) -> Plan | str:
    return frame.find_plan(Plan, (a, b, gate), eps, dim, clamp, dtype)
