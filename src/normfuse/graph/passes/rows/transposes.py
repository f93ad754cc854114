"""Copies transposed tokens into rows with our kernel, where PyTorch would copy or add them element by element."""

from typing import Any

import torch.nn.functional as F
from torch.fx import Graph, Node

from normfuse.graph.ir import effects
from normfuse.graph.ir.hazards import Hazards
from normfuse.graph.ir.matching import arguments_of
from normfuse.graph.ir.operators import ADD, targets
from normfuse.graph.passes.layout import examples
from normfuse.graph.passes.rows import values
from normfuse.ops.layout.form import strides_of
from normfuse.runtime.compat.fx import example_value

_VIEWS = targets("view transpose permute")


def copy_transposed(graph: Graph) -> None:
    """A transposed stream, as after a convolution, goes on in rows until something that reads it could tell."""
    copies, unseen = dict[Any, Node](), set[Node]()
    for node in [node for node in reversed(graph.nodes) if _is_transposed_sum(node)]:
        if all(user in unseen or _reads(user, node) for user in node.users):
            unseen.add(node)
        elif _ends_a_stream(node):
            users, back = list(node.users), examples.converted(node, node.next, True)
            for user in users:
                user.replace_input_with(node, back)
            unseen.add(node)
    hazards = Hazards(graph)
    for node in list(graph.nodes):
        if node in unseen:
            examples.restyle(node, example_value(node), False)
        for x in filter(_is_transposed, _wanted_in_rows(node)) if values.are_dense_rows(node) else ():
            key = x, values.dtype(node if node.target is F.linear else x)
            if key not in copies or not hazards.can_wait(copies[key], node, [x]):
                copies[key] = examples.converted(x, node, False, key[1])
            node.replace_input_with(x, copies[key])


def _is_transposed_sum(node: Node) -> bool:
    return bool(_terms(node)) and _is_transposed(node)


def _ends_a_stream(node: Node) -> bool:
    """Whether one copy back to eager's strides would let this sum and the one before it run in rows.

    Those strides must be certain, as an argument's are. A sum has those of its first term.
    """
    before = first = _terms(node)[0]
    if not (_is_transposed_sum(before) and all(user is node or _reads(user, before) for user in before.users)):
        return False
    while _is_transposed_sum(first) and _is_transposed(_terms(first)[0]):
        first = _terms(first)[0]
    while effects.is_call(first) and first.target in _VIEWS and first.args:
        first = first.all_input_nodes[0]
    return first.op == "placeholder"


def _terms(node: Node) -> list[Node]:
    terms = arguments_of(node, ADD, 2) or ()
    are_alike = all(values.has_rows(term) and effects.same_shape(term, node) for term in terms)
    return list(dict.fromkeys(terms)) if are_alike else []


def _reads(node: Node, x: Any) -> bool:
    """Whether it is a layer norm or a Linear of `x`. Their results are contiguous for any input."""
    return node.target in (F.layer_norm, F.linear) and node.args[:1] == (x,) and values.are_dense_rows(node)


def _wanted_in_rows(node: Node) -> list[Any]:
    if not node.args or not _reads(node, node.args[0]):
        return _terms(node)
    # For a weight with no gradient, PyTorch multiplies each sample as it lies.
    is_copied = node.target is F.layer_norm or example_value(effects.argument(node, 1, "weight")).requires_grad
    return [node.args[0]] * is_copied


def _is_transposed(value: Any) -> bool:
    if not examples.is_floating(value) or len(shape := examples.shape(value)) != 3 or min(shape[1:]) < 2:
        return False
    return examples.strides(value) == strides_of(shape, True) and examples.numel(value) >= 4 * values.SMALLEST
