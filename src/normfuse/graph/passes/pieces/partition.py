"""Finds the groups of nodes that can run as one piece, in the place of their last node."""

import dataclasses
import functools

from torch.fx import Graph, Node, map_arg

from normfuse.graph.ir import effects
from normfuse.graph.ir.hazards import Hazards
from normfuse.graph.ir.operators import CATS
from normfuse.graph.ir.reach import outputs_reached
from normfuse.graph.passes.pieces import members

MOST_NODES = 64
"""Inductor's time grows faster than a graph."""


class Part:
    """Views are not results of a piece: they are repeated inside it, and stay outside for any users there."""

    def __init__(self, nodes: list[Node]) -> None:
        self.nodes = nodes
        self.computing = list(filter(members.computes, nodes))
        inside, staying = set(nodes), set()
        for node in reversed(nodes):
            if node not in self.computing and any(user not in inside or user in staying for user in node.users):
                staying.add(node)
        self.outputs = [n for n in self.computing if any(u not in inside or u in staying for u in n.users)]
        needed = set(self.outputs)
        for node in reversed(nodes):
            needed.update(node.all_input_nodes if node in needed else ())
        self.body = [node for node in nodes if node in needed]
        self.inputs = list(dict.fromkeys(v for node in self.body for v in node.all_input_nodes if v not in inside))

    def graph(self) -> Graph:
        """With names that depend only on what it computes."""
        graph = Graph()
        copies = {value: graph.placeholder(f"input_{index}") for index, value in enumerate(self.inputs)}
        for node in self.body:
            args, kwargs = map_arg((node.args, node.kwargs), copies.__getitem__)
            copies[node] = graph.create_node(node.op, node.target, args, kwargs)
        graph.output(tuple(map(copies.__getitem__, self.outputs)))
        return graph


@dataclasses.dataclass(eq=False)
class _Group:
    nodes: list[Node]
    reach: frozenset[Node]
    is_open: bool = True
    """Until something outside uses one of its values, it can wait for more nodes."""


def partition(graph: Graph, hazards: Hazards) -> list[Part]:
    reach, group_of = outputs_reached(graph), {}  # type: ignore[var-annotated]
    rounded: set[Node] = set()

    def can_join(group: _Group, node: Node) -> bool:
        if not group.is_open or (group.reach and group.reach != reach[node]):
            return False
        if not _only_moves(node) and any(group_of.get(v) is group and v in rounded for v in node.all_input_nodes):
            return False
        return all(hazards.can_wait(member, node, member.all_input_nodes) for member in group.nodes)

    for node in graph.nodes:
        groups = list(dict.fromkeys(group_of[value] for value in node.all_input_nodes if value in group_of))
        is_member = members.computes(node) or members.views(node)
        if is_member and (members.rounds(node) or (_only_moves(node) and not rounded.isdisjoint(node.all_input_nodes))):
            rounded.add(node)
        joined = list(filter(functools.partial(can_join, node=node), groups)) if is_member else []
        nodes = sorted([node, *(member for group in joined for member in group.nodes)])
        nodes = nodes if len(nodes) <= MOST_NODES else [node]
        for group in groups:
            group.is_open = False
        if is_member and all(value in nodes or not _is_sequence(value) for value in node.all_input_nodes):
            group_of |= dict.fromkeys(nodes, _Group(nodes, reach[node]))
    parts = (Part(group.nodes) for group in dict.fromkeys(group_of.values()))
    return sorted((part for part in parts if part.outputs), key=lambda part: part.nodes[-1])


def _only_moves(node: Node) -> bool:
    return node.target in CATS or effects.name(node) == "pad" or members.views(node)


def _is_sequence(value: Node) -> bool:
    return members.views(value) and not effects.is_tensor(value)
