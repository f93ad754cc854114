"""Makes activations channels-last from a convolution on, up to whatever could see that.

A **moved** value is contiguous in eager, and may have any strides here. Only operators whose values and aliasing do not
depend on strides get one. So a wrong guess about a moved value's strides costs time, and changes no result.
"""

import collections
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Graph, Node

from normfuse.graph.ir import effects
from normfuse.graph.ir.conv import read
from normfuse.graph.ir.fusion import fusion_at
from normfuse.graph.ir.hazards import Hazards
from normfuse.graph.ir.operators import targets
from normfuse.graph.options import Options
from normfuse.graph.passes.layout import examples
from normfuse.graph.passes.layout.precision import may_share_cast
from normfuse.graph.passes.layout.roles import (
    Kind,
    Role,
    flattens_channels_last,
    is_elementwise,
    is_part,
    pads_nothing,
    role,
    settled_role,
)
from normfuse.graph.passes.layout.rules import ANY_STRIDES, MOVED, WANTED
from normfuse.ops.layout import wrappers
from normfuse.runtime.compat.fx import example_value

_ALIASING = (Kind.WRITES, Kind.VIEWS)
_MAX_POOLS = (F.adaptive_max_pool1d, F.adaptive_max_pool2d, F.adaptive_max_pool3d)
_ALWAYS_CONTIGUOUS = targets("contiguous linear matmul")

Roles = dict[Node, Role]


def move_to_channels_last(graph: Graph, options: Options) -> None:
    for node in graph.nodes if options.layout else ():
        node.meta[WANTED] = True
    roles = _roles(graph)
    if any(kind is Kind.CONVOLVES for kind, _ in roles.values()):
        hazards = Hazards(graph)
        _stop_before_growth(roles)
        restored = _restored_at_once(roles, hazards)
        moved = _reach(roles, restored)
        _rewrite(roles, set(moved) if options.layout else _worth_moving(roles, moved, restored), restored, hazards)


def _roles(graph: Graph) -> Roles:
    """After a tensor that is channels-last in eager, the examples' strides can be wrong, so they stay in doubt."""
    roles: Roles = {}
    doubtful: set[Node] = set()
    for node in graph.nodes:
        roles[node] = role(node, roles)
        inherits = roles[node].kind is not Kind.IGNORES and not doubtful.isdisjoint(node.all_input_nodes)
        if inherits and (settled := settled_role(node, doubtful)):
            roles[node] = settled
            doubtful.update([node] if settled.kind is Kind.IGNORES else [])
        elif (inherits and node.target not in _ALWAYS_CONTIGUOUS) or examples.has_channels_inside(node):
            doubtful.add(node)
            roles[node] = Role(Kind.READS if effects.is_fresh(node) else Kind.SEES)
    return roles


def _stop_before_growth(roles: Roles) -> None:
    """Upsampled logits that no convolution reads are converted back while they are small.

    From 16 channels on, PyTorch's channels-last kernels gain more than that saves.
    """
    needed: set[Node] = set()
    for node, (kind, operands) in reversed(roles.items()):
        if kind is Kind.CONVOLVES or node in needed or fusion_at(node):
            needed.update(operands)
        elif kind is Kind.MAPS and examples.numel(node) > sum(map(examples.numel, operands)):
            roles[node] = roles[node] if examples.shape(node)[1] >= 16 else Role(Kind.READS)


def _restored_at_once(roles: Roles, hazards: Hazards) -> set[Node]:
    """The values of which all users must get the one tensor in eager's layout.

    An output is among them, since its gradient must include what its users inside the graph send back.
    """
    restored: set[Node] = set()
    for node, (kind, operands) in reversed(roles.items()):
        if any(roles[user].kind is Kind.SEES for user in node.users):
            restored.add(node)
        if node in restored and kind in _ALIASING and not _is_only_name(node, roles, hazards):
            restored.add(operands[0])
    return restored


def _is_only_name(node: Node, roles: Roles, hazards: Hazards) -> bool:
    """Whether `node` overwrites new memory that nothing else refers to afterwards."""
    while roles[node].kind is Kind.WRITES:
        base = roles[node].operands[0]
        others = (user for user in base.users if user is not node)
        if hazards.has_barrier(base, node) or any(user > node or roles[user].kind in _ALIASING for user in others):
            return False
        node = base
    return roles[node].kind in (Kind.CONVOLVES, Kind.MAPS)


def _reach(roles: Roles, restored: set[Node]) -> list[Node]:
    """The values that can be computed channels-last, in order."""
    moved: dict[Node, None] = {}
    for node, (kind, operands) in roles.items():
        inherits = any(v in moved and v not in restored for v in (operands[:1] if kind in _ALIASING else operands))
        inherits = inherits or (kind is Kind.MAPS and any(map(examples.has_channels_inside, operands)))
        if inherits or (kind is Kind.CONVOLVES and examples.has_two_layouts(examples.shape(node))):
            moved[node] = None
    return list(moved)


def _worth_moving(roles: Roles, moved: list[Node], restored: set[Node]) -> set[Node]:
    """A convolution on its own would only trade the library's transposes for ours."""
    parts: dict[Node, list[Node]] = {}
    for node in moved:
        parts[node] = [node]
        for value in roles[node].operands:
            if value in parts and value not in restored and parts[value] is not parts[node]:
                small, large = sorted((parts[value], parts[node]), key=len)
                large += small
                parts.update(dict.fromkeys(small, large))
    gains = collections.Counter(id(parts[n]) for n in moved if roles[n].kind is Kind.CONVOLVES or fusion_at(n))
    return {node for node in moved if gains[id(parts[node])] > 1}


def _rewrite(roles: Roles, moved: set[Node], restored: set[Node], hazards: Hazards) -> None:
    copies: dict[tuple, Node] = {}
    replaced: dict[Node, Node] = {}
    unshared = {node for node in roles if effects.is_tensor(node) and not may_share_cast(node)}

    def give_copy(user: Node, source: Node, channels_last: bool, dtype: Any = None) -> None:
        copy = copies.get(key := (source, channels_last, dtype, source in unshared and dtype and user))
        if copy is None or not hazards.can_wait(copy, user, [source]):
            copy = copies[key] = examples.converted(source, user, channels_last, dtype)
        user.replace_input_with(source, copy)

    views = [call for node in roles for call in flattens_channels_last(node) if node.args[0] in moved]
    for node, (kind, operands) in roles.items():
        current = [replaced.get(value, value) for value in operands] if node in moved else []
        for value in node.all_input_nodes:
            if value in moved and value not in current and kind is not Kind.IGNORES:
                give_copy(node, value, False)
        if node not in moved:
            continue
        for value in dict.fromkeys(current):
            if value not in moved and not _is_broadcast(value, node) and not examples.has_channels_inside(value):
                casts = kind is Kind.CONVOLVES and example_value(node).dtype != example_value(value).dtype
                give_copy(node, value, True, example_value(node).dtype if casts else None)
        result = _move(node, kind)
        if node in restored:
            users = list(node.users)
            result = examples.converted(result, node.next, False)
            hazards.same_memory(result, node)
            for user in users:
                user.replace_input_with(node, result)
        if result is not node:
            replaced[node] = result
        if node.target == "contiguous":
            node.replace_all_uses_with(result)
            node.graph.erase_node(node)
    for view in views:
        examples.run_again(view)


def _is_broadcast(value: Node, user: Node) -> bool:
    """Such an operand has no say in the result's layout, and its gradient is a new sum."""
    sizes = examples.shape(value)
    return is_elementwise(user) and not examples.has_two_layouts(sizes) and sizes != examples.shape(user)


def _move(node: Node, kind: Kind) -> Node:
    """Returns the node that has the value now."""
    if node.target == "contiguous":
        return node.all_input_nodes[0]
    node.meta[ANY_STRIDES] = True
    if is_part(node):
        examples.run_again(node)
    else:
        examples.restyle(node, example_value(node), True)
    if kind is Kind.CONVOLVES:
        node.meta[MOVED] = True
        if (call := read(node)) and call.dims == 1:
            call.rewrite(conv=call.conv._replace(channels_last=True))
    if node.target in _MAX_POOLS:
        node.target = wrappers.global_max_pool
    if pads_nothing(node):  # In some modes, PyTorch's result is always contiguous.
        node.target, node.args, node.kwargs = torch.clone, tuple(node.all_input_nodes), {}
    if node.target is F.pixel_shuffle:
        node.target = wrappers.shuffle_pixels
    if (fusion := fusion_at(node)) and (len(examples.shape(node)) == 3 or fusion.spec.norm.kind != "batch"):
        fusion.update(fusion.spec._replace(keeps_order=True))
    return node
