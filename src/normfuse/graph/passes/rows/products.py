"""Takes the slow small steps out of the products that stay with cuBLAS: sums for biases, sums of gradients, copies."""

from typing import Any

import torch.nn.functional as F
from torch.fx import Graph, Node

from normfuse.graph.ir import effects
from normfuse.graph.ir.effects import argument
from normfuse.graph.ir.fusion import unpacked
from normfuse.graph.ir.hazards import Hazards
from normfuse.graph.ir.operators import targets
from normfuse.graph.ir.reach import outputs_reached
from normfuse.graph.passes.layout import examples, precision
from normfuse.graph.passes.rows import values
from normfuse.ops.layout.dense import dense
from normfuse.ops.small.linear import linear
from normfuse.runtime.compat.fx import example_value, set_example_value

_MATMUL, _COPIES, _PERMUTES = targets("matmul"), targets("reshape contiguous flatten"), targets("transpose permute")


def replace_linears(graph: Graph) -> None:
    """Linears of one input pass it on, so that each adds its gradient inside its product."""
    hazards, reach = Hazards(graph), outputs_reached(graph)
    linears = list(filter(_is_large_linear, graph.find_nodes(op="call_function", target=F.linear)))
    for place, node in enumerate(linears):
        x, weight, bias = (argument(node, position, "") for position in range(3))
        is_shared = values.dtype(x) == values.dtype(node) and example_value(x).requires_grad
        later = [
            other
            for other in x.users
            if is_shared and other > node and other in linears[place : place + 8] and other.args[0] is x
            if reach[other] == reach[node] and hazards.can_wait(node, other, [x])
        ]
        if not (later or (bias is not None and example_value(bias).requires_grad)):
            continue
        x = x if values.dtype(x) == values.dtype(node) else precision.cast(x, values.dtype(node), node)
        users = list(node.users)
        node.target, node.args = linear, (x, weight, bias, bool(later))
        if later:
            out, alias = unpacked(node, node, x)
            hazards.same_memory(alias, x)
            for user in users:
                user.replace_input_with(node, out)
            for other in later:
                other.update_arg(0, alias)


def _is_large_linear(node: Node) -> bool:
    parameters: list[Any] = [value for value in node.args[1:] if value is not None]
    if node.kwargs or not (values.go_together(node, node.args[0], *parameters) and values.has_rows(node)):
        return False
    ranks = [len(examples.shape(value)) for value in parameters]
    is_plain = ranks in ([2], [2, 1]) and all(examples.shape(value)[0] == values.width(node) for value in parameters)
    are_cast = all(values.dtype(value) == values.dtype(node) for value in parameters)
    return is_plain and are_cast and example_value(node).requires_grad and examples.numel(node) >= 8 * values.SMALLEST


def copy_heads(graph: Graph) -> None:
    """Attention that is spelled as products copies its heads to and fro, which PyTorch does element by element."""
    for node in list(graph.nodes):
        if not effects.is_call(node) or not _has_heads(node if node.target in _MATMUL else node.args and node.args[0]):
            continue
        source: Any = node.args[0]
        if node.target in _MATMUL and all(map(_has_heads, node.args)):
            for place, operand in enumerate(node.args):
                node.update_arg(place, _densely(operand, node))  # type: ignore[arg-type]
        elif node.target in _COPIES and source.target in _PERMUTES and source.args[0].target in _MATMUL:
            is_copy = example_value(node).untyped_storage() is not example_value(source).untyped_storage()
            if is_copy and not node.kwargs and examples.strides(source)[-1] == 1:
                node.update_arg(0, _dense(source, node, True))


def _has_heads(value: Any) -> bool:
    return examples.is_floating(value) and len(examples.shape(value)) == 4 and examples.numel(value) >= values.SMALLEST


def _densely(operand: Node, product: Node) -> Node:
    """A product copies an operand whose samples and heads are not one dimension."""
    shape, strides = examples.shape(operand), examples.strides(operand)
    is_copied = min(shape) > 1 and 0 not in strides and strides[0] != shape[1] * strides[1]
    if not is_copied or values.dtype(operand) != values.dtype(product) or 1 not in strides[2:]:
        return operand
    if strides[3] == 1:
        return _dense(operand, product, False)
    rows = _dense(values.add_node(product, "transpose", operand, 2, 3), product, False)
    return values.add_node(product, "transpose", rows, 2, 3)


def _dense(value: Node, before: Node, returns_alike: bool) -> Node:
    with value.graph.inserting_before(before):
        node = value.graph.call_function(dense, (value, returns_alike))
    set_example_value(node, example_value(value).contiguous())
    return node
