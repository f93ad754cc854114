"""Gives convolutions and Linears their weights ready cast and permuted, from one launch."""

import itertools
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.fx import Graph, Node

from normfuse.graph.ir.conv import read
from normfuse.graph.ir.fusion import fusion_at
from normfuse.graph.ir.hazards import Hazards
from normfuse.graph.ir.reach import Reach, outputs_reached
from normfuse.graph.passes.layout import examples, rules
from normfuse.graph.passes.layout.rules import MOVED
from normfuse.ops.conv.convolve import convolve
from normfuse.ops.layout.weights import weights
from normfuse.ops.layout.weights.plan import Form
from normfuse.runtime.compat.fx import example_value, set_example_value

GROUPS = 6
"""Gradients leave in about this many groups of equal size, so that DDP's all-reduce overlaps the rest of backward."""
SMALLEST_GROUP = 1 << 19
"""Elements. A smaller group is not worth its launch."""


class Use(NamedTuple):
    """A tensor in a form, and the nodes that read it so, in order."""

    tensor: Node
    form: Form
    users: list[Node]


def prepare_weights(graph: Graph) -> None:
    hazards = Hazards(graph)
    batches: list[list[Use]] = []
    current: dict[tuple[Node, Form], Use] = {}
    for node in graph.nodes:
        for tensor, form in _operands(node):
            start = batches[-1][0].users[0] if batches else None
            ready = start is not None and tensor < start and hazards.can_wait(start.prev, node, [tensor])
            if not ready or example_value(tensor).device != example_value(batches[-1][0].tensor).device:
                batches.append([])
                current.clear()
            # Autocast keeps only a leaf's cast. Of any other tensor, the uses' gradients add up in its own precision.
            if (tensor, form) not in current or tensor.op != "placeholder":
                current[tensor, form] = Use(tensor, form, [])
                batches[-1].append(current[tensor, form])
            current[tensor, form].users.append(node)
    reach = outputs_reached(graph) if batches else {}
    counts = itertools.accumulate(1 if (f := fusion_at(n)) and f.spec.norm.synchronized else 0 for n in graph.nodes)
    collectives = dict(zip(graph.nodes, counts, strict=True))
    for batch in batches:
        _insert(graph, _groups(batch, reach, collectives))


def _operands(node: Node) -> Iterator[tuple[Node, Form]]:
    """The weights and biases that `node` would cast or permute."""
    found: list[tuple[Any, bool]] = []
    if fusion := fusion_at(node):
        for (spec, t), own in zip(fusion.branches(), (fusion, fusion.shortcut or fusion), strict=False):
            if spec.conv and spec.conv.kind == "conv" and spec.replaces_eager:
                found.append((t.conv_weight, MOVED in own.node.meta))
    elif conv := read(node) if node.target is convolve else rules.read_convolution(node):
        found = [(conv.weight, MOVED in node.meta), (conv.bias, False)]
    elif node.target in (F.linear, torch.addmm) and examples.is_floating(node) and example_value(node).requires_grad:
        # In inference, all copies at once would need more memory than eager does.
        found = [(value, False) for value in node.all_input_nodes if _is_parameter(value)]
    for tensor, channels_last in found:
        if (
            examples.is_floating(tensor)
            and examples.numel(tensor)
            and rules.chooses_layouts(example_value(node).device)
        ):
            form = Form(example_value(node).dtype, channels_last)
            if channels_last or example_value(tensor).dtype != form.dtype:
                yield tensor, form


def _is_parameter(value: Node) -> bool:
    source = value.all_input_nodes[0] if value.target == "detach" else value
    return source.op == "placeholder" and isinstance(example_value(source), torch.nn.Parameter)


def _groups(batch: list[Use], reach: Reach, collectives: dict[Node, int]) -> list[list[Use]]:
    """One launch converts a group's gradients only if it gets them all, so its weights serve the same outputs.

    No group spans a norm's collective, since all ranks must have DDP's collectives in the same places among those.
    """
    limit = max(sum(examples.numel(use.tensor) for use in batch) / GROUPS, SMALLEST_GROUP)
    groups: list[list[Use]] = []
    unfilled: dict[Any, tuple[list[Use], int]] = {}
    for use in batch:
        key = frozenset().union(*map(reach.__getitem__, use.users)) or use.tensor, collectives[use.users[0]]
        group, size = unfilled.pop(key, ([], 0))
        if not group:
            groups.append(group)
        group.append(use)
        if (size := size + examples.numel(use.tensor)) < limit:
            unfilled[key] = group, size
    return groups


def _insert(graph: Graph, groups: list[list[Use]]) -> None:
    forms: Any = tuple(tuple(tuple(use.form) for use in group) for group in groups)
    with graph.inserting_before(groups[0][0].users[0]):
        tensors = (use.tensor for group in groups for use in group)
        prepared = graph.call_function(weights.prepare, (forms, *tensors))
    set_example_value(prepared, example_value(groups[0][0].tensor))
    for number, group in enumerate(groups):
        with graph.inserting_before(group[0].users[0]):
            attached = graph.call_function(weights.attach, (prepared, number, *(use.tensor for use in group)))
            items = [graph.call_function(operator.getitem, (attached, index)) for index in range(len(group))]
        for item, (tensor, form, users) in zip(items, group, strict=True):
            examples.restyle(item, example_value(tensor), form.channels_last or None, form.dtype)
            for user in users:
                user.replace_input_with(tensor, item)
        set_example_value(attached, tuple(map(example_value, items)))
