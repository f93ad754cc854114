"""Upsampling of channels-last tensors: a linear one goes to our kernels, and a nearest one into its convolution."""

import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from normfuse.graph.ir import effects
from normfuse.graph.ir.hazards import Hazards
from normfuse.graph.passes.layout import examples, precision, rules
from normfuse.ops.layout import wrappers
from normfuse.ops.small.upsample import plan
from normfuse.ops.small.upsample.upsample import MODES, upsample
from normfuse.runtime.compat.fx import example_value

SMALLEST = 1 << 20
"""Elements of the result. A smaller one does not repay its compilation."""
FEWEST_FOLDED = 50_000
"""Pixels of the result. With fewer, summing the taps costs what it saves. With no gradient, half as many do."""


def fold_upsampling(graph: Graph) -> None:
    hazards = Hazards(graph)
    for node in [node for node in graph.nodes if node.target in (F.interpolate, wrappers.repeat_pixels)]:
        call = rules.read_convolution(next(iter(node.users))) if len(node.users) == 1 else None
        if call is None or call.x is not node or not (x := _doubled(node, *node.args, **node.kwargs)):
            continue
        is_plain = call.conv.kind == "conv" and call.conv.groups == 1 and examples.shape(call.weight)[2:] == (3, 3)
        is_plain = is_plain and call.conv.geometry(2) in [((1, 1), pad, (1, 1)) for pad in ((1, 1), ("same", "same"))]
        fewest = FEWEST_FOLDED if example_value(call.node).requires_grad else FEWEST_FOLDED // 2
        is_large = examples.numel(node) >= fewest * examples.shape(node)[1]
        is_inside = examples.has_channels_inside(x) and rules.chooses_layouts(example_value(x).device)
        # Eager saves the upsampled copy, so the script may overwrite `x`.
        may_save = not example_value(call.node).requires_grad or _stays(x, call.node, hazards)
        if is_plain and is_large and is_inside and may_save and hazards.can_wait(node, call.node, [x]):
            call.rewrite(x=x, method="upsampled")
            call.node.meta |= {"convolution": True, rules.ADDS_BIAS_APART: True}
            graph.erase_node(node)


def _doubled(
    node: Node, input: Any, size: Any = None, scale_factor: Any = None, mode: Any = "nearest", *_: Any, **__: Any
) -> Node | None:
    """The image whose pixels `node` repeats twice each way."""
    if mode not in ("nearest", "nearest-exact") or not examples.is_floating(input) or len(examples.shape(input)) != 4:
        return None
    factors = scale_factor if isinstance(scale_factor, tuple | list) else [scale_factor]
    sides = zip(example_value(input).shape[2:], example_value(node).shape[2:], strict=True)
    is_twice = all(statically_known_true(2 * small == large) for small, large in sides)
    return (
        input if is_twice and all(one is None or (type(one) in (int, float) and one == 2) for one in factors) else None
    )


def _stays(x: Node, reader: Node, hazards: Hazards) -> bool:
    """Whether it is the graph's own memory, which nothing overwrites after `reader` or hands out."""
    owners = effects.owners([x])
    is_own = all(effects.is_fresh(one) or effects.overwritten(one) or one.target is operator.getitem for one in owners)
    is_kept = all(
        user in owners or effects.is_fresh(user) or not effects.has_memory(user) for one in owners for user in one.users
    )
    return is_own and is_kept and not hazards.may_write(reader, None, [x])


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
