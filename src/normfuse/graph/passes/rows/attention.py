"""Removes the passes over queries, keys and values that `scaled_dot_product_attention` does not need.

Its kernels take any operand whose rows are dense and aligned, so PyTorch picks the same one.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from normfuse.graph.ir import effects
from normfuse.graph.ir.effects import argument
from normfuse.graph.ir.hazards import Hazards
from normfuse.graph.ir.matching import either_way
from normfuse.graph.ir.operators import MUL, Is, targets, those
from normfuse.graph.passes.layout import examples
from normfuse.graph.passes.rows import values
from normfuse.ops.shared.memory import dense_strides
from normfuse.runtime.compat.fx import example_value, set_example_value

_MOVES = targets("transpose permute reshape flatten")
_VIEWS = targets("view transpose permute reshape unflatten contiguous")
_KEEPING_ROWS = those(Is.VIEW, Is.ELEMENTWISE, Is.CAST, Is.CAT) | targets("getitem unbind")


def simplify_attention(graph: Graph) -> None:
    hazards = Hazards(graph)
    is_exposed = values.Exposure(graph, hazards)
    for node in graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention):
        operands: Any = node.args[:3]
        if len(operands) < 3 or not all(values.has_rows(v) and len(examples.shape(v)) == 4 for v in operands):
            continue
        _fold_factor(node, hazards, is_exposed)
        if argument(node, 4, "dropout_p"):  # Nothing says that a kernel drops the same weights in another layout.
            continue
        for copy in node.all_input_nodes:
            if copy in operands and _is_needless(copy, node, hazards, is_exposed):
                _drop(copy, node, is_exposed)


def _fold_factor(node: Node, hazards: Hazards, is_exposed: values.Exposure) -> None:
    """A factor of the queries goes into `scale`, if it is a power of two, and so rounds nothing."""
    user, value, scale = node, node.all_input_nodes[0], node.kwargs.get("scale")
    if sum(other is value for other in (*node.args, *node.kwargs.values())) > 1 or isinstance(scale, Node):
        return
    dtypes = {values.dtype(node)}
    while list(value.users) == [user] and effects.is_call(value) and value.target in _VIEWS and value.args:
        dtypes.add(values.dtype(value))
        user, value = value, value.all_input_nodes[0]
    for x, factor in either_way(value, MUL) if list(value.users) == [user] else ():
        is_exact = type(factor) is float and 0 < factor <= 1 and math.frexp(factor)[0] == 0.5
        if not (is_exact and values.are_dense_rows(x) and effects.is_fresh(x) and _follows_a_product(x)):
            continue
        # Autocast's cast to float16 could overflow without the factor.
        if len(dtypes | {values.dtype(x)}) == 1 and hazards.can_wait(value, node, [value]) and not is_exposed(x, value):
            default = values.width(node.all_input_nodes[0]) ** -0.5
            node.update_kwarg("scale", factor * (default if scale is None else scale))
            hazards.same_memory(value, x)
            value.replace_all_uses_with(x)
            node.graph.erase_node(value)
            return


def _is_needless(copy: Node, node: Node, hazards: Hazards, is_exposed: values.Exposure) -> bool:
    is_copy = copy.target == "contiguous" and effects.is_call(copy) and len(copy.args) == 1 and not copy.kwargs
    if not is_copy or list(copy.users) != [node] or argument(node, 3, "attn_mask") is copy:
        return False
    [source] = copy.all_input_nodes
    value, width = example_value(source), values.width(source)
    *steps, last = value.stride()
    is_aligned = all(statically_known_true(step % width == 0) for step in (*steps, value.storage_offset()))
    has_rows = is_aligned and statically_known_true(last == 1) and all(examples.strides(source))
    # Backward will read the source, where eager's reads the copy.
    return has_rows and _follows_a_product(source) and not (hazards.has_barrier(copy, node) or is_exposed(source, copy))


def _follows_a_product(value: Node) -> bool:
    """Whether a product's result decides its strides. After a convolution, the example's could be wrong."""
    while value.target not in (F.linear, torch.addmm):
        if not (effects.is_call(value) and value.target in _KEEPING_ROWS):
            return False
        first: Any = argument(value, 0, "")
        first = first[0] if isinstance(first, tuple | list) else first
        if not isinstance(first, Node) or (value.target in those(Is.ELEMENTWISE) and not _decides(first, value)):
            return False
        value = first
    return True


def _decides(first: Node, result: Node) -> bool:
    """Whether an elementwise result takes the order of its dimensions from its first operand alone."""
    return effects.is_tensor(first) and effects.same_shape(first, result) and all(examples.strides(first))


def _drop(copy: Node, node: Node, is_exposed: values.Exposure) -> None:
    """The result may lie as the queries do. A copy of it may then become the result itself, which backward reads."""
    [source] = copy.all_input_nodes
    if copy is node.args[0]:
        if is_exposed(node, node) or (followers := _until_contiguous(node)) is None:
            return
        result = example_value(node)
        strides = dense_strides(result.shape, examples.strides(source))
        like = result.detach().new_empty_strided(result.shape, strides)
        set_example_value(node, like.requires_grad_(result.requires_grad))
        for follower in sorted(followers):
            examples.run_again(follower)
    node.replace_input_with(copy, source)
    node.graph.erase_node(copy)


def _until_contiguous(value: Node) -> list[Node] | None:
    """The calls that take `value` to a layout which does not depend on its own. None if another could see that."""
    found: list[Node] = []
    for user in value.users:
        if not effects.is_call(user) or user.args[:1] != (value,):
            return None
        if user.target in _MOVES and (later := _until_contiguous(user)) is not None:
            found += [user, *later]
        elif user.target == "contiguous" and not user.kwargs:
            found.append(user)
        elif user.target not in (F.linear, "size"):
            return None
    return found
