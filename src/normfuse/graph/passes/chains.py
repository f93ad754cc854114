"""Extends each norm by the residual, the activation and the max-pool that follow it."""

import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from normfuse.graph import effects
from normfuse.graph.fusion import Fusion, fusion_at, fusions
from normfuse.graph.hazards import Hazards
from normfuse.ops import activations
from normfuse.ops.chain.spec import Pool, literal
from normfuse.ops.layout.convert import convert
from normfuse.runtime.compat.fx import example_value, set_example_value

_ADDS = (operator.add, operator.iadd, torch.add, "add", "add_")
_POOLS = (F.max_pool2d, torch.max_pool2d)


def extend_chains(graph: Graph) -> None:
    hazards = Hazards(graph)
    for fusion in fusions(graph):
        while fusion.spec.pool is None and (user := _next_call(fusion, hazards)):
            absorb = _add if user.target in _ADDS else _pool if user.target in _POOLS else _activation
            if reason := absorb(fusion, user, hazards):
                expected = user.target in effects.PRODUCTS or user.target is convert
                if not expected and (absorb is _pool or fusion.spec.activation is None):
                    fusion.remarks.append(reason)
                break
            hazards.same_memory(fusion.node, user)
            set_example_value(fusion.node, example_value(user))
            user.replace_all_uses_with(fusion.node)
            graph.erase_node(user)


def _next_call(fusion: Fusion, hazards: Hazards) -> Node | None:
    """The call that alone reads the chain's result."""
    users = list(fusion.node.users)
    extending = [user for user in users if user.target in activations.SPELLINGS or user.target in _POOLS]
    if len(users) > 1 and extending:
        fusion.remarks.append(f"the value before {effects.name(extending[0])} is used elsewhere too")
    if len(users) != 1 or not effects.is_call(users[0]) or fusion_at(users[0]):
        return None
    if hazards.has_barrier(fusion.node, users[0]):
        if extending or users[0].target in _ADDS:
            fusion.remarks.append("a change of mode, or an operator with unknown effects, ends the chain")
        return None
    return users[0]


def _add(fusion: Fusion, add: Node, hazards: Hazards) -> str | None:
    """Like the next two, it takes the node into the chain, or returns why not."""
    start, spec, t = fusion.node, fusion.spec, fusion.operands
    if spec.residual or spec.activation or len(add.args) != 2 or add.kwargs:
        return "only one plain sum is fused, before the activation"
    left, right = add.args
    residual: Any = right if left is start else left
    if not effects.is_tensor(residual) or residual is start:
        return "what is added is not another tensor"
    ours, theirs = example_value(start), example_value(residual)
    if (ours.dtype, ours.device) != (theirs.dtype, theirs.device) or not effects.same_shape(start, residual):
        return "the residual broadcasts or promotes"
    # A sum takes its first operand's strides, and the fused operator those of the norm.
    if left is residual and not effects.may_be_equal(_strides(ours), _strides(theirs)):
        return "the residual has other strides"
    if effects.overwritten(add) is residual and not _is_private(residual, add):
        return "the sum overwrites a residual that can be seen elsewhere"
    if not hazards.can_wait(start, add, t.inputs, t.buffers):
        return "an operator before the add may touch the norm's tensors"
    if spec.norm.synchronized and hazards.has_collective(start, add):
        return "collectives must run in the same order on every rank"
    start.meta["residual is replaced"] = effects.overwritten(add) is residual
    add.prepend(start)
    fusion.update(spec._replace(residual=True), residual=residual)
    return None


def _activation(fusion: Fusion, node: Node, hazards: Hazards) -> str | None:
    name, bind = activations.SPELLINGS.get(node.target, (None, None))
    slope = bind(*node.args, **node.kwargs) if bind else None
    if slope is None or fusion.spec.activation or (isinstance(slope, Node) and slope > fusion.node):
        return f"it ends at {effects.name(node)}, which the kernels do not have in this form"
    # Where the sum overwrote the residual, later writes were meant for the sum, which now lies in new memory.
    saved = [] if fusion.node.meta.get("residual is replaced") else [fusion.operands.residual]
    if activations.is_smooth(name) and hazards.may_write(fusion.node, None, saved, ignoring=node):
        return "the residual is overwritten later, and this activation's backward would need it"
    fusion.update(fusion.spec._replace(activation=name), slope=slope)
    return None


def _pool(fusion: Fusion, node: Node, hazards: Hazards) -> str | None:
    def read(input: Any, *arguments: Any, return_indices: Any = False, **named: Any) -> Pool:
        return Pool(*literal(Pool(*arguments[: len(Pool._fields)], **named)))

    spec = fusion.spec
    if spec.residual or spec.conv or spec.norm.synchronized:
        return "a max-pool is fused only after a plain norm and its activation"
    if not effects.is_channels_last(fusion.node):
        return "the max-pool's input is not channels-last"
    if not effects.is_tensor(node) or node.all_input_nodes != [fusion.node]:
        return "the max-pool returns its indices, or its window varies"
    fusion.update(spec._replace(pool=read(*node.args, **node.kwargs)))
    return None


def _strides(tensor: torch.Tensor) -> list[Any]:
    return [
        step for size, step in zip(tensor.shape, tensor.stride(), strict=True) if not statically_known_true(size == 1)
    ]


def _is_private(value: Any, add: Node) -> bool:
    """Whether nothing would notice if `add` left `value` unwritten."""
    while all(user is add or effects.is_fresh(user) for user in value.users):
        base = effects.overwritten(value)
        if base is None:
            return effects.is_fresh(value)
        value, add = base, value
    return False
