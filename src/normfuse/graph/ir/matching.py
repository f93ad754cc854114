"""Reads the calls of which patterns are made, and erases those that a match leaves over."""

from collections.abc import Container, Iterable, Iterator
from typing import Any

from torch.fx import Node

from normfuse.graph.ir import effects
from normfuse.graph.ir.operators import ADD, DIV, MUL, RSQRT, SQRT, targets
from normfuse.runtime.compat.fx import is_erased

_POW, _SQUARE = targets("pow"), targets("square")


def arguments_of(value: Any, targets: Container[Any], count: int) -> tuple[Any, ...] | None:
    """The arguments of `value`, if it is a call of one of `targets` with just these."""
    if isinstance(value, Node) and effects.is_call(value) and value.target in targets and not value.kwargs:
        return value.args if len(value.args) == count else None
    return None


def either_way(value: Any, targets: Container[Any]) -> list[tuple[Any, ...]]:
    arguments = arguments_of(value, targets, 2)
    return [arguments, arguments[::-1]] if arguments else []


def over_root(node: Node) -> Iterator[tuple[Any, Any, Any, list[Node]]]:
    """Ways to read `node` as `top / sqrt(total + eps)`: those three, and the nodes of the root and the sum."""
    quotients = [(top, root, RSQRT) for top, root in either_way(node, MUL)]
    quotients += [(top, root, SQRT) for top, root in either_way(node, DIV)[:1]]
    for top, root, kind in quotients:
        for shifted in arguments_of(root, kind, 1) or ():
            for total, eps in either_way(shifted, ADD):
                yield top, total, eps, [root, shifted]


def squared(value: Any) -> Any:
    """That of which `value` is the square, or None."""
    if power := arguments_of(value, _POW, 2):
        return power[0] if power[1] == 2 else None
    if product := arguments_of(value, MUL, 2):
        return product[0] if product[0] is product[1] else None
    [base] = arguments_of(value, _SQUARE, 1) or [None]
    return base


def erase_unused(nodes: Iterable[Node]) -> None:
    for node in sorted(set(nodes), reverse=True):
        if not node.users and not is_erased(node):
            node.graph.erase_node(node)
