"""What each operator does with a channels-last tensor in the place of a contiguous one. In doubt, it sees strides."""

import enum
import math
import operator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.fx import Node

from normfuse.graph.ir import effects
from normfuse.graph.ir.effects import argument
from normfuse.graph.ir.fusion import fusion_at
from normfuse.graph.ir.operators import ARITHMETIC, CATS, PRODUCTS, Is, targets, those
from normfuse.graph.passes.layout import examples, rules, upsampling
from normfuse.ops.layout import wrappers
from normfuse.runtime.compat import tensors
from normfuse.runtime.compat.fx import example_value


class Kind(enum.Enum):
    CONVOLVES = "it is faster in channels-last"
    MAPS = "its result is new memory, in the layout of its operands"
    WRITES = "it overwrites its first operand, element by element"
    VIEWS = "its result may lie in its operand's memory, and has that layout"
    IGNORES = "its result is the same for any layout"
    READS = "it needs eager's layout, but a copy will do"
    SEES = "it may show strides, or depend on them for what it aliases"


class Role(NamedTuple):
    kind: Kind
    operands: tuple[Node, ...] = ()
    """Those that should all be channels-last if one is. The first is what it writes or views."""


_ELEMENTWISE, _PARTS = those(Is.ELEMENTWISE), those(Is.PART)
_CHANNEL_DROPOUTS = targets("dropout1d dropout2d dropout3d")
_COPYING_VIEWS = ("contiguous", "reshape", "flatten")


def role(node: Node, roles: dict[Node, Role]) -> Role:
    """`roles` has those of the earlier nodes."""
    first: Any = node.args[0] if node.args else None
    if not effects.is_call(node) or {"out", "memory_format"} & node.kwargs.keys():
        return Role(Kind.SEES)
    if _ignores_layout(node) or flattens_channels_last(node):
        return Role(Kind.IGNORES)
    if isinstance(first, Node) and _views(node, first, roles):
        return Role(Kind.VIEWS, (first,))
    if effects.overwritten(node):
        operands = _elementwise_operands(node) if node.target in _ELEMENTWISE and examples.is_in_order(node) else None
        return Role(Kind.SEES) if operands is None else Role(Kind.WRITES, tuple(dict.fromkeys((first, *operands))))
    if not effects.is_fresh(node):
        return Role(Kind.SEES)
    if not examples.is_contiguous(node):
        return Role(Kind.READS)
    if conv := rules.read_convolution(node):
        suits = examples.is_in_order(conv.x) and examples.is_in_order(conv.weight) and rules.prefers_channels_last(conv)
        return Role(Kind.CONVOLVES, (conv.x,)) if suits else Role(Kind.READS)
    operands = _mapped_operands(node, first)
    return Role(Kind.MAPS, operands) if operands and all(map(examples.is_in_order, operands)) else Role(Kind.READS)


def settled_role(node: Node, doubtful: set[Node]) -> Role | None:
    """For an operator with `doubtful` operands, if only one operand or none decides its result's layout."""
    if node.target == "contiguous" and len(node.args) == 1 and not node.kwargs:
        [x] = node.all_input_nodes  # Where all only read, its input can stand in for it.
        readers = [user for user in (*x.users, *node.users) if user is not node]
        stands_in = examples.has_channels_inside(x) and effects.is_fresh(x) and all(map(effects.is_fresh, readers))
        return Role(Kind.MAPS, (x,)) if stands_in and examples.is_contiguous(node) else None
    if not effects.is_fresh(node) or {"out", "memory_format"} & node.kwargs.keys() or not examples.is_floating(node):
        return None
    if (
        len(examples.shape(node)) not in (4, 5)
        or min(examples.shape(node)[1:]) < 2
        or examples.numel(node) >= examples.LARGEST
    ):
        return None

    def is_sure(value: Node) -> bool:
        return value not in doubtful and examples.is_contiguous(value)

    if fusion := fusion_at(node):
        spec, x = fusion.spec, fusion.operands.x
        resets = not spec.norm.row.keeps_format(example_value(x).device)
        resets &= spec.norm.by_sample and not spec.keeps_order and examples.is_contiguous(node)
        return Role(Kind.MAPS, (x,)) if resets else None
    if node.target in CATS:  # Parts in different formats give a contiguous result.
        parts = tuple(dict.fromkeys(argument(node, 0, "tensors")))
        batches = all(examples.is_floating(part) and len(examples.shape(part)) > 3 for part in parts)
        decides = batches and any(is_sure(part) and min(examples.shape(part)[1:]) > 1 for part in parts)
        return Role(Kind.MAPS, parts) if decides and examples.is_contiguous(node) else None
    operands: Any = tuple(dict.fromkeys(filter(effects.is_tensor, node.args)))
    if node.target not in ARITHMETIC or node.kwargs or len(operands) != 2:
        return None
    if not all(examples.is_floating(value) and examples.shape(value) == examples.shape(node) for value in operands):
        return None
    # The first operand's strides decide the result's, unless two of them are equal.
    if is_sure(operands[0]):
        return Role(Kind.MAPS, operands) if examples.is_contiguous(node) else None
    distinct = len({0, *examples.strides(operands[0])}) > len(examples.shape(node))
    return Role(Kind.IGNORES) if distinct and examples.has_channels_inside(operands[0]) else None


def is_elementwise(node: Node) -> bool:
    return node.target in _ELEMENTWISE


def pads_nothing(node: Node) -> bool:
    """As a U-Net's does, for sizes that halve evenly."""
    if node.target not in (F.pad, tensors.pad) or len(node.all_input_nodes) != 1:
        return False
    return (
        not any(argument(node, 1, "pad")) and example_value(node).dtype == example_value(node.all_input_nodes[0]).dtype
    )


def is_part(node: Node) -> bool:
    return node.target in _PARTS or node.target is operator.getitem


def _ignores_layout(node: Node) -> bool:
    if node.target is getattr:
        return node.args[1] in ("shape", "dtype", "device", "ndim")
    return node.target in those(Is.BLIND)


def flattens_channels_last(node: Node) -> list[Node]:
    """The calls from `node` on that copy a convolution's result to (N, positions, channels), as a detector's head does.

    For a channels-last tensor they copy nothing, and give the same strides. A write to their result then reaches the
    convolution's, which backward does not need. Empty if `node` starts no such calls.
    """
    x: Any = node.args[0] if effects.is_call(node) and node.args else None
    if not (examples.is_contiguous(x) and x.target in PRODUCTS and min(examples.shape(x)[1:]) > 1):
        return []
    calls = [node]
    while len(calls) < 3 and (len(calls) == 1 or calls[-1].target == "permute") and len(calls[-1].users) == 1:
        calls.append(next(iter(calls[-1].users)))
    if [call.target for call in calls[:-1]] not in (["permute"], ["view", "permute"], ["reshape", "permute"]):
        return []
    if calls[-1].target not in _COPYING_VIEWS or calls[-1].kwargs or not all(map(examples.is_floating, calls)):
        return []
    before, after = examples.shape(calls[-2].all_input_nodes[0]), examples.shape(x)
    positions, order = len(after) - 2, calls[-2].args[1:]
    splits = (
        before[0] == after[0]
        and before[-positions:] == after[2:]
        and example_value(calls[0]).dtype == example_value(x).dtype
    )
    wanted = (0, *range(len(before) - positions, len(before)), *range(1, len(before) - positions))
    moves = order in (wanted, (wanted,), (list(wanted),))
    is_alone = [user for user in x.users if not _ignores_layout(user)] == [node]
    return calls if splits and moves and is_alone and example_value(calls[-1]).is_contiguous() else []


def _views(node: Node, base: Node, roles: dict[Node, Role]) -> bool:
    if node.target is operator.getitem and not effects.is_tensor(base):
        return base.target in _PARTS and roles[base].kind is Kind.VIEWS and examples.is_in_order(node)
    if not examples.is_in_order(base) or any(map(effects.is_tensor, node.all_input_nodes[1:])):
        return False
    if node.target in _PARTS:
        return True
    if not examples.is_in_order(node) or example_value(node).device != example_value(base).device:
        return False
    if node.target is operator.getitem:
        return all(index is Ellipsis or isinstance(index, slice) for index in effects.indices(node))
    if node.target is F.dropout:  # Which elements it drops depends on the layout.
        return effects.drops_nothing(node)
    if node.target == "contiguous":
        return len(node.args) == 1 and _is_whole(base, roles)
    in_place = effects.overwritten(node) is not None
    return (
        node.target in those(Is.CAST)
        or effects.name(node) == "detach"
        or (node.target in _CHANNEL_DROPOUTS and not in_place)
    )


def _is_whole(node: Node, roles: dict[Node, Role]) -> bool:
    """Whether it is dense for all sizes, so that eager's `contiguous` never copies it."""
    while roles[node].kind is Kind.WRITES:
        node = roles[node].operands[0]
    return roles[node].kind in (Kind.CONVOLVES, Kind.MAPS)


def _mapped_operands(node: Node, first: Any) -> Any:
    rank = len(examples.shape(node))
    if fusion := fusion_at(node):
        spec, t = fusion.spec, fusion.operands
        return not (spec.conv or spec.shortcut or spec.pool or spec.residual) and (t.x,)
    if node.target in _ELEMENTWISE:
        return _elementwise_operands(node)
    if node.target in CATS:  # PyTorch has no channels-last format for three dimensions.
        return rank > 3 and tuple(dict.fromkeys(argument(node, 0, "tensors")))
    return _keeps_layout(node, rank) and (first,)


def _keeps_layout(node: Node, rank: int) -> bool:
    """For operators of one batch. These have channels-last kernels that serve all sizes."""
    target = node.target
    if target in (F.max_pool1d, F.max_pool2d, F.max_pool3d):
        return target is (F.max_pool1d, F.max_pool2d, F.max_pool3d)[rank - 3]
    if target is F.avg_pool2d:  # With padding, PyTorch's channels-last backward on CUDA is wrong up to torch 2.13.
        return rank == 4 and argument(node, 3, "padding", 0) in (0, (0, 0), [0, 0])
    if target in (getattr(F, f"adaptive_{kind}_pool{rank - 2}d") for kind in ("avg", "max")):
        return math.prod(examples.shape(node)[2:]) == 1
    if target in (F.interpolate, wrappers.repeat_pixels):
        simple = argument(node, 3, "mode", "nearest") in ("nearest", "nearest-exact", "bilinear")
        grows = argument(node, 3, "mode") == "trilinear" and upsampling.is_ours(node)
        return bool(grows) or (rank == 4 and simple and not argument(node, 6, "antialias"))
    if target in (F.pad, tensors.pad):
        return rank > 3 and (argument(node, 2, "mode", "constant") == "constant" or pads_nothing(node))
    if target is F.pixel_shuffle:
        return rank == 4 and len(node.args) == 2
    return target in (F.prelu, torch.clone, "clone")


def _elementwise_operands(node: Node) -> Any:
    """The operands of the result's rank. None if another has channels and pixels, or if one is out of order."""
    rank, operands = len(examples.shape(node)), []
    for value in filter(effects.is_tensor, node.all_input_nodes):
        sizes = examples.shape(value)
        if value.target in ("expand", "expand_as") and len(value.users) == 1:
            sizes = tuple(size if step else 1 for size, step in zip(sizes, examples.strides(value), strict=True))
        if len(sizes) == rank and examples.is_in_order(value):
            operands.append(value)
        elif examples.has_two_layouts((1,) * (rank - len(sizes)) + sizes):
            return None
    return tuple(operands)
