"""Reads a layer norm or an RMS norm that a model spells as arithmetic over one dimension."""

from typing import Any, NamedTuple

import torch
from torch.fx import Node

from normfuse.graph.ir import effects
from normfuse.graph.ir.matching import arguments_of, over_root, squared
from normfuse.graph.ir.operators import SUB, targets
from normfuse.graph.passes.layout import examples
from normfuse.graph.passes.rows import values

_MEAN, _VAR = targets("mean"), targets("var")


class Term(NamedTuple):
    """`x`, perhaps less its mean, and the nodes between."""

    x: Node
    is_centred: bool
    nodes: list[Node]


def read(node: Node, axis: int) -> tuple[Term, float] | None:
    """If `node` is a term over the root of its mean square plus eps: that term with all the nodes, and eps."""
    for top, variance, eps, between in over_root(node):
        term, other = _term(top, axis), _mean_square(variance, axis)
        is_alike = term and other and (term.x, term.is_centred) == (other.x, other.is_centred)
        # In float16 the squares may overflow, which is that spelling's own result.
        if term and other and is_alike and values.dtype(variance) != torch.float16 and type(eps) in (int, float):
            return term._replace(nodes=[*term.nodes, *other.nodes, *between, node]), eps
    return None


def widened(value: Any) -> Term | None:
    """Looks through casts that lose nothing."""
    nodes: list[Node] = []
    while (source := values.cast_from(value)) and values.dtype(value) in (values.dtype(source), torch.float32):
        value, nodes = source, [*nodes, value]
    return Term(value, False, nodes) if examples.is_floating(value) else None


def _term(value: Any, axis: int) -> Term | None:
    outer = widened(value)
    if outer and (parts := arguments_of(outer.x, SUB, 2)):
        whole, averaged = widened(parts[0]), widened(_reduced(parts[1], _MEAN, axis))
        if whole and averaged and whole.x is averaged.x:
            return Term(whole.x, True, [*outer.nodes, outer.x, parts[1], *whole.nodes, *averaged.nodes])
    return outer


def _mean_square(node: Any, axis: int) -> Term | None:
    if whole := widened(_reduced(node, _VAR, axis)):
        return Term(whole.x, True, [*whole.nodes, node])
    square: Any = _reduced(node, _MEAN, axis)
    term = _term(squared(square), axis)
    return term and term._replace(nodes=[*term.nodes, square, node])


def _reduced(node: Any, kinds: frozenset[Any], axis: int) -> Node | None:
    """What `node` takes the mean or the biased variance of, over the dimension `axis`, which it keeps."""

    def mean(input: Any = None, dim: Any = None, keepdim: Any = False, *more: Any, **others: Any) -> Any:
        rank = len(examples.shape(input)) if examples.is_floating(input) else 0
        is_along = rank and any(dim in (one, (one,), [one]) for one in (axis % rank, axis % rank - rank))
        return input if is_along and keepdim is True and not (more or others) else None

    def variance(
        input: Any = None, dim: Any = None, unbiased: Any = True, keepdim: Any = False, correction: Any = 1, **rest: Any
    ) -> Any:
        return mean(input, dim, keepdim, **rest) if unbiased is False or correction == 0 else None

    if not (isinstance(node, Node) and effects.is_call(node) and node.target in kinds and len(node.args) <= 4):
        return None
    return (variance if kinds is _VAR else mean)(*node.args, **node.kwargs)
