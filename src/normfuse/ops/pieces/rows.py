"""Lets one plan serve any number of rows: the first size of some of a piece's arguments."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from normfuse.runtime.compat import symbols

_SIZES = (torch.ops.aten.sym_size.int, torch.ops.aten.sym_numel.default)


class Unsuitable(Exception):
    """Compiled, this piece could not behave as it does in eager. The message says why."""


class Rows:
    """Graphs for any number of rows take that number first."""

    def __init__(self, tensors: Sequence[Tensor], places: Sequence[int]) -> None:
        self.place = places[0]
        self._symbol, self._mode = symbols.new_size(len(tensors[self.place]))
        self._guards: Any = None
        with self._mode:
            shapes = [(self._symbol, *t.shape[1:]) if i in places else t.shape for i, t in enumerate(tensors)]
            self.examples = [
                torch.empty_strided(shape, t.stride(), dtype=t.dtype, device=t.device, requires_grad=t.requires_grad)
                for shape, t in zip(shapes, tensors, strict=True)
            ]
            """Fake tensors for the arguments."""

    def leading(self) -> list[Any]:
        return [self._symbol]

    def take_as_argument(self, graph: Graph) -> Node:
        """So that backward needs no tensor for its size alone."""
        with graph.inserting_before(next(iter(graph.nodes))):
            rows = graph.placeholder("rows")
        for node in list(graph.nodes):
            if node.target in _SIZES:
                with graph.inserting_before(node):
                    node.replace_all_uses_with(self.spelled(node.meta["val"], rows))
                graph.erase_node(node)
        return rows

    def spelled(self, size: Any, rows: Node) -> Any:
        """A size, as an argument of a node in the graph of `rows`."""
        constant, factor = symbols.as_integer(size), symbols.as_integer(size // self._symbol)
        if constant is not None:
            return constant
        if factor is None or symbols.as_integer(size - factor * self._symbol) != 0:
            raise Unsuitable("a size in it is no multiple of its rows")
        return rows if factor == 1 else rows.graph.call_function(operator.mul, (rows, factor))

    def admits(self, count: int) -> bool:
        """Whether what tracing and compiling assumed holds, such as that offsets have 32 bits. Ask only after those."""
        self._guards = self._guards or symbols.guards_on(self._symbol)
        return count > 1 and self._guards(count)
