"""Pads with zeros the channel counts that would keep cuDNN off the tensor cores, or our stem's loads unaligned."""

import torch.nn.functional as F
from torch.fx import Graph, Node

from normfuse.graph.ir.conv import Convolution
from normfuse.graph.passes.layout import examples, rules
from normfuse.ops.layout.convert.convert import convert
from normfuse.runtime.compat.fx import example_value


def pad_channels(graph: Graph) -> None:
    for node in list(graph.nodes):
        conv = rules.read_convolution(node)
        conv = conv if conv and (rules.MOVED in node.meta or rules.wants_fourth_channel(conv)) else None
        fixed = conv and all(type(size) is int for size in example_value(conv.weight).shape)
        if conv and fixed and (padded := rules.padded_channels(conv, *_copied_sides(conv))) != rules.channels(conv):
            _pad(conv, *padded)


def _copied_sides(conv: Convolution) -> tuple[bool, bool]:
    """Whether its input is a conversion of its own, and whether its output goes only to one."""
    return conv.x.target is convert and len(conv.x.users) == 1, [user.target for user in conv.node.users] == [convert]


def _pad(conv: Convolution, inputs: int, outputs: int) -> None:
    node, x, (own_inputs, own_outputs) = conv.node, conv.x, rules.channels(conv)
    copies_input, copies_output = _copied_sides(conv)
    if inputs != own_inputs and copies_input:
        node.replace_input_with(x, examples.converted(x.all_input_nodes[0], x, True, conv.dtype, inputs))
        node.graph.erase_node(x)
    elif inputs != own_inputs:
        node.replace_input_with(x, examples.converted(x, node, True, conv.dtype, inputs))
    _pad_leading(conv.weight, node, (inputs, outputs) if rules.is_transposed(conv) else (outputs, inputs))
    if outputs == own_outputs:
        return
    if conv.bias is not None:
        _pad_leading(conv.bias, node, (outputs,))
    users, value = list(node.users), example_value(node)
    examples.restyle(node, value, True, sizes=(value.shape[0], outputs, *value.shape[2:]))
    if copies_output:
        return users[0].update_arg(3, own_outputs)
    cut = examples.converted(node, node.next, True, channels=own_outputs)
    for user in users:
        user.replace_input_with(node, cut)


def _pad_leading(tensor: Node, user: Node, leading: tuple[int, ...]) -> None:
    like = example_value(tensor)
    sizes = (*leading, *like.shape[len(leading) :])
    amounts = tuple(amount for new, old in zip(sizes[::-1], like.shape[::-1], strict=True) for amount in (0, new - old))
    with user.graph.inserting_before(user):
        padded = user.graph.call_function(F.pad, (tensor, amounts))
    examples.restyle(padded, like, len(sizes) > 2, sizes=sizes)
    user.replace_input_with(tensor, padded)
