"""Spells out what a piece could take from its neighbours: a convolution's bias, a product's cast, a write in place.

A max-pool with a large sliding window becomes two, which Inductor compiles and runs many times faster.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Graph, Node, map_arg

from normfuse.graph.ir import effects
from normfuse.graph.ir.conv import Convolution, read
from normfuse.graph.ir.effects import argument
from normfuse.graph.ir.hazards import Hazards
from normfuse.graph.passes.layout import examples, precision, rules
from normfuse.ops.layout import wrappers
from normfuse.runtime.compat.fx import example_value, set_example_value

Undo = dict[Node, Callable[[], None]]
"""For each new or changed node, what takes that back if no piece wants it."""


def loosen(graph: Graph) -> Undo:
    undo: Undo = {}
    hazards = Hazards(graph)
    for node in list(graph.nodes):
        if _may_be_out_of_place(node, hazards):
            undo[node] = _respell(node, *effects.out_of_place(node))
        elif window := _sliding_window(node):
            undo[node] = _respell(node, wrappers.max_pool_by_axis, (node.args[0], *window), {})
    hazards = Hazards(graph)
    for node in list(graph.nodes):
        if effects.is_call(node) and examples.is_floating(node) and example_value(node).dtype == torch.float32:
            undo |= _spell_casts(node, hazards)
    for node in list(graph.nodes):
        conv = read(node) if rules.ADDS_BIAS_APART in node.meta else rules.read_convolution(node)
        if conv and conv.bias is not None:
            undo |= _spell_bias(conv)
    return undo


def _respell(node: Node, target: Any, args: tuple, kwargs: dict) -> Callable[[], None]:
    """The new call takes the same nodes in the same order. A piece may replace them before it is undone."""
    old_target, old_arguments = node.target, (node.args, node.kwargs)
    node.target, node.args, node.kwargs = target, args, kwargs

    def restore() -> None:
        inputs: list[Node] = []
        map_arg((node.args, node.kwargs), inputs.append)
        node.target, (node.args, node.kwargs) = old_target, map_arg(old_arguments, lambda _: inputs.pop(0))

    return restore


def _may_be_out_of_place(node: Node, hazards: Hazards) -> bool:
    """Whether it overwrites new memory that nothing else reads, and has the dtype that a new result would."""
    base = effects.overwritten(node)
    if base is None or not effects.is_fresh(base) or list(base.users) != [node] or hazards.has_barrier(base, node):
        return False
    dtypes = [example_value(value).dtype for value in node.all_input_nodes if effects.is_tensor(value)]
    return functools.reduce(torch.promote_types, dtypes) == dtypes[0] and effects.name(node) not in (
        "bernoulli_",
        "copy_",
    )


def _sliding_window(node: Node) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
    """The size and padding of a 2-D max-pool with stride 1."""
    if node.target is not F.max_pool2d or not effects.is_tensor(node) or node.all_input_nodes != list(node.args[:1]):
        return None
    given = (("kernel_size", None), ("stride", None), ("padding", 0), ("dilation", 1))
    values = (argument(node, position, *named) for position, named in enumerate(given, 1))
    size, stride, padding, dilation = ((tuple(v) * 2)[:2] if isinstance(v, tuple | list) else (v, v) for v in values)
    return (size, padding) if stride == dilation == (1, 1) and min(size) > 2 else None


def _spell_casts(value: Node, hazards: Hazards) -> Undo:
    undo: Undo = {}
    casts: dict[torch.dtype, Node] = {}
    for user in list(value.users) if precision.may_share_cast(value) else ():
        if (dtype := precision.cast_by(user)) and hazards.can_wait(value, user, [value]):
            if dtype not in casts:
                casts[dtype] = precision.cast(value, dtype, value.next)
                undo[casts[dtype]] = functools.partial(_bypass, casts[dtype])
            user.replace_input_with(value, casts[dtype])
    return undo


def _spell_bias(call: Convolution) -> Undo:
    conv, users = call.node, list(call.node.users)
    with conv.graph.inserting_after(conv):
        added = conv.graph.call_function(wrappers.add_bias, (conv, call.bias))
    set_example_value(added, example_value(conv))
    call.set_bias(None)
    for user in users:
        user.replace_input_with(conv, added)

    def restore() -> None:
        call.set_bias(added.all_input_nodes[-1])
        _bypass(added)

    return {added: restore}


def _bypass(node: Node) -> None:
    node.replace_all_uses_with(node.all_input_nodes[0])
    node.graph.erase_node(node)
