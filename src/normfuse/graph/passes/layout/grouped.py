"""Replaces the depthwise and grouped convolutions that no chain has taken, and that cuDNN runs slowly."""

from torch.fx import Graph

from normfuse.graph.passes.chain.conv import read_conv
from normfuse.graph.passes.layout import examples, rules
from normfuse.ops.conv import depthwise
from normfuse.ops.conv.grouped import grouped
from normfuse.runtime.compat.fx import example_value


def replace_depthwise(graph: Graph) -> None:
    """It follows the passes that know convolutions by their targets.

    The bias stays with the convolution, whose kernels add it and sum its gradient in passing. The new node is still a
    product, so a piece can take its input's cast.
    """
    for node in graph.nodes:
        call = read_conv(node) if rules.read_convolution(node) else None
        if call and depthwise.may_take(call.conv, *map(example_value, (call.x, call.weight, node))):
            node.target, node.meta["depthwise"] = depthwise.convolve, True
            node.args, node.kwargs = (call.x, call.weight, call.bias, tuple(call.conv)), {}


def replace_grouped(graph: Graph) -> None:
    for node in graph.nodes:
        conv = rules.read_convolution(node)
        if not (conv and rules.is_regrouped(conv) and examples.has_channels_inside(conv.x)):
            continue
        if call := read_conv(node):
            node.target, node.kwargs = grouped.convolve, {}
            node.args = (call.x, call.weight, call.bias, call.conv[1:4], conv.groups)
