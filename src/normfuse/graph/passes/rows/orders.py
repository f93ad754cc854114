"""A channels-last image is rows too, once its dimensions are permuted."""

from typing import Any

from torch.fx import Node

from normfuse.graph.ir import effects
from normfuse.graph.ir.operators import targets
from normfuse.graph.passes.layout import examples
from normfuse.graph.passes.rows import values
from normfuse.ops.layout.form import strides_of
from normfuse.runtime.compat.fx import example_value, set_example_value

PERMUTES = targets("permute")

Order = tuple[int, ...] | None
"""The permutation that puts a channels-last tensor's channels last, if it needs one."""


def needed_by(node: Node) -> Order:
    is_last = examples.has_channels_inside(node) and not values.are_dense_rows(node)
    return (0, *range(2, len(examples.shape(node))), 1) if is_last else None


def lies_in_rows(value: Node, order: Order) -> bool:
    if order is None:
        return values.are_dense_rows(value)
    if not examples.is_floating(value) or len(shape := examples.shape(value)) != len(order):
        return False
    is_fixed = type(example_value(value).shape[1]) is int
    return is_fixed and examples.strides(value) == strides_of(shape, True) and shape[1] > 1


def applied_by(node: Any) -> Order:
    if not (isinstance(node, Node) and effects.is_call(node) and node.target in PERMUTES and not node.kwargs):
        return None
    dims: Any = node.args[1] if isinstance(node.args[1], tuple | list) else node.args[1:]
    return tuple(dim % len(dims) for dim in dims) if all(type(dim) is int for dim in dims) else None


def unpermuted(node: Any, order: tuple[int, ...], user: Node, exposure: values.Exposure) -> Node | None:
    """What permuting `node` by `order` would give back, if `user` may read that in its place."""
    return node.args[0] if applied_by(node) == _inverse(order) and exposure.may_skip(node, user) else None


def permuted(node: Node, order: Order, user: Node, exposure: values.Exposure) -> Node:
    if order is None:
        return node
    return unpermuted(node, order, user, exposure) or values.add_node(user, "permute", node, order)


def place_for_chain(node: Node, order: Order) -> Node:
    """The node that is to compute `node`'s value as rows. With an `order`, `node` then permutes that back."""
    chain = node
    if order:
        with node.graph.inserting_before(node):
            chain = node.graph.call_method("permute")
        chain.meta.update(node.meta)
        set_example_value(chain, example_value(node).permute(order))
        node.op, node.target, node.args, node.kwargs = "call_method", "permute", (chain, _inverse(order)), {}
    chain.op = "call_function"
    return chain


def _inverse(order: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(sorted(range(len(order)), key=order.__getitem__))
