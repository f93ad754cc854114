"""Takes the slow small steps out of the products that stay with cuBLAS: sums for biases, and sums of gradients."""

from typing import Any

import torch.nn.functional as F
from torch.fx import Graph, Node

from normfuse.graph.ir.effects import argument
from normfuse.graph.ir.fusion import added_results
from normfuse.graph.ir.hazards import Hazards
from normfuse.graph.ir.reach import outputs_reached
from normfuse.graph.passes.layout import examples, precision
from normfuse.graph.passes.rows import values
from normfuse.ops.small.linear import linear
from normfuse.runtime.compat.fx import example_value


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
        node.target, node.args = linear, (x, weight, bias, bool(later))
        if later:
            _, alias = added_results(node, x)
            hazards.same_memory(alias, x)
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
