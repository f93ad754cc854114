"""Finds L2 normalizations, with the gated blend that may feed them, and soft margin losses."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Graph, Node

from normfuse.graph.ir import effects
from normfuse.graph.ir.hazards import Hazards
from normfuse.graph.ir.matching import arguments_of, either_way, over_root, squared
from normfuse.graph.ir.operators import ADD, DIV, MUL, SUB, targets
from normfuse.graph.passes.layout.examples import is_floating
from normfuse.ops.small.leaky_relu import leaky_relu
from normfuse.ops.small.normalize import normalize
from normfuse.ops.small.soft_margin import soft_margin
from normfuse.ops.small.soft_margin.plan import REDUCTIONS
from normfuse.runtime.compat.fx import example_value

# A model's own calls of these stay whole in the graph. Traced into, they would be their PyTorch references.
torch.compiler.allow_in_graph([leaky_relu.leaky_relu, normalize.blend_normalize, soft_margin.loss])

_SUM, _LERP, _CLAMP = map(targets, ("sum", "lerp", "clamp clamp_min clip"))
_NORM = targets("norm") | {torch.linalg.norm, torch.linalg.vector_norm}


@dataclass
class Match:
    """`target(*arguments)` can take the place of `nodes`, of which the first is the result."""

    target: Any
    arguments: tuple[Any, ...]
    nodes: list[Node]
    ops: tuple[str, ...]


def replace_small_ops(graph: Graph) -> None:
    hazards = Hazards(graph)
    for node in list(graph.nodes):
        if match := _match(node, hazards):
            node.op, node.target, node.args, node.kwargs = "call_function", match.target, match.arguments, {}
            node.meta["small operator"] = match.ops
            for inner in sorted(set(match.nodes) - {node}, reverse=True):
                graph.erase_node(inner)


def _match(node: Node, hazards: Hazards) -> Match | None:
    """The longest match that ends at `node`."""
    if node.op == "call_function" and node.target is F.soft_margin_loss:
        return _soft_margin(node, *node.args, **node.kwargs)
    if node.target is soft_margin.loss:
        return Match(node.target, node.args, [node], ("soft_margin_loss",))
    if node.target is normalize.blend_normalize:
        return Match(node.target, node.args, [node], ("normalize",) if node.args[1] is None else ("blend", "normalize"))
    for v, dim, eps, clamp, nodes in _normalizations(node):
        if not (is_floating(v) and type(dim) is int and type(eps) in (int, float) and example_value(v).dim()):
            continue
        rest = (dim, eps, clamp, example_value(node).dtype)
        for a, b, gate, more in _blends(v):
            if (
                is_floating(a)
                and is_floating(b)
                and _is_gate(gate, a)
                and _can_replace([*nodes, *more], (a, b, gate), hazards)
            ):
                return Match(normalize.blend_normalize, (a, b, gate, *rest), [*nodes, *more], ("blend", "normalize"))
        if _can_replace(nodes, [v], hazards):
            return Match(normalize.blend_normalize, (v, None, None, *rest), nodes, ("normalize",))
    return None


def _soft_margin(
    node: Node, input: Any, target: Any, size_average: Any = None, reduce: Any = None, reduction: Any = "mean"
) -> Match | None:
    if (size_average, reduce) != (None, None) or reduction not in REDUCTIONS:
        return None
    if not (is_floating(input) and is_floating(target)) or not effects.same_shape(input, target):
        return None
    return Match(soft_margin.loss, (input, target, reduction), [node], ("soft_margin_loss",))


def _is_gate(gate: Any, a: Node) -> bool:
    return type(gate) in (int, float) or (is_floating(gate) and example_value(gate).device == example_value(a).device)


def _normalizations(node: Node) -> Iterator[tuple[Any, Any, Any, bool, list[Node]]]:
    """Ways to read `node` as a normalization: its input, dim and eps, whether eps clamps, and the nodes."""

    def library(input: Any, p: Any = 2, dim: Any = 1, eps: Any = 1e-12, out: Any = None) -> list[Any]:
        return [(input, dim, eps, True, [node])] if p == 2 and out is None else []

    if node.op == "call_function" and node.target is F.normalize:
        yield from library(*node.args, **node.kwargs)
    for v, length in either_way(node, DIV)[:1]:
        eps, clamped = _floor(length)
        nodes = [node, length] if clamped is length else [node, length, clamped]
        if (found := _kept_norm(clamped)) and found[0] is v:
            yield v, found[1], eps, True, nodes
    for v, total, eps, between in over_root(node):
        if isinstance(total, Node) and effects.is_call(total) and total.target in _SUM:
            square, dim = _kept_sum(*total.args, **total.kwargs)
            if squared(square) is v:
                yield v, dim, eps, False, [node, *between, total, square]


def _floor(node: Any) -> tuple[Any, Any]:
    """The lower bound that `node` puts on a value, and that value. A bound of zero, if it is no such call."""

    def read(input: Any, min: Any = None, max: Any = None, **others: Any) -> tuple[Any, Any]:
        return (min, input) if max is None and not others else (0.0, node)

    clamps = isinstance(node, Node) and effects.is_call(node) and node.target in _CLAMP
    return read(*node.args, **node.kwargs) if clamps else (0.0, node)


def _kept_norm(node: Any) -> tuple[Any, Any] | None:
    """The operand and the dimension of an L2 norm that keeps it."""

    def read(input: Any = None, p: Any = 2, dim: Any = None, keepdim: Any = False, ord: Any = 2, **others: Any) -> Any:
        return _kept_sum(input, dim, keepdim, **others) if p in (2, "fro", None) and ord in (2, None) else None

    is_norm = isinstance(node, Node) and effects.is_call(node) and node.target in _NORM and len(node.args) <= 4
    return read(*node.args, **node.kwargs) if is_norm else None


def _kept_sum(input: Any = None, dim: Any = None, keepdim: Any = False, **others: Any) -> tuple[Any, Any]:
    """The operand and the dimension of a sum that keeps it."""
    if keepdim is not True or others:
        return None, None
    return input, dim[0] if isinstance(dim, tuple | list) and len(dim) == 1 else dim


def _blends(v: Node) -> Iterator[tuple[Any, Any, Any, list[Node]]]:
    """Ways to read `v` as `gate * a + (1 - gate) * b`: a, b, the gate, and the nodes."""
    if arguments := arguments_of(v, _LERP, 3):
        start, end, weight = arguments
        yield end, start, weight, [v]
    for first, second in either_way(v, ADD):
        for gate, a in either_way(first, MUL):
            for complement, b in either_way(second, MUL):
                if arguments_of(complement, SUB, 2) == (1, gate):
                    # Other blends may share the complement. It then stays.
                    yield a, b, gate, [v, first, second, *([complement] * (len(complement.users) == 1))]


def _can_replace(nodes: list[Node], inputs: Any, hazards: Hazards) -> bool:
    """Whether the intermediates are ours alone, and the inputs still hold their values where the result is made."""
    result, inside = nodes[0], set(nodes)
    if inside & set(inputs) or any(node.users.keys() - inside for node in nodes[1:]):
        return False
    # A shared `1 - gate` was computed earlier than any of our nodes, and must not have changed either.
    read = {value for node in nodes for value in node.all_input_nodes} - inside
    return hazards.can_wait(min([*nodes, *(read - set(inputs))]), result, read)
