"""Finds frozen batch norm by its arithmetic: `x * scale + shift`, with both computed from four constant vectors.

scale = weight * rsqrt(variance + eps)        shift = bias - mean * scale
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Graph, Node

from normfuse.graph.ir import effects
from normfuse.graph.ir.fusion import Fusion
from normfuse.graph.ir.hazards import Hazards
from normfuse.graph.ir.matching import arguments_of, either_way, erase_unused
from normfuse.graph.ir.operators import ADD, DIV, MUL, RSQRT, SQRT, SUB, targets
from normfuse.graph.passes.layout import examples
from normfuse.ops.chain.norms import Norm
from normfuse.ops.chain.operands import Operands
from normfuse.ops.chain.spec import ChainSpec
from normfuse.runtime.compat.fx import example_value
from normfuse.runtime.plans import accumulator
from normfuse.runtime.python import closure

_RESHAPING = targets("reshape view unsqueeze to float half type_as")


def find_frozen_norms(graph: Graph) -> None:
    hazards = Hazards(graph)
    for node in graph.nodes:
        t = next(_readings(node), None)
        if t is None:
            continue
        leaves = (t.x, t.weight, t.bias, t.running_mean, t.running_var)
        inner = _between(node, set(leaves))
        if hazards.can_wait(min(inner), node, [*leaves, *inner]):
            norm = Norm("frozen_batch", False, float32_out=example_value(node).dtype != example_value(t.x).dtype)
            node.op = "call_function"
            Fusion.put(node, ChainSpec(norm, replaces_eager=True, keeps_order=True), t)
            erase_unused(inner)


def _readings(node: Node) -> Iterator[Operands]:
    for product, shift in either_way(node, ADD)[:1]:
        for x, scale in either_way(product, MUL)[:1]:
            if not (examples.is_floating(x) and len(product.users) == 1 and _spans_channels(x, scale, shift)):
                continue
            bias, moved = arguments_of(_bare(shift), SUB, 2) or (None, None)
            means = [mean for mean, same in either_way(_bare(moved), MUL) if _bare(same) is _bare(scale)]
            for weight, variance, eps in _scalings(_bare(scale)) if means else ():
                weight, bias, mean, variance = vectors = [_bare(v) for v in (weight, bias, means[0], variance)]
                fits = example_value(node).dtype in (example_value(x).dtype, torch.float32)
                if fits and all(_is_constant(vector, x) for vector in vectors):
                    yield Operands(x, weight=weight, bias=bias, running_mean=mean, running_var=variance, eps=eps)


def _scalings(scale: Any) -> Iterator[tuple[Any, Any, float]]:
    """Ways to read it as a weight, a variance and eps."""
    forms = [(*pair, RSQRT) for pair in either_way(scale, MUL)] + [(*p, SQRT) for p in either_way(scale, DIV)[:1]]
    for weight, root, kind in forms:
        for total in arguments_of(_bare(root), kind, 1) or ():
            variance, eps = arguments_of(_bare(total), ADD, 2) or (total, 0)
            if type(eps) in (int, float) and eps >= 0:
                yield weight, variance, float(eps)


def _bare(value: Any) -> Any:
    """A vector before it was reshaped or cast."""
    while isinstance(value, Node) and effects.is_call(value) and examples.is_floating(value):
        source = value.args[0] if value.args else None
        reshapes = value.target in _RESHAPING or effects.name(value) == "getitem"
        if not (reshapes and examples.is_floating(source) and examples.numel(source) == examples.numel(value)):  # type: ignore[arg-type]
            break
        if effects.name(value) == "getitem" and not _only_adds_dimensions(value):
            break
        value = source
    return value


def _only_adds_dimensions(item: Node) -> bool:
    return all(one in (None, Ellipsis, slice(None)) for one in effects.indices(item))


def _spans_channels(x: Node, *values: Any) -> bool:
    """Whether each broadcasts along all of the dimensions of `x` but its channels."""
    sizes = example_value(x).shape
    if len(sizes) < 2 or type(sizes[1]) is not int or not all(map(examples.is_floating, values)):
        return False
    wanted = (sizes[1], *[1] * (len(sizes) - 2))
    return all(examples.shape(value) in (wanted, (1, *wanted)) for value in values)


def _is_constant(vector: Any, x: Node) -> bool:
    if not examples.is_floating(vector) or vector.op != "placeholder":
        return False
    value, like = example_value(vector), example_value(x)
    alike = value.device == like.device and value.dtype in (like.dtype, accumulator(like.dtype))
    return alike and examples.shape(vector) == examples.shape(x)[1:2] and not value.requires_grad


def _between(node: Node, leaves: set[Node]) -> set[Node]:
    """The vectors from which `node` is computed, and its product. A reshape's sizes are left out."""

    def sources(user: Node) -> list[Node]:
        given = user.all_input_nodes[:1] if user.target in _RESHAPING else user.all_input_nodes
        return [value for value in given if value not in leaves and effects.is_tensor(value) and effects.is_call(value)]

    return closure(sources(node), sources)
