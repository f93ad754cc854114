"""What the passes along rows ask of a graph's values, and the small nodes that they add."""

from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from normfuse.graph.ir import effects
from normfuse.graph.ir.fusion import Fusion, fusions
from normfuse.graph.ir.hazards import Hazards
from normfuse.graph.ir.operators import Is, those
from normfuse.graph.passes.layout import examples, precision
from normfuse.runtime.compat.fx import example_value

FEWEST_ROWS = 8
"""Of a sample that has factors of its own. With fewer, their gradients' sums would outweigh the input."""
SMALLEST = 1 << 18
"""In elements. A smaller chain with no norm does not repay its compilation."""


def row_fusions(graph: Graph) -> list[Fusion]:
    return [fusion for fusion in fusions(graph) if fusion.spec.norm.row.is_trailing]


def dtype(node: Node) -> torch.dtype:
    return example_value(node).dtype


def width(node: Node) -> int:
    """Of its last dimension, or 0 if that may vary."""
    size, hint = example_value(node).shape[-1], examples.shape(node)[-1]
    return hint if statically_known_true(size == hint) else 0


def has_rows(value: Any) -> bool:
    return examples.is_floating(value) and len(examples.shape(value)) > 0 and width(value) > 1


def are_dense_rows(value: Any) -> bool:
    if not has_rows(value):
        return False
    shape, strides, step = examples.shape(value), examples.strides(value), 1
    for size, stride in reversed(list(zip(shape, strides, strict=True))):
        if size > 1 and stride != step:
            return False
        step *= size
    return True


def go_together(*values: Any) -> bool:
    """Whether one kernel can compute with all of them."""
    if not all(map(examples.is_floating, values)):
        return False
    return len({(example_value(value).device, dtype(value) == torch.float64) for value in values}) == 1


def cast_from(node: Any) -> Node | None:
    """What `node` casts to a floating-point dtype, which may be its own."""
    is_cast = isinstance(node, Node) and effects.is_call(node) and node.target in those(Is.CAST)
    plain = is_cast and node.args and not {"copy", "memory_format"} & node.kwargs.keys() and len(node.args) <= 2
    return node.args[0] if plain and go_together(node, node.args[0]) else None


def only_user(node: Node) -> Node | None:
    readers = precision.readers(node)
    return readers[0] if len(readers) == 1 and effects.is_call(readers[0]) else None


def spread(value: Any, like: Node, order: tuple[int, ...] | None = None) -> str | None:
    """How `value` broadcasts against the rows of `like`, permuted by `order`: "channel", "sample" or "both"."""
    rank = len(examples.shape(like))
    if not go_together(value, like) or len(examples.shape(value)) > rank:
        return None
    padded = (1,) * (rank - len(examples.shape(value))) + examples.shape(value)
    own, whole = ([sizes[dim] for dim in order or range(rank)] for sizes in (padded, examples.shape(like)))
    if own == [*[1] * (rank - 1), whole[-1]]:
        return "channel"
    if rank < 3 or own[:-1] != [whole[0], *[1] * (rank - 2)]:
        return None
    if own[-1] == 1:
        return "sample"
    return "both" if own[-1] == whole[-1] and examples.numel(like) >= FEWEST_ROWS * examples.numel(value) else None


def as_operand(value: Node, kind: str, before: Node) -> Node:
    """A value for which `spread` gave `kind`, in the shape that a chain takes."""
    if len(examples.shape(value)) == 1:
        return value
    sizes = (-1, examples.numel(value) // examples.shape(value)[0]) if kind == "both" else (-1,)
    return add_node(before, "reshape", value, sizes)


def add_node(before: Node, target: Any, *arguments: Any, **named: Any) -> Node:
    with before.graph.inserting_before(before):
        kind = "call_method" if isinstance(target, str) else "call_function"
        node = before.graph.create_node(kind, target, arguments, named)
    examples.run_again(node)
    return node


class Exposure:
    """Which values may change between forward and backward, so that a chain may save them only if eager does."""

    def __init__(self, graph: Graph, hazards: Hazards) -> None:
        self.returned, self._hazards = effects.owners(graph.output_node().all_input_nodes), hazards

    def __call__(self, value: Node, after: Node) -> bool:
        is_visible = any(owner.op == "placeholder" or owner in self.returned for owner in effects.owners([value]))
        return is_visible or self._hazards.may_write(after, None, [value])

    def may_skip(self, view: Node, user: Node) -> bool:
        """Whether `user` may read a view's base in its place. The caller can hook a view that is returned."""
        return view not in self.returned and not self._hazards.has_barrier(view, user)
