"""Which pieces repay their compilation. Costs are in bytes that a step could move in the same time."""

import collections
import math

import torch.nn.functional as F
from torch.fx import Graph, Node

from normfuse.graph.ir import effects
from normfuse.graph.ir.operators import CATS, Is, those
from normfuse.graph.passes.layout import examples
from normfuse.graph.passes.pieces.partition import Part
from normfuse.runtime.compat.fx import example_value

FIRST = (1 << 30, 0.02)
"""What all pieces together must save, in bytes and as a share of the graph's. Starting Inductor takes seconds."""
EACH = (1 << 27, 0.002)
"""The same for all copies of one piece, which take a second or two to compile."""
DEVICES = ("cuda",)
_WITH_BACKWARD = 2.5


def worth_compiling(graph: Graph, parts: list[Part], anywhere: bool) -> list[Part]:
    copies = collections.defaultdict(list)
    for part in parts:
        if anywhere or example_value(part.outputs[0]).device.type in DEVICES:
            sizes = tuple(examples.shape(value) for value in part.inputs if effects.is_tensor(value))
            copies[tuple(node.target for node in part.body), sizes].append(part)
    total = sum(_passes(node) * _traffic(node) for node in graph.nodes if effects.is_fresh(node))
    gains = [(sum(map(gain, group)), group) for group in copies.values()]
    gains = [(saved, group) for saved, group in gains if saved >= max(EACH[0], EACH[1] * total)]
    if sum(saved for saved, _ in gains) < max(FIRST[0], FIRST[1] * total):
        return []
    chosen = {part for _, group in gains for part in group}
    return [part for part in parts if part in chosen]


def gain(part: Part) -> float:
    eager = sum(_slowness(node) * _traffic(node) for node in part.computing)
    return _passes(part.outputs[0]) * (eager - sum(map(_bytes, (*part.inputs, *part.outputs))))


def _bytes(value: Node) -> int:
    if not effects.is_tensor(value):
        return 0
    sizes = (size for size, step in zip(examples.shape(value), examples.strides(value), strict=True) if step)
    return math.prod(sizes) * example_value(value).element_size()


def _traffic(node: Node) -> int:
    return sum(map(_bytes, (node, *node.all_input_nodes)))


def _passes(node: Node) -> float:
    return _WITH_BACKWARD if getattr(example_value(node), "requires_grad", False) else 1


def _slowness(node: Node) -> float:
    """Of PyTorch's kernels, against a copy. They are as fast only where all operands lie alike in memory."""
    if node.target in those(Is.POOL, Is.UPSAMPLING):
        return 4
    if node.target is F.layer_norm:
        return 2
    if node.target is F.cross_entropy:  # It stores the log-probabilities, and backward fills a tensor like them.
        return 3
    operands = [value for value in node.all_input_nodes if effects.is_tensor(value) and examples.numel(value) > 1]
    is_reduction = any(examples.numel(value) > examples.numel(node) for value in operands)
    alike = all(
        (examples.shape(v), examples.strides(v)) == (examples.shape(node), examples.strides(node)) for v in operands
    )
    return 1 if alike or is_reduction or node.target in CATS else 2
