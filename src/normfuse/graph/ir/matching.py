"""Reads the calls of which patterns are made."""

from collections.abc import Container
from typing import Any

from torch.fx import Node

from normfuse.graph.ir import effects


def arguments_of(value: Any, targets: Container[Any], count: int) -> tuple[Any, ...] | None:
    """The arguments of `value`, if it is a call of one of `targets` with just these."""
    if isinstance(value, Node) and effects.is_call(value) and value.target in targets and not value.kwargs:
        return value.args if len(value.args) == count else None
    return None


def either_way(value: Any, targets: Container[Any]) -> list[tuple[Any, ...]]:
    arguments = arguments_of(value, targets, 2)
    return [arguments, arguments[::-1]] if arguments else []
