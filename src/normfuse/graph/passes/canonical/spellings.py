"""Respells what models write in other ways than the later passes know, and drops calls that do nothing."""

import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from normfuse.graph.ir import effects
from normfuse.graph.ir.effects import argument
from normfuse.graph.ir.hazards import Hazards
from normfuse.graph.ir.matching import arguments_of, either_way
from normfuse.graph.ir.operators import ARITHMETIC, DIV, MUL, targets
from normfuse.graph.passes.layout import examples
from normfuse.ops.layout import wrappers
from normfuse.runtime.compat.fx import example_value, is_erased, set_example_value

_MAX, _SIGMOID, _TANH = map(targets, ("max", "sigmoid", "tanh"))
_LIKE_SELF: dict[str, Any] = {"new_empty": torch.empty, "new_zeros": torch.zeros, "new_ones": torch.ones}


def respell(graph: Graph) -> None:
    hazards = Hazards(graph)
    for node in graph.find_nodes(op="call_function", target=torch.tensor):
        if node.args == ([],):  # A new cache of keys has this. No values come from the host.
            node.target, node.args = torch.empty, (0,)
    for node in graph.find_nodes(op="call_function", target=F.linear):
        node.args, node.kwargs = tuple(argument(node, *place) for place in enumerate(("input", "weight", "bias"))), {}
    for node in list(graph.nodes):
        if (
            is_erased(node)
            or not effects.is_call(node)
            or not node.args
            or not any(map(examples.is_floating, node.all_input_nodes))
        ):
            continue
        if _does_nothing(node):
            hazards.same_memory(node, node.all_input_nodes[0])
            node.replace_all_uses_with(node.all_input_nodes[0])
            graph.erase_node(node)
        elif node.target in _LIKE_SELF:
            _allocate_alone(node)
        elif node.target in MUL:
            _name_activation(node, hazards)
        elif node.target in _MAX or node.target is F.max_pool1d:
            _name_global_max(node)


def _does_nothing(node: Node) -> bool:
    x: Any = node.args[0]
    if node.all_input_nodes != [x]:
        return False
    if node.target is F.dropout:
        return effects.drops_nothing(node)
    by_one = arguments_of(node, MUL | DIV, 2) == (x, 1) and examples.is_floating(node)
    # It would be a copy, which protects `x` from writes. But backward does not need a sum's or a product's result.
    unharmed = x.target in ARITHMETIC or all(map(effects.is_fresh, node.users))
    return by_one and effects.is_fresh(x) and len(x.users) == 1 and unharmed


def _allocate_alone(node: Node) -> None:
    """`x.new_empty(shape)`, as in drop-path, would count as a user of `x`."""
    if len(node.args) == 2 and isinstance(node.args[1], tuple | list) and not node.kwargs:
        value = example_value(node)
        node.op, node.target, node.args = "call_function", _LIKE_SELF[str(node.target)], node.args[1:]
        node.kwargs = {"dtype": value.dtype, "device": value.device}


def _name_activation(node: Node, hazards: Hazards) -> None:
    """`x * sigmoid(x)` and `x * tanh(softplus(x))`."""
    for x, gate in either_way(node, MUL):
        [inner] = arguments_of(gate, _TANH, 1) or [None]
        if arguments_of(gate, _SIGMOID, 1) == (x,):
            target, parts = F.silu, [gate]
        elif arguments_of(inner, {F.softplus}, 1) == (x,):
            target, parts = F.mish, [gate, inner]
        else:
            continue
        alone = all(len(part.users) == 1 for part in parts) and example_value(node).dtype == example_value(x).dtype
        if alone and hazards.can_wait(parts[-1], node, [x]):
            node.op, node.target, node.args = "call_function", target, (x,)
            for part in parts:
                node.graph.erase_node(part)
            return


def _name_global_max(node: Node) -> None:
    """The maximum over all points of (N, C, points), where nothing uses its index."""
    x: Any = node.args[0]
    if node.all_input_nodes != [x] or example_value(x).dim() != 3 or "out" in node.kwargs:
        return
    if node.target is F.max_pool1d:
        size, length = argument(node, 1, "kernel_size"), example_value(x).shape[2]
        plain = argument(node, 3, "padding", 0) == 0 and argument(node, 4, "dilation", 1) == 1
        if plain and type(size) is int and statically_known_true(length == size) and effects.is_tensor(node):
            node.target, node.args, node.kwargs = wrappers.global_max, (x,), {}
        return
    used = [user for user in node.users if user.users or user.op == "output"]
    firsts = all(user.args[1:] in ((0,), ("values",)) and user.target in (operator.getitem, getattr) for user in used)
    if argument(node, 1, "dim") not in (2, -1) or len(used) != 1 or not firsts:
        return
    [values], keeps = used, argument(node, 2, "keepdim", False)
    for user in [user for user in node.users if user is not values]:
        node.graph.erase_node(user)
    node.op, node.target, node.args, node.kwargs = "call_function", wrappers.global_max, (x,), {}
    set_example_value(node, example_value(values) if keeps else example_value(values).unsqueeze(2))
    if keeps:
        values.replace_all_uses_with(node)
        node.graph.erase_node(values)
    else:
        values.op, values.target, values.args = "call_method", "squeeze", (node, 2)
