"""The soft margin loss."""

from torch import Tensor

from normfuse.ops.small import frame
from normfuse.ops.small.soft_margin import reference
from normfuse.ops.small.soft_margin.plan import Plan
from normfuse.runtime import tracing


def soft_margin_loss(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    """`log(1 + exp(-target * input))`, finite whenever the exact result fits the dtype.

    Args:
        target: of any real dtype. It broadcasts up to the input's shape.
        reduction: "none", "sum" or "mean".
    """
    return loss(input, target, reduction)


def loss(x: Tensor, target: Tensor, reduction: str) -> Tensor:
    """`soft_margin_loss` with positional arguments, as fused graphs call it."""
    plan = find_plan(x, target, reduction)
    if isinstance(plan, str):
        if tracing.keeps_whole(x):
            return tracing.call("soft_margin", x, target, reduction)
        return reference.soft_margin_loss(x, target, reduction, reference.result_dtype(x))
    if x.is_neg() or target.is_neg():
        return loss(x.resolve_neg(), target.resolve_neg(), reduction)
    return frame.run(plan, (x, target), 0.0)


tracing.OPERATORS["soft_margin"] = loss


def find_plan(x: Tensor, target: Tensor, reduction: str) -> Plan | str:
    return frame.find_plan(Plan, (x, target), 0.0, reduction)
