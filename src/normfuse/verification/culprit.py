"""Finds the option and the module with which a difference goes."""

from collections.abc import Callable

from torch import nn

from normfuse.graph.capture.norms import holders, kind_of_norm
from normfuse.verification.fused import Variant

Differs = Callable[[Variant], bool]


def option(differs: Differs, in_use: list[str]) -> str | None:
    """The first of those without which the results are right."""
    return next((name for name in in_use if not differs(Variant(switched_off=name))), None)


def module(model: nn.Module, differs: Differs) -> tuple[str, bool]:
    """The innermost part that differs when it alone is fused, and whether all is right once it is skipped."""
    candidates, name, culprit = set(holders(model)), "", model
    while True:
        children = [(child_name, child) for child_name, child in culprit.named_children() if child in candidates]
        inner = next((pair for pair in children if differs(Variant(only=pair[1]))), None)
        if inner is None:
            # A chain's kernels may differ from those of its norm alone.
            norms = (pair for pair in children if kind_of_norm(pair[1]))
            inner = next((pair for pair in norms if not differs(Variant(only=culprit, skipped=pair[1]))), None)
        if inner is None:
            return name, culprit is model or not differs(Variant(skipped=culprit))
        name, culprit = f"{name}.{inner[0]}".lstrip("."), inner[1]
