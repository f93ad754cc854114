"""Hands Inductor what is left between the chains and the products, in pieces."""

import operator
from typing import Any

from torch.fx import Graph, GraphModule, Node

from normfuse.graph.ir import effects
from normfuse.graph.ir.hazards import Hazards
from normfuse.graph.options import Options
from normfuse.graph.passes.pieces.loosen import loosen
from normfuse.graph.passes.pieces.partition import Part, partition
from normfuse.graph.passes.pieces.worth import worth_compiling
from normfuse.ops.layout.weights import weights
from normfuse.ops.pieces.pieces import Piece
from normfuse.runtime.compat.fx import example_value, set_example_value


def hand_over(graph: Graph, options: Options) -> None:
    undo = loosen(graph)
    hazards = Hazards(graph)
    parts = partition(graph, hazards)
    parts = parts if options.inductor else worth_compiling(graph, parts, options.imagines_gpu)
    visible = {*graph.find_nodes(op="placeholder"), *effects.owners(graph.output_node().all_input_nodes)}
    pieces = [_piece(part, hazards, visible) for part in parts]
    replaced: dict[Node, Node] = {}
    for part, piece in zip(parts, pieces, strict=True):
        replaced |= _replace(part, piece, [replaced.get(value, value) for value in part.inputs])
    taken = {node for part in parts for node in part.nodes}
    for node, restore in reversed(undo.items()):
        if node not in taken:
            restore()


def _piece(part: Part, hazards: Hazards, visible: set[Node]) -> Piece:
    def is_exposed(value: Node) -> bool:
        is_copy = value.target is operator.getitem and value.all_input_nodes[0].target is weights.attach
        if is_copy and example_value(value).dim() == 1:  # A bias is prepared only to cast it.
            return False
        return hazards.may_write(part.nodes[-1], None, [value]) or not visible.isdisjoint(effects.owners([value]))

    exposed = frozenset(place for place, value in enumerate((*part.inputs, *part.outputs)) if is_exposed(value))
    sizes = [size for value in part.inputs for size in getattr(example_value(value), "shape", [example_value(value)])]
    body = GraphModule({}, part.graph())
    return Piece(body.forward, body.code, exposed, all(type(size) is int for size in sizes))


def _replace(part: Part, piece: Piece, inputs: list[Node]) -> dict[Node, Node]:
    """Returns the nodes that have the outputs now."""
    graph, after = part.nodes[0].graph, part.nodes[-1].next
    with graph.inserting_before(after):
        call = graph.call_function(piece, tuple(inputs))
        items: dict[Any, Node] = {
            out: graph.call_function(operator.getitem, (call, index)) for index, out in enumerate(part.outputs)
        }
    call.meta["piece"], call.meta["replaces"] = piece, part.computing
    set_example_value(call, tuple(map(example_value, part.outputs)))
    for out, item in items.items():
        set_example_value(item, example_value(out))
        out.replace_all_uses_with(item)
    for node in reversed(part.nodes):
        if node.users:  # A view that is used outside too.
            item.append(node)
        else:
            graph.erase_node(node)
    return items
