"""Turns each layer norm and RMS norm into a chain, with the casts, factors, shifts and activation after it."""

import dataclasses
import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from normfuse.graph.ir import effects
from normfuse.graph.ir.fusion import Fusion
from normfuse.graph.ir.hazards import Hazards
from normfuse.graph.ir.matching import either_way, erase_unused
from normfuse.graph.ir.operators import ADD, MUL
from normfuse.graph.passes.chain import results
from normfuse.graph.passes.layout import examples
from normfuse.graph.passes.rows import orders, spelled, values
from normfuse.ops import activations
from normfuse.ops.chain.norms import NORMS, Norm
from normfuse.ops.chain.operands import Operands
from normfuse.ops.chain.spec import ChainSpec
from normfuse.ops.shared.registered import dtype_name
from normfuse.runtime.compat.fx import example_value, is_erased
from normfuse.runtime.plans import accumulator

_SPELLINGS = {function: read for row in NORMS.values() if row.is_trailing for function, read in row.spellings.items()}


@dataclasses.dataclass
class _Match:
    norm: Norm
    t: Operands
    nodes: list[Node]
    """The result is last."""
    is_saved: bool
    """Whether eager's backward needs `t.x` itself."""
    order: orders.Order = None
    steps: list[tuple[Any, Node, str]] = dataclasses.field(default_factory=list)
    """The factors and shifts: an operator, a value and how that broadcasts."""
    activation: str | None = None


def find_row_norms(graph: Graph) -> None:
    hazards = Hazards(graph)
    is_exposed = values.Exposure(graph, hazards)
    for node in list(graph.nodes):
        if (
            effects.is_call(node)
            and not is_erased(node)
            and (match := _called(node, hazards) or _spelled(node, hazards))
        ):
            while _extend(match, hazards):
                pass
            _replace(match, is_exposed)


def narrow_rows(graph: Graph) -> None:
    results.narrow(graph, values.row_fusions(graph))


def fork_rows(graph: Graph) -> None:
    results.fork(graph, values.row_fusions(graph))


def fork_sums(graph: Graph) -> None:
    """A float32 stream with no norm after it, which a convolution reads in half precision."""
    results.fork(graph, [fusion for fusion in values.row_fusions(graph) if fusion.spec.norm.kind == "no"])


def _called(node: Node, hazards: Hazards) -> _Match | None:
    if node.target not in _SPELLINGS or not values.are_dense_rows(node):
        return None
    shape: Any = effects.argument(node, 1, "normalized_shape")
    norm, t = _SPELLINGS[node.target](*node.args, **node.kwargs)
    given = [value for value in (t.weight, t.bias) if value is not None]
    if not isinstance(shape, tuple | list) or len(shape) != 1 or not values.go_together(t.x, *given):
        return None
    own, is_layer = values.dtype(t.x), norm.kind == "layer"
    is_cast = values.dtype(node) != own
    is_mixed = any(values.dtype(value) != own for value in given)
    # A GPU's layer norm refuses such a mixture. And only layer norm's result is contiguous for any input.
    if (is_mixed and is_layer and not (is_cast or example_value(node).is_cpu)) or not (
        is_layer or values.are_dense_rows(t.x)
    ):
        return None
    t = t._replace(eps=torch.finfo(accumulator(own)).eps) if t.eps is None else t
    source = spelled.widened(t.x)
    is_widened = source and source.nodes and _are_private([*source.nodes, node])
    if source and is_widened and hazards.can_wait(min(source.nodes), node, [source.x]):
        return _Match(
            norm, t._replace(x=source.x), [*source.nodes, node], not is_cast and values.dtype(source.x) == own
        )
    return _Match(norm, t, [node], not is_cast)


def _spelled(node: Node, hazards: Hazards) -> _Match | None:
    order = orders.needed_by(node)
    if not orders.lies_in_rows(node, order) or not (found := spelled.read(node, 1 if order else -1)):
        return None
    (x, is_centred, nodes), eps = found
    if not (orders.lies_in_rows(x, order) and _are_private(nodes) and hazards.can_wait(min(nodes).prev, node, [x])):
        return None
    is_saved = not is_centred and all(values.dtype(inner) == values.dtype(x) for inner in nodes)
    return _Match(Norm("layer" if is_centred else "rms", True), Operands(x, eps=eps), nodes, is_saved, order)


def _are_private(nodes: list[Node]) -> bool:
    """Whether nothing else uses the values before the last. A cast that does nothing can stay for its other users."""
    copies = (node for node in nodes[:-1] if not (x := values.cast_from(node)) or values.dtype(x) != values.dtype(node))
    return all(user in nodes for node in copies for user in node.users)


def _extend(match: _Match, hazards: Hazards) -> bool:
    """Takes the result's user, if it can. Returns whether the chain may go on."""
    y, t = match.nodes[-1], match.t
    user = next(iter(y.users)) if len(y.users) == 1 else None
    reads = [t.x, t.weight, t.bias, *(value for _, value, _ in match.steps)]
    is_next = user and effects.is_call(user) and orders.lies_in_rows(user, match.order)
    if user is None or not (is_next and hazards.can_wait(y, user, reads)):
        return False
    is_bare = t.weight is None and t.bias is None and not match.steps
    if values.cast_from(user) is y:
        rounds = values.dtype(user) not in (values.dtype(y), torch.float32)
        match.nodes.append(user)
        if rounds and is_bare and not match.norm.rounded:
            match.norm, rounds = match.norm._replace(rounded=dtype_name(values.dtype(user))), False
        return not rounds
    for function, spellings in ((operator.mul, MUL), (operator.add, ADD)):
        for own, other in either_way(user, spellings):
            if own is y and other is not y and (kind := values.spread(other, y, match.order)) in ("channel", "both"):
                match.nodes.append(user)
                match.steps.append((function, other, str(kind)))
                return True
    found = user.all_input_nodes == [y] and activations.read(user.target, user.args, user.kwargs)
    if found and user.args[:1] == (y,):
        match.nodes.append(user)
        match.activation, match.t = found[0], t._replace(slope=float(found[1]))
    return False


def _replace(match: _Match, is_exposed: values.Exposure) -> None:
    node, t, norm = match.nodes[-1], match.t, match.norm
    weight, bias = t.weight, t.bias

    def combined(function: Any, earlier: Node, value: Node) -> Node:
        """Eager neither rounds this result to half precision, nor saves `earlier` for it."""
        wide = values.add_node(node, "to", earlier, accumulator(values.dtype(earlier)), copy=True)
        return values.add_node(node, function, wide, value)

    for function, value, kind in match.steps:
        value = values.as_operand(value, kind, node)
        if function is operator.mul:
            weight = value if weight is None else combined(function, weight, value)
            bias = bias and combined(function, bias, value)
        else:
            bias = value if bias is None else combined(function, bias, value)
    x = orders.permuted(t.x, match.order, node, is_exposed)
    if example_value(node).requires_grad and not match.is_saved and is_exposed(x, node):
        x = values.add_node(node, "clone", x)
    spec = ChainSpec(
        norm._replace(float32_out=values.dtype(x).itemsize == 2 and values.dtype(node) != values.dtype(x)),
        activation=match.activation, replaces_eager=True, dtype=dtype_name(values.dtype(node)),
        modulated=any(value is not None and len(examples.shape(value)) > 1 for value in (weight, bias)),
    )  # fmt: skip
    Fusion.put(orders.place_for_chain(node, match.order), spec, t._replace(x=x, weight=weight, bias=bias))
    erase_unused(match.nodes[:-1])
