"""Lays out the operands of attention that is spelled as products.

PyTorch copies their heads element by element. And where the number of keys is no multiple of 8, as in a window of 7x7,
cuBLAS has only kernels that do the same. So keys and values get rows of zeros, and the scores as many more columns.
"""

from typing import Any

import torch.nn.functional as F
from torch.fx import Graph, Node

from normfuse.graph.ir import effects
from normfuse.graph.ir.operators import Is, targets, those
from normfuse.graph.passes.layout import examples, precision
from normfuse.graph.passes.rows import values
from normfuse.ops.layout.heads import dense, scores
from normfuse.runtime.compat.fx import example_value, set_example_value

FEWEST_PADDED = 32
"""With fewer keys, zeros would be much of the work."""
_MATMUL, _COPIES, _PERMUTES = targets("matmul"), targets("reshape contiguous flatten"), targets("transpose permute")
_SOFTMAX = targets("softmax")


def arrange_heads(graph: Graph) -> None:
    for node in list(graph.nodes):
        if not effects.is_call(node) or not node.args or node.kwargs:
            continue
        source: Any = node.args[0]
        if node.target in _MATMUL and all(map(_has_heads, (node, *node.args))):
            _arrange_product(node, *node.args)  # type: ignore[arg-type]
        elif node.target in _COPIES and _has_heads(source) and source.target in _PERMUTES:
            is_copy = example_value(node).untyped_storage() is not example_value(source).untyped_storage()
            if is_copy and source.all_input_nodes[0].target in _MATMUL and examples.strides(source)[-1] == 1:
                node.update_arg(0, _dense(source, node, returns_alike=True))


def _has_heads(value: Any) -> bool:
    if not (examples.is_floating(value) and len(examples.shape(value)) == 4):
        return False
    return examples.numel(value) >= values.SMALLEST and min(examples.shape(value)) > 1 and all(examples.strides(value))


def _arrange_product(node: Node, left: Node, right: Node) -> None:
    if values.dtype(right) != values.dtype(node) or examples.strides(left)[3] != 1:
        return
    if examples.strides(right)[2] == 1 and values.dtype(left) == values.dtype(node):
        zeros = _missing(node, node) if all(map(_is_blind, node.users)) else 0
        keys = _operand(values.add_node(node, "transpose", right, 2, 3), node, zeros)
        with node.graph.inserting_before(node):
            product = node.graph.call_function(scores, (_operand(left, node), keys))
        set_example_value(product, F.pad(example_value(node), (0, zeros)))
        kept = values.add_node(node, "narrow", product, 3, 0, values.width(node)) if zeros else product
        node.replace_all_uses_with(kept)
        node.graph.erase_node(node)
    elif examples.strides(right)[3] == 1:
        zeros = _missing(left, node) if values.are_dense_rows(left) and left.op != "placeholder" else 0
        if zeros:
            left = left if values.dtype(left) == values.dtype(node) else precision.cast(left, values.dtype(node), node)
            left = values.add_node(node, F.pad, left, (0, zeros))
        node.args = _operand(left, node), _operand(right, node, zeros)


def _missing(value: Node, product: Node) -> int:
    """The columns that would align its rows."""
    width = values.width(value)
    return -width % 8 if width >= FEWEST_PADDED and values.dtype(product).itemsize == 2 else 0


def _is_blind(user: Node) -> bool:
    """Whether its result is the same for rows with gaps between them."""
    return effects.is_fresh(user) and user.target in those(Is.ELEMENTWISE) | _SOFTMAX


def _operand(value: Node, product: Node, zero_rows: int = 0) -> Node:
    """A product copies an operand whose samples and heads are not one dimension."""
    shape, strides = examples.shape(value), examples.strides(value)
    if zero_rows:
        return _dense(value, product, zero_rows)
    if strides[0] == shape[1] * strides[1] or values.dtype(value) != values.dtype(product):
        return value
    if value.target in those(Is.ELEMENTWISE) and len(value.users) == 1:  # One piece does both.
        return values.add_node(product, "contiguous", value)
    return _dense(value, product)


def _dense(value: Node, before: Node, zero_rows: int = 0, returns_alike: bool = False) -> Node:
    with value.graph.inserting_before(before):
        node = value.graph.call_function(dense, (value, zero_rows, returns_alike))
    set_example_value(node, F.pad(example_value(value), (0, 0, 0, zero_rows)).contiguous())
    return node
