"""The nodes that may be part of a piece. They draw no random numbers, and write to nothing."""

import math
import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from normfuse.graph.ir import effects
from normfuse.graph.ir.effects import argument
from normfuse.graph.ir.operators import Is, those
from normfuse.graph.passes.layout import examples
from normfuse.graph.passes.pieces import mistakes
from normfuse.ops.layout import wrappers
from normfuse.runtime.compat.fx import example_value, is_plain

_CASTS = those(Is.CAST)


def computes(node: Node) -> bool:
    """Whether it may be in a piece, and returns new memory."""
    if not (examples.is_floating(node) and _has_plain_inputs(node)) or mistakes.overhangs(node):
        return False
    if node.target in _CASTS or node.target == "contiguous":
        return _copies(node)
    if node.target in those(Is.UPSAMPLING):
        mode = argument(node, 3, "mode", "nearest")
        if mode not in ("nearest", "bilinear") or argument(node, 6, "antialias") or len(examples.shape(node)) != 4:
            return False
    if node.target in (F.adaptive_max_pool1d, F.adaptive_max_pool2d) and math.prod(examples.shape(node)[2:]) > 1:
        return False
    if node.target is wrappers.global_max_pool:
        return len(examples.shape(node)) < 5
    if node.target is F.cross_entropy:  # With class weights, label smoothing selects by a mask.
        return len(examples.shape(argument(node, 0, "input"))) == 2 and argument(node, 2, "weight") is None
    if effects.name(node) == "pad":
        return argument(node, 2, "mode", "constant") == "constant"
    return node.target in those(Is.COMPILED) and effects.is_fresh(node) and "rounding_mode" not in node.kwargs


def views(node: Node) -> bool:
    """Whether it may be in a piece, and may return its input's memory."""
    first: Any = node.args[0] if effects.is_call(node) and node.args else None
    if node.target is operator.getitem and not effects.is_tensor(first):
        return isinstance(first, Node) and views(first) and effects.is_tensor(node)
    if (
        not (examples.is_floating(first) and _has_plain_inputs(node))
        or effects.overwritten(node)
        or "is unpacked" in first.meta
    ):
        return False
    if node.target is operator.getitem:
        return all(index is None or index is Ellipsis or type(index) in (int, slice) for index in effects.indices(node))
    if node.target is F.dropout:
        return effects.drops_nothing(node)
    if node.target in _CASTS or node.target == "contiguous":
        return examples.is_floating(node) and not _copies(node)
    return node.target in those(Is.VIEW) and (
        not effects.is_tensor(node) or example_value(node).dtype == example_value(first).dtype
    )


def rounds(node: Node) -> bool:
    """Whether it casts to fewer bits. Inductor would skip that for a user in the same kernel."""
    source: Any = node.args[0] if node.target in _CASTS else node
    return (
        source is not node
        and _copies(node)
        and example_value(node).dtype.itemsize <= example_value(source).dtype.itemsize
    )


def _copies(node: Node) -> bool:
    source = example_value(node.all_input_nodes[0])
    if node.target == "contiguous":
        return examples.strides(node) != examples.strides(node.all_input_nodes[0])
    return example_value(node).dtype != source.dtype


def _has_plain_inputs(node: Node) -> bool:
    """Integers, and tensors on its own device."""
    values = [example_value(value) for value in node.all_input_nodes]
    tensors = [value for value in (*values, example_value(node)) if isinstance(value, torch.Tensor)]
    plain = all(is_plain(tensor) and not tensor.is_complex() for tensor in tensors)
    known = all(isinstance(value, torch.Tensor | torch.SymInt | int) for value in values)
    return effects.is_call(node) and bool(values) and known and plain and len({t.device for t in tensors}) == 1
