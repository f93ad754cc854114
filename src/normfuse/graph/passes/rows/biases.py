"""Has a Linear's bias get its gradient from the kernel that computes the gradient of that Linear's result."""

import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Graph, Node

from normfuse.graph.ir import effects
from normfuse.graph.ir.effects import argument
from normfuse.graph.ir.fusion import Fusion, fusion_at
from normfuse.graph.ir.hazards import Hazards
from normfuse.graph.ir.operators import MUL, Is, targets, those
from normfuse.graph.passes.layout import examples
from normfuse.graph.passes.rows import values
from normfuse.ops import activations
from normfuse.ops.chain.norms import Norm
from normfuse.ops.chain.operands import Operands
from normfuse.ops.chain.spec import ChainSpec
from normfuse.ops.layout.parts.parts import take_apart
from normfuse.runtime.compat.fx import example_value, is_erased

_MOVES = targets("view reshape flatten permute transpose contiguous")
_ROLL, _UNBIND, _CHUNKS = targets("roll"), targets("unbind"), targets("chunk split")
_ATTENTION = targets("matmul bmm baddbmm einsum scaled_dot_product_attention")
_SAVING_THEIR_INPUT = ("gelu", "gelu_tanh", "silu", "mish")
"""For other activations a chain would hold more memory than eager."""


def hold_biases(graph: Graph) -> None:
    hazards = Hazards(graph)
    for node in list(graph.nodes):
        if is_erased(node) or not effects.is_call(node) or not node.args:
            continue
        _activation(node, hazards)
        _parts(node, hazards)
        fusion = fusion_at(node)
        is_free = fusion and fusion.spec.norm.row.is_trailing and fusion.reads_once(fusion.operands.x)
        if fusion and is_free and (product := holder(fusion.operands.x, hazards, node)):
            fusion.update(fusion.spec._replace(held_bias=True), held_bias=_take_bias(product))


def holder(value: Node, hazards: Hazards, until: Node | None = None) -> Node | None:
    """The product with a trained bias whose rows `value` has, in any order, if nothing else uses those."""
    last = until or value
    while _moves_rows(value) and values.only_user(source := value.all_input_nodes[0]) is value:
        value = source
    bias = _bias(value)
    return value if bias and example_value(bias).requires_grad and not hazards.has_barrier(value, last) else None


def _is_product(node: Any) -> bool:
    is_call = isinstance(node, Node) and effects.is_call(node) and not node.kwargs and values.are_dense_rows(node)
    return is_call and node.target in (F.linear, torch.addmm) and example_value(node).requires_grad


def _bias(node: Node) -> Node | None:
    bias: Any = _is_product(node) and argument(node, 2 if node.target is F.linear else 0, "bias")
    return bias if values.go_together(bias, node) and examples.shape(bias) == (values.width(node),) else None


def _take_bias(product: Node) -> Node:
    """The product still adds it, and gives it no gradient."""
    bias: Any = _bias(product)
    first = next(node for node in product.graph.nodes if node.op != "placeholder")
    constant = values.add_node(first if bias.op == "placeholder" else product, "detach", bias)
    product.update_arg(2 if product.target is F.linear else 0, constant)
    return bias


def _moves_rows(node: Node) -> bool:
    source: Any = node.args[0] if effects.is_call(node) and node.args else None
    if not (values.has_rows(node) and values.has_rows(source)) or "is unpacked" in source.meta:
        return False
    forms = [(values.width(value), examples.strides(value)[-1], values.dtype(value)) for value in (node, source)]
    if forms != [(values.width(node), 1, values.dtype(node))] * 2:
        return False
    if node.target in _ROLL:
        dims, rank = argument(node, 2, "dims"), len(examples.shape(node))
        dims = dims if isinstance(dims, tuple | list) else [dims]
        return bool(dims) and all(type(dim) is int and dim % rank != rank - 1 for dim in dims)
    if node.target is operator.getitem:
        return all(isinstance(index, slice) for index in effects.indices(node))
    return node.target in _MOVES or values.cast_from(node) is source


def _activation(node: Node, hazards: Hazards) -> None:
    """A gate's activation is left to a piece, which takes the product after it too."""
    x: Any = node.args[0]
    found = node.all_input_nodes == [x] and activations.read(node.target, node.args, node.kwargs)
    if not found or found[0] not in _SAVING_THEIR_INPUT or any(user.target in MUL for user in node.users):
        return
    suits = values.are_dense_rows(x) and values.dtype(x) == values.dtype(node) and examples.numel(x) >= values.SMALLEST
    # Arithmetic bounds PyTorch's GELU in half precision, so ours gains with no gradient too.
    is_faster = found[0] == "gelu" and not example_value(node).requires_grad and values.dtype(node).itemsize == 2
    if suits and list(x.users) == [node] and (is_faster or holder(x, hazards, node)):
        node.op = "call_function"
        Fusion.put(node, ChainSpec(Norm("no", True), activation=found[0], replaces_eager=True), Operands(x))


def _parts(node: Node, hazards: Hazards) -> None:
    """Queries, keys and values that one product computes. Their gradients are joined and summed in one pass."""
    if node.target is operator.getitem:
        node = _unbound(node, hazards) or node
    if node.target not in _UNBIND | _CHUNKS or not isinstance(parts := example_value(node), tuple | list):
        return
    whole: Any = node.args[0]
    dim, product = argument(node, 1 if node.target in _UNBIND else 2, "dim", 0), _viewed_product(whole)
    if product is None or type(dim) is not int or values.only_user(whole) is not node or not _attends(node):
        return
    columns = examples.strides(whole)[dim] * examples.shape(whole)[dim]
    are_equal = len(parts) > 1 and all(effects.may_be_equal(part.shape, parts[0].shape) for part in parts)
    if not are_equal or columns != values.width(product) or hazards.has_barrier(product, node):
        return
    bias = _take_bias(product) if holder(product, hazards) else None
    arguments = (whole, bias, dim % len(examples.shape(whole)), len(parts), node.target in _UNBIND)
    node.op, node.target, node.args, node.kwargs = "call_function", take_apart, arguments, {}


def _viewed_product(value: Any) -> Node | None:
    """The large product of whose whole result `value` is the only view."""
    while effects.is_tensor(value) and effects.is_call(value) and value.target in those(Is.VIEW) and value.args:
        source: Any = value.args[0]
        if not effects.is_tensor(source) or values.only_user(source) is not value:
            return None
        both: list[Any] = [value, source]
        memory = [(example_value(v).untyped_storage(), examples.numel(v), values.dtype(v)) for v in both]
        if memory[0] != memory[1]:
            return None
        value = source
    return value if _is_product(value) and examples.numel(value) >= values.SMALLEST else None


def _unbound(item: Node, hazards: Hazards) -> Node | None:
    """Respells `qkv[0], qkv[1], qkv[2]` as `unbind`."""
    whole: Any = item.args[0]
    if _viewed_product(whole) is None or type(count := example_value(whole).shape[0]) is not int:
        return None
    items = list(whole.users)
    indices = [user.args[1] for user in items if user.target is operator.getitem and type(user.args[1]) is int]
    if len(items) != count or set(indices) != set(range(count)) or hazards.has_barrier(min(items), max(items)):
        return None
    if any(user.op == "output" or effects.written(user) for user in _users(items)):  # `unbind` forbids writes.
        return None
    unbound = values.add_node(min(items), "unbind", whole, 0)
    for user in items:
        user.replace_input_with(whole, unbound)
    return unbound


def _users(nodes: list[Node]) -> list[Node]:
    """Of these and of their views."""
    users = [user for node in nodes for user in node.users]
    return (
        [*users, *_users([user for user in users if not effects.is_fresh(user) and effects.bases(user)])]
        if users
        else []
    )


def _attends(node: Node) -> bool:
    return any(user.target in _ATTENTION for user in _users([node]))
