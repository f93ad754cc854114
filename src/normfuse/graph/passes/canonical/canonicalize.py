"""Brings a graph to one form before anything is matched: a node for each value, and a `Fusion` for each norm."""

from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from normfuse.graph.ir import effects
from normfuse.graph.ir.fusion import Fusion
from normfuse.graph.ir.operators import Is, those
from normfuse.graph.passes.layout import examples
from normfuse.ops.chain.norms import NORMS
from normfuse.ops.chain.operands import Operands
from normfuse.ops.chain.spec import ChainSpec, from_literal
from normfuse.runtime import tracing
from normfuse.runtime.compat.fx import example_value, is_usage_log

_BROADCASTING = those(Is.ELEMENTWISE, Is.ALIASING)
_SPELLINGS = {f: read for row in NORMS.values() if not row.is_trailing for f, read in row.spellings.items()}


def name_each_value(graph: Graph) -> None:
    """After `x.relu_()`, makes later readers of `x` read that node's result, so that a node stands for one value."""
    for node in graph.nodes:
        base = effects.overwritten(node)
        if is_usage_log(node.target) and not node.users:  # It would count as an unknown effect.
            graph.erase_node(node)
        elif base is not None and base.op != "placeholder":
            for user in [user for user in base.users if user > node]:
                user.replace_input_with(base, node)


def mark_unsure_strides(graph: Graph) -> None:
    """One channel or pixel is in both formats, and an example may be in another than the real tensor.

    An operator that gives it more, such as a convolution, then has the wrong example, and so has all that follows.
    """
    for node in graph.nodes:
        inputs = node.all_input_nodes
        enlarges = effects.is_tensor(node) and node.target not in _BROADCASTING and _has_two_layouts(node)
        follows = any(value.meta.get(effects.UNSURE_STRIDES) for value in inputs)
        node.meta[effects.UNSURE_STRIDES] = follows or (enlarges and any(map(_is_in_both_formats, inputs)))


def _is_in_both_formats(node: Node) -> bool:
    return node.op != "placeholder" and examples.has_channels_inside(node) and not _has_two_layouts(node)


def _has_two_layouts(node: Node) -> bool:
    return len(sizes := examples.shape(node)) > 2 and examples.has_two_layouts(sizes)


def find_norms(graph: Graph) -> None:
    for node in graph.nodes:
        if node.target is tracing.call:
            _read_own_call(node, *node.args)
        elif node.target in _SPELLINGS:
            norm, t = _SPELLINGS[node.target](*node.args, **node.kwargs)
            if isinstance(norm.training, Node) or type(norm.groups) is not int:
                continue
            widens = example_value(node).dtype != example_value(t.x).dtype
            spec = ChainSpec(norm._replace(training=bool(norm.training), float32_out=widens), replaces_eager=True)
            t = t._replace(counter=_take_counter(node)) if norm.row.counts_batches else t
            Fusion.put(node, spec, t)


def _take_counter(norm: Node) -> Node | None:
    """Erases the increment of `num_batches_tracked` just before a norm, and returns that counter."""
    before = norm.prev
    while before.target == "item":  # A momentum or eps that has changed between calls.
        before = before.prev
    if before.target != "add_" or before.users or before.kwargs or before.args[1:] != (1,):
        return None
    [counter] = before.all_input_nodes
    if counter.op != "placeholder" or (example_value(counter).dtype, example_value(counter).dim()) != (torch.int64, 0):
        return None
    norm.graph.erase_node(before)
    return counter


def _read_own_call(node: Node, name: Any, *arguments: Any) -> None:
    """A call of one of normfuse's functions, which Dynamo kept whole."""
    spec, *operands = arguments
    varying: list[Node] = []
    map_arg(spec, varying.append)
    if name == "chain" and not varying:
        Fusion.put(node, from_literal(spec), *map(Operands._make, operands))
    else:
        node.target, node.args = tracing.OPERATORS[name], arguments
