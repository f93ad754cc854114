"""Gives the depthwise kernels the convolutions that no chain has taken."""

from torch.fx import Graph

from normfuse.graph.passes.conv import read_conv
from normfuse.graph.passes.layout import rules
from normfuse.ops.neighbours import depthwise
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
