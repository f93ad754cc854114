"""Replaces the depthwise and grouped convolutions that no chain has taken, and that cuDNN runs slowly."""

from torch.fx import Graph

from normfuse.graph.passes.layout import examples, rules
from normfuse.ops.conv import depthwise
from normfuse.runtime.compat.fx import example_value


def replace_grouped(graph: Graph) -> None:
    """A depthwise one keeps its bias, which its kernels add, and whose gradient they sum, in passing."""
    for call in filter(None, map(rules.read_convolution, graph.nodes)):
        if depthwise.may_take(call.conv, *map(example_value, (call.x, call.weight, call.node))):
            call.node.meta["convolution"] = True
            call.rewrite(method="depthwise")
        elif rules.is_regrouped(call) and examples.has_channels_inside(call.x):
            call.rewrite(method="grouped")
