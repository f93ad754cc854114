"""Reads max-pools, and gives our kernels those that no chain took."""

from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Graph

from normfuse.graph.ir import effects
from normfuse.graph.ir.fusion import fusion_at
from normfuse.graph.passes.layout import examples
from normfuse.ops.chain.spec import Pool, literal
from normfuse.ops.small import max_pool

MAX_POOLS = {F.max_pool2d, torch.max_pool2d}
SMALLEST = 1 << 20
"""Elements of the input. A smaller one does not repay its compilation."""


def read_pool(input: Any, *arguments: Any, return_indices: Any = False, **named: Any) -> Pool:
    return Pool(*literal(Pool(*arguments[: len(Pool._fields)], **named)))


def replace_pools(graph: Graph) -> None:
    """Inductor's backward is slow where windows overlap. Elsewhere it may join a pool to the operators before it."""
    for node in [node for node in graph.nodes if node.target in MAX_POOLS and examples.is_floating(node)]:
        x, *others = node.all_input_nodes
        if others or not effects.is_channels_last(x) or examples.numel(x) < SMALLEST:
            continue
        pool = read_pool(*node.args, **node.kwargs)
        if max_pool.suits(pool) and (fusion_at(x) or max_pool.overlaps(pool)):
            node.target, node.args, node.kwargs = max_pool.max_pool, (x, *pool), {}
