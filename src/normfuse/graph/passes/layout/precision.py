"""Stores a float32 value in half precision if every user would cast it to that."""

from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Graph, Node

from normfuse.graph.ir import effects
from normfuse.graph.ir.effects import argument
from normfuse.graph.ir.fusion import fusion_at
from normfuse.graph.ir.hazards import Hazards
from normfuse.graph.ir.operators import CATS, PRODUCTS
from normfuse.graph.passes.layout import examples
from normfuse.ops.layout import wrappers
from normfuse.runtime.compat.fx import example_value, set_example_value

_CASTING = PRODUCTS | {F.scaled_dot_product_attention}


def store_in_half(graph: Graph) -> None:
    hazards, halves = Hazards(graph), {}  # type: ignore[var-annotated]
    for node in reversed(graph.nodes):
        if dtype := _common_cast(node, halves, hazards):
            halves[node] = dtype
    for node, dtype in reversed(halves.items()):
        users = readers(node)
        if node.target in CATS:
            for value in filter(effects.is_tensor, node.all_input_nodes):
                if example_value(value).dtype != dtype:
                    node.replace_input_with(value, cast(value, dtype, node))
        elif _repeats_pixels(node, dtype):
            node.target = wrappers.repeat_pixels
        else:
            if len(users) > 1 or users[0].target in CATS:
                narrow = cast(node, dtype, node.next)
                for user in users:
                    user.replace_input_with(node, narrow)
            continue
        _narrow(node, node, dtype)


def may_share_cast(node: Node) -> bool:
    """Gradients add up in half precision behind a shared cast, which is close enough only for a few."""
    return len(readers(node)) <= 4 or not example_value(node).requires_grad


def readers(node: Node) -> list[Node]:
    return [user for user in node.users if user.target != "size"]


def _common_cast(node: Node, halves: dict[Node, torch.dtype], hazards: Hazards) -> torch.dtype | None:
    if not effects.is_call(node) or not examples.is_floating(node) or example_value(node).dtype != torch.float32:
        return None
    users = readers(node)
    if "out" in node.kwargs or not may_share_cast(node):
        return None
    dtypes = {halves.get(user) if user.target in CATS else cast_by(user) for user in users}
    return dtypes.pop() if len(dtypes) == 1 and hazards.can_wait(node, max(users), [node]) else None


def cast_by(user: Node) -> torch.dtype | None:
    """A product with a float32 operand and a half-precision result runs under autocast."""
    is_product = user.target in _CASTING and effects.is_fresh(user) and not fusion_at(user)
    return example_value(user).dtype if is_product and example_value(user).element_size() == 2 else None


def _repeats_pixels(node: Node, dtype: torch.dtype) -> bool:
    """Other modes add their gradients up atomically, in the tensor's own precision, so they stay in float32."""
    if node.target is not F.interpolate or not node.args or example_value(node.args[0]).dtype != dtype:  # type: ignore[arg-type]
        return False
    return argument(node, 3, "mode", "nearest") in ("nearest", "nearest-exact")


def cast(value: Node, dtype: torch.dtype, before: Node) -> Node:
    with value.graph.inserting_before(before):
        node = value.graph.call_method("to", (value, dtype))
    _narrow(node, value, dtype)
    return node


def _narrow(node: Node, like: Node, dtype: torch.dtype) -> None:
    example: Any = example_value(like)
    set_example_value(node, example.detach().to(dtype).requires_grad_(example.requires_grad))
