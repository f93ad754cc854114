"""What lies between two nodes that would stop one from moving to the other, found without walking the graph."""

import bisect
import collections
from collections.abc import Iterable
from typing import Any

from torch.fx import Graph, Node

from normfuse.graph.ir import effects
from normfuse.graph.ir.fusion import fusion_at
from normfuse.runtime.compat.fx import is_buffer, is_erased


class Hazards:
    """An index of one graph. It stays right while a pass erases nodes and calls `same_memory` for their successors."""

    def __init__(self, graph: Graph) -> None:
        self._groups: dict[Any, _Group] = collections.defaultdict(_Group)
        storages: dict[int, Node] = {}
        for node in graph.nodes:
            self._groups[node].members.append(node)
            self._groups[node].has_argument = node.op == "placeholder" and not is_buffer(node)
            for base in effects.bases(node):
                self.same_memory(node, base)
            if (storage := effects.input_storage(node)) is not None:
                self.same_memory(node, storages.setdefault(storage, node))
        self._barriers = list(filter(effects.is_barrier, graph.nodes))
        self._collectives = [node for node in graph.nodes if _may_communicate(node)]
        # Dynamo does not guard against inputs that are views of each other only in a later call.
        self._argument_writers: list[Node] = []
        for node in graph.nodes:
            statistics = filter(effects.is_tensor, fusion.writes()) if (fusion := fusion_at(node)) else ()
            for group in {self._groups[written] for written in (*effects.written(node), *statistics)}:
                group.writers.append(node)
                if group.has_argument and effects.overwritten(node):
                    self._argument_writers.append(node)

    def same_memory(self, one: Node, other: Node) -> None:
        small, large = sorted((self._groups[one], self._groups[other]), key=lambda group: len(group.members))
        if small is not large:
            self._groups.update(dict.fromkeys((one, other, *small.members), large))
            large.members += small.members
            large.has_argument |= small.has_argument
            for writer in small.writers:
                bisect.insort(large.writers, writer)

    def has_barrier(self, first: Node, last: Node) -> bool:
        return _any_between(self._barriers, first, last)

    def has_collective(self, first: Node, last: Node) -> bool:
        return _any_between(self._collectives, first, last)

    def may_write(self, first: Node, last: Node | None, values: Iterable[Any], ignoring: Any = None) -> bool:
        """With no `last`, up to the graph's end."""
        groups = [self._groups[value] for value in values if effects.is_tensor(value)]
        writers = [group.writers for group in groups] + [self._argument_writers] * any(g.has_argument for g in groups)
        return any(_any_between(nodes, first, last, ignoring) for nodes in writers)

    def may_touch(self, first: Node, last: Node, values: Iterable[Any]) -> bool:
        members = (member for value in values if effects.is_tensor(value) for member in self._groups[value].members)
        return any(first < user < last for member in members for user in member.users)

    def can_wait(self, node: Node, until: Node, reads: Iterable[Any], updates: Iterable[Any] = ()) -> bool:
        """Whether `node` would do the same if it ran just before `until`."""
        crossed = (node, until)
        return not (self.has_barrier(*crossed) or self.may_write(*crossed, reads) or self.may_touch(*crossed, updates))


class _Group:
    """Nodes whose values may share memory."""

    def __init__(self) -> None:
        self.members: list[Node] = []
        self.writers: list[Node] = []
        self.has_argument = False


def _may_communicate(node: Node) -> bool:
    fusion = fusion_at(node)
    return fusion.spec.norm.synchronized if fusion else effects.is_call(node) and not effects.is_known(node)


def _any_between(ordered: list[Node], first: Node, last: Node | None, ignoring: Any = None) -> bool:
    for index in range(bisect.bisect_right(ordered, first), len(ordered)):
        node = ordered[index]
        if last is not None and node >= last:
            break
        if node is not ignoring and not is_erased(node):
            return True
    return False
