"""Takes the convolutions that no chain has taken, if they are narrow, or their ending can go into their epilogue."""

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
from normfuse.ops.conv.narrow.convolution import Ending, cudnn_may_end, forward_pass
from normfuse.ops.conv.narrow.ending import shows_its_mask
from normfuse.runtime import backend
from normfuse.runtime.compat.fx import example_value, is_erased, set_example_value


def convert_inputs(graph: Graph) -> None:
    """A channels-last model often gets a contiguous image. Its weight alone makes the result channels-last."""
    for call in list(filter(None, map(rules.read_convolution, graph.nodes))):
        is_mixed = call.weight.op == "placeholder" and examples.has_channels_inside(call.weight)
        if is_mixed and examples.is_contiguous(call.x) and forward_pass(call.conv) in rules.narrow_passes(call, True):
            call.node.replace_input_with(call.x, examples.converted(call.x, call.node, True, call.dtype))


def replace_narrow(graph: Graph, options: Options) -> None:
    """A compiler fuses the ending itself."""
    hazards = Hazards(graph)
    for node in list(graph.nodes):
        call = None if is_erased(node) else rules.read_convolution(node)
        if call is None or (shape := rules.narrow_shape(call)) is None:
            continue
        passes, value = rules.narrow_passes(call), example_value(node)
        taken, residual, ending = _ending(call, hazards) if not options.compiled else ([], None, Ending())
        is_ours = forward_pass(call.conv) in passes
        # cuDNN would compile a kernel with an epilogue for each new shape.
        is_fixed, where = (
            all(type(size) is int for size in value.shape),
            (value.device, backend.expected_profile(value.device)),
        )
        ends = taken and (is_ours or (is_fixed and cudnn_may_end(rules.is_transposed(call), shape, ending, *where)))
        if ends or is_ours or (passes and value.requires_grad and not options.compiled):
            call.rewrite(method="narrow")
            node.meta["convolution"] = True
            if ends:
                _absorb(node, taken, residual, ending, hazards)
            elif not is_ours:
                node.meta[rules.ADDS_BIAS_APART] = True


def _ending(call: Convolution, hazards: Hazards) -> tuple[list[Node], Node | None, Ending]:
    """With the nodes that it stands for, and its residual."""
    node, residual, ending, taken = call.node, None, Ending(), []
    scaled = _next(node)
    scale = _scale(scaled, node)
    term = node if scale is None else scaled
    if (total := _next(term)) and (residual := _residual(total, term)):
        taken = [total] if scale is None else [scaled, total]
        ending = Ending(1.0 if scale is None else scale, residual_first=total.args[0] is residual)
    if (last := _next(taken[-1] if taken else node)) and (activation := _activation(last)):
        taken, ending = [*taken, last], ending._replace(activation=activation[0], slope=activation[1])
    # With one channel, an operator's result is contiguous where the convolution's is channels-last.
    may_move = taken and examples.has_two_layouts(examples.shape(node))
    may_move = may_move and hazards.can_wait(node, taken[-1], (call.x, call.weight, call.bias, residual))
    return taken if may_move else [], residual, ending


def _absorb(node: Node, taken: list[Node], residual: Node | None, ending: Ending, hazards: Hazards) -> None:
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
