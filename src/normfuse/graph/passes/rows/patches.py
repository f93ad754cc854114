"""Respells a convolution over patches that do not overlap as a Linear, where its result is used as rows.

With such large filters cuDNN takes several times as long as cuBLAS.
"""

import torch
import torch.nn.functional as F
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from normfuse.graph.ir import effects
from normfuse.graph.ir.conv import Convolution
from normfuse.graph.ir.hazards import Hazards
from normfuse.graph.ir.matching import erase_unused
from normfuse.graph.ir.operators import CATS, targets
from normfuse.graph.passes.layout import examples, rules
from normfuse.graph.passes.rows import values
from normfuse.runtime.compat.fx import example_value, set_example_value

SMALLEST_SIDE = 4
_VIEWS = targets("view reshape flatten permute transpose")


def multiply_patches(graph: Graph) -> None:
    hazards = Hazards(graph)
    for conv in filter(None, map(rules.read_convolution, list(graph.nodes))):
        views = _views_to_rows(conv.node) if _has_patches(conv) else None
        if views and not hazards.has_barrier(conv.node, views[-1]):
            _replace(conv, views)


def _has_patches(conv: Convolution) -> bool:
    """Only in half precision: in float32, convolutions use TF32 by default and products do not."""
    if conv.conv.kind != "conv" or conv.dims != 2 or conv.conv.groups != 1 or conv.dtype.itemsize != 2:
        return False
    sides, sizes = tuple(example_value(conv.weight).shape[2:]), example_value(conv.x).shape[2:]
    is_fixed = all(type(side) is int and side >= SMALLEST_SIDE for side in sides)
    if not is_fixed or conv.conv.geometry(2) != (sides, (0, 0), (1, 1)) or examples.numel(conv.x) < values.SMALLEST:
        return False
    return all(statically_known_true(size % side == 0) for size, side in zip(sizes, sides, strict=True))


def _views_to_rows(conv: Node) -> list[Node] | None:
    """Those that put the channels last, for a user whose result has the same strides whatever it gets."""
    views, y = [conv], example_value(conv)
    while len(views[-1].users) == 1 and (user := next(iter(views[-1].users))).target in _VIEWS:
        views.append(user)
    rows, users = views[-1], list(views[-1].users)
    if not values.has_rows(rows) or example_value(rows).untyped_storage() is not y.untyped_storage():
        return None
    (count, channels, height, width), (sample, channel, line, pixel) = examples.shape(conv), examples.strides(conv)
    forms: list[tuple] = [((count, height, width, channels), (sample, line, pixel, channel))]
    forms += [((count, height * width, channels), (sample, pixel, channel))] * (line == width * pixel)
    is_blind = all(
        effects.is_fresh(user)
        and (user.target in (F.layer_norm, F.linear) or (user.target in CATS and len(examples.shape(user)) == 3))
        for user in users
    )
    is_moved = min(height, width) > 1 and (examples.shape(rows), examples.strides(rows)) in forms
    return views[1:] if is_moved and is_blind and values.dtype(rows) == y.dtype else None


def _replace(conv: Convolution, views: list[Node]) -> None:
    node, (tall, wide), rows = conv.node, examples.shape(conv.weight)[2:], views[-1]

    def add(target: str, *arguments: object, **named: object) -> Node:
        return values.add_node(node, target, *arguments, **named)

    x = add("unflatten", add("unflatten", conv.x, 3, (-1, wide)), 2, (-1, tall))
    # A patch's elements keep the order that they have in memory.
    is_last = examples.has_channels_inside(conv.x)
    x = add("permute", x, (0, 2, 4, 3, 5, 1) if is_last else (0, 2, 4, 1, 3, 5))
    x = add("flatten", add("to", x, conv.dtype, memory_format=torch.contiguous_format, copy=True), 3)
    weight = add("flatten", add("permute", conv.weight, (0, 2, 3, 1)) if is_last else conv.weight, 1)
    with node.graph.inserting_before(node):
        product = node.graph.call_function(F.linear, (x, weight, conv.bias))
    set_example_value(product, example_value(node).permute(0, 2, 3, 1).clone(memory_format=torch.contiguous_format))
    rows.replace_all_uses_with(add("flatten", product, 1, 2) if len(examples.shape(rows)) == 3 else product)
    erase_unused([node, *views])
