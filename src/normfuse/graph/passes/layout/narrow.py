"""Gives our kernels the narrow convolutions that no chain has taken, with the residual and activation after them."""

import math
from typing import Any

from torch.fx import Graph, Node

from normfuse.graph.ir import effects
from normfuse.graph.ir.conv import Convolution
from normfuse.graph.ir.hazards import Hazards
from normfuse.graph.options import Options
from normfuse.graph.passes.chain.factors import ADDS, MULS
from normfuse.graph.passes.layout import examples, rules
from normfuse.ops import activations
from normfuse.ops.conv.convolve import convolve
from normfuse.ops.conv.narrow.convolution import Ending, forward_pass
from normfuse.ops.conv.narrow.ending import shows_its_mask
from normfuse.runtime.compat.fx import example_value, set_example_value


def replace_narrow(graph: Graph, options: Options) -> None:
    hazards = Hazards(graph)
    for call in list(filter(None, map(rules.read_convolution, graph.nodes))):
        call = rules.read_convolution(call.node) or call  # Its input may have gone into an epilogue.
        passes = rules.narrow_passes(call)
        if forward_pass(call.conv) in passes:
            call.rewrite(method="narrow")
            if not options.compiled:
                _extend(call, hazards)
        elif passes and example_value(call.node).requires_grad and not options.compiled:
            call.rewrite(method="narrow")
            call.node.meta[rules.ADDS_BIAS_APART] = True
        if call.node.target is convolve:
            call.node.meta["convolution"] = True


def _extend(call: Convolution, hazards: Hazards) -> None:
    node, residual, ending, taken = call.node, None, Ending(), []
    scaled = _next(node)
    scale = _scale(scaled, node)
    term = node if scale is None else scaled
    if (total := _next(term)) and (residual := _residual(total, term)):
        taken = [total] if scale is None else [scaled, total]
        ending = Ending(1.0 if scale is None else scale, residual_first=total.args[0] is residual)
    if (last := _next(taken[-1] if taken else node)) and (activation := _activation(last)):
        taken, ending = [*taken, last], ending._replace(activation=activation[0], slope=activation[1])
    if not taken or not hazards.can_wait(node, taken[-1], (call.x, call.weight, call.bias, residual)):
        return
    taken[-1].prepend(node)
    node.args = (*node.args, residual, tuple(ending))
    set_example_value(node, example_value(taken[-1]))
    hazards.same_memory(node, taken[-1])
    taken[-1].replace_all_uses_with(node)
    for absorbed in reversed(taken):
        node.graph.erase_node(absorbed)


def _next(node: Any) -> Any:
    """The call that alone reads it, if that has a result like it."""
    users = list(node.users)
    if len(users) != 1 or not effects.is_call(users[0]) or not examples.is_floating(users[0]):
        return None
    is_alike = effects.same_shape(node, users[0]) and example_value(node).dtype == example_value(users[0]).dtype
    return users[0] if is_alike and example_value(users[0]).requires_grad >= example_value(node).requires_grad else None


def _scale(product: Node | None, node: Node) -> float | None:
    if product is None or product.target not in MULS or len(product.args) != 2 or product.kwargs:
        return None
    factor: Any = product.args[product.args[0] is node]
    return float(factor) if type(factor) in (int, float) and math.isfinite(factor) else None


def _residual(total: Node, term: Node) -> Any:
    if total.target not in ADDS or len(total.args) != 2 or total.kwargs:
        return None
    other: Any = total.args[total.args[0] is term]
    if not examples.is_floating(other) or other is term or effects.overwritten(total) is other:
        return None
    is_alike = effects.same_shape(other, term) and effects.lie_alike(other, term)
    return other if is_alike and example_value(other).dtype == example_value(term).dtype else None


def _activation(node: Node) -> tuple[str, float] | None:
    name, slope = activations.read(node.target, node.args, node.kwargs) or ("", None)
    if type(slope) not in (int, float):
        return None
    # Backward reads the result. Eager's does so only for ReLU, so any other's may be overwritten.
    stays = name == "relu" or all(map(effects.is_fresh, node.users))
    suits = not example_value(node).requires_grad or (shows_its_mask(name, slope) and stays)  # type: ignore[arg-type]
    return (name, float(slope)) if suits else None  # type: ignore[arg-type]
