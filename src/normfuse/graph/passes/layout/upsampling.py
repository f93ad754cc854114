"""Gives bilinear and trilinear upsampling of channels-last tensors to our kernels."""

from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Graph, Node

from normfuse.graph.ir import effects
from normfuse.graph.ir.hazards import Hazards
from normfuse.graph.passes.layout import examples, precision
from normfuse.ops.small.upsample import plan
from normfuse.ops.small.upsample.upsample import MODES, upsample
from normfuse.runtime.compat.fx import example_value

SMALLEST = 1 << 20
"""Elements of the result. A smaller one does not repay its compilation."""


def replace_upsampling(graph: Graph) -> None:
    hazards = Hazards(graph)
    for node in graph.find_nodes(op="call_function", target=F.interpolate):
        arguments: Any = is_ours(node)
        if not arguments or not examples.has_channels_inside(arguments[0]):
            continue
        users, dtype = precision.readers(node), example_value(node).dtype
        casts = {_cast_by(user) for user in users}
        if None not in casts and len(users) == 1 and hazards.can_wait(node, users[0], [node]):
            examples.restyle(node, example_value(node), None, dtype := casts.pop())
            if users[0].target == "to":
                users[0].replace_all_uses_with(node)
                graph.erase_node(users[0])
        node.target, node.args, node.kwargs = upsample, (*arguments, dtype), {}


def is_ours(node: Node) -> tuple[Any, ...] | None:
    """The arguments of `upsample`, if the kernels would take this call in channels-last."""
    return _read(node, *node.args, **node.kwargs) if examples.is_floating(node) else None


def _cast_by(user: Node) -> torch.dtype | None:
    narrows = user.target == "to" and user.args[1:] in ((torch.float16,), (torch.bfloat16,)) and not user.kwargs
    is_single = narrows and example_value(user.all_input_nodes[0]).dtype == torch.float32
    return user.args[1] if is_single else precision.cast_by(user)  # type: ignore[return-value]


def _read(
    node: Node, input: Any, size: Any = None, scale_factor: Any = None, mode: Any = "nearest",
    align_corners: Any = None, recompute_scale_factor: Any = None, antialias: Any = False,
) -> tuple[Any, ...] | None:  # fmt: skip
    shape = examples.shape(input)
    factors = scale_factor if isinstance(scale_factor, tuple | list) else [scale_factor]
    is_whole = scale_factor is None or all(type(one) in (int, float) and one == int(one) for one in factors)
    is_linear = mode == MODES.get(len(shape)) and not antialias and not isinstance(align_corners, Node)
    has_sizes = not any(map(effects.is_tensor, node.all_input_nodes[1:]))
    if not (is_whole and is_linear and has_sizes):
        return None
    suits = plan.suits(shape, examples.shape(node)[2:]) and examples.numel(node) >= SMALLEST
    return (input, size, scale_factor, bool(align_corners)) if suits else None
