"""Lets a chain write its result in the form that its users want: in half precision, or channels-last."""

from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Graph, Node

from normfuse.graph.ir import effects
from normfuse.graph.ir.fusion import Fusion, fusions, unpacked
from normfuse.graph.ir.hazards import Hazards
from normfuse.graph.ir.operators import targets
from normfuse.graph.passes.layout import examples, precision, rules
from normfuse.ops.layout.convert.convert import convert
from normfuse.ops.shared.registered import dtype_name
from normfuse.runtime.compat import tensors
from normfuse.runtime.compat.fx import example_value, set_example_value
from normfuse.runtime.compat.tensors import suggests_channels_last

_MOVES = targets("view reshape flatten permute transpose movedim contiguous roll")
_PADS = (F.pad, tensors.pad)


def narrow_results(graph: Graph) -> None:
    """Stores a float32 result in half precision, if every user would cast it to that."""
    narrow(graph, fusions(graph))


def narrow(graph: Graph, chains: list[Fusion]) -> None:
    hazards = Hazards(graph)
    for fusion in chains:
        dtype, casting = _casting_users(fusion, hazards)
        if dtype and len(casting) == len(precision.readers(fusion.node)):
            fusion.update(fusion.spec._replace(dtype=dtype_name(dtype)))
            _hand_over(fusion.node, fusion.node, dtype, casting)


def fork_in_half(graph: Graph) -> None:
    """Where only some would, as in a float32 residual stream, the chain writes both forms, and adds both gradients."""
    fork(graph, fusions(graph))


def fork(graph: Graph, chains: list[Fusion]) -> None:
    hazards = Hazards(graph)
    for fusion in chains:
        node, (dtype, casting) = fusion.node, _casting_users(fusion, hazards)
        others = [user for user in node.users if user not in casting]
        if dtype and not fusion.why_not(fork=True, fork_dtype="float16") and all(map(effects.is_fresh, others)):
            fusion.update(fusion.spec._replace(fork=True, fork_dtype=dtype_name(dtype)))
            first, second = unpacked(node, node, node)
            for user in others:
                user.replace_input_with(node, first)
            _hand_over(node, second, dtype, casting)


def _casting_users(fusion: Fusion, hazards: Hazards) -> tuple[Any, list[Node]]:
    node = fusion.node
    if example_value(node).dtype != torch.float32 or "is unpacked" in node.meta or fusion.why_not(dtype="float16"):
        return None, []
    casts = {user: _cast(user, node, node, hazards) for user in precision.readers(node)}
    dtypes, casting = set(casts.values()) - {None}, [user for user, dtype in casts.items() if dtype]
    return (dtypes.pop(), casting) if len(dtypes) == 1 and precision.may_share_cast(node) else (None, [])


def _cast(user: Node, value: Node, result: Node, hazards: Hazards) -> torch.dtype | None:
    """The half-precision dtype to which `user` casts `value`, which has `result`'s values."""
    if not examples.is_floating(user) or not hazards.can_wait(result, user, [result]):
        return None
    dtype = example_value(user).dtype
    if _only_moves(user) and user.args[0] is value and dtype == torch.float32 and precision.may_share_cast(user):
        dtypes = {_cast(later, user, result, hazards) for later in precision.readers(user)}
        return dtypes.pop() if len(dtypes) == 1 else None
    if user.target is convert or (_is_plain_cast(user) and all(map(effects.is_fresh, user.users))):
        return dtype if dtype.itemsize == 2 else None
    return precision.cast_by(user)


def _only_moves(node: Node) -> bool:
    if node.target in _PADS:
        return effects.argument(node, 2, "mode", "constant") == "constant" and not effects.argument(node, 3, "value")
    return node.target in _MOVES and bool(node.args)


def _is_plain_cast(node: Node) -> bool:
    return node.target == "to" and len(node.args) == 2 and isinstance(node.args[1], torch.dtype) and not node.kwargs


def _hand_over(old: Node, new: Node, dtype: torch.dtype, users: list[Node]) -> None:
    example = example_value(old)
    narrow = example.detach().new_empty_strided(example.shape, example.stride(), dtype=dtype)
    set_example_value(new, narrow.requires_grad_(example.requires_grad))
    for user in users:
        user.replace_input_with(old, new)
        if _is_plain_cast(user):
            user.replace_all_uses_with(new)
            user.graph.erase_node(user)
        elif _only_moves(user):
            _hand_over(user, user, dtype, precision.readers(user))


def keep_channels_last(graph: Graph) -> None:
    """Group and instance norm give contiguous results, which a convolution with channels-last weights converts back."""

    def converts(user: Node, value: Node) -> bool:
        conv = rules.read_convolution(user)
        return (
            conv is not None
            and conv.x is value
            and conv.dims > 1
            and suggests_channels_last(example_value(conv.weight))
        )

    for fusion in fusions(graph):
        node, spec = fusion.node, fusion.spec
        suits = spec.norm.by_sample and not spec.residual and examples.has_channels_inside(fusion.operands.x)
        if suits and all(converts(user, node) for user in node.users):
            fusion.update(spec._replace(keeps_order=True))
            examples.restyle(node, example_value(node), True)
