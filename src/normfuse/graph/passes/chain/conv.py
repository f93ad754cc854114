"""Takes into a chain what comes before its norm: the convolution or only its bias, and a residual unit's shortcut."""

from typing import Any, NamedTuple

import torch.nn.functional as F
from torch.fx import Graph, Node

from normfuse.graph.ir import effects
from normfuse.graph.ir.fusion import Fusion, fusion_at, fusions
from normfuse.graph.ir.hazards import Hazards
from normfuse.graph.passes.layout.rules import MOVED
from normfuse.ops.chain.dispatch import why_conv_is_left_out
from normfuse.ops.chain.spec import Conv, literal
from normfuse.ops.conv.stem import stem
from normfuse.ops.layout import wrappers
from normfuse.runtime.compat.fx import example_value, is_plain, set_example_value

_MATRIX_PRODUCTS, _ADDMM = effects.targets("matmul mm"), effects.targets("addmm")
_BIASED = {stem.convolve, wrappers.conv1d, wrappers.conv_transpose1d} | effects.targets(
    "linear conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d"
)


class ConvCall(NamedTuple):
    x: Any
    weight: Any
    bias: Any
    conv: Conv
    transposed: bool = False
    """Whether the weight is (K, N), as in `x @ W`."""


def read_conv(node: Node) -> ConvCall | None:
    def linear(input: Any, weight: Any, bias: Any = None) -> ConvCall:
        return ConvCall(input, weight, bias, Conv("linear"))

    def conv(input: Any, weight: Any, bias: Any = None, *geometry: Any, **named: Any) -> ConvCall | None:
        fixed = set(node.all_input_nodes) <= {input, weight, bias}
        return ConvCall(input, weight, bias, Conv(*literal(Conv("conv", *geometry, **named)))) if fixed else None

    if node.target is F.linear:
        return linear(*node.args, **node.kwargs)
    if node.target in (F.conv1d, F.conv2d, F.conv3d):
        return conv(*node.args, **node.kwargs)
    if node.target is wrappers.conv1d:
        return conv(*node.args, **node.kwargs, channels_last=True)
    if node.target in _MATRIX_PRODUCTS and len(node.args) == 2 and not node.kwargs:
        return linear(*node.args)._replace(transposed=True)
    if node.target in _ADDMM and len(node.args) == 3 and not node.kwargs:
        bias, x, weight = node.args
        return linear(x, weight, bias)._replace(transposed=True)
    return None


def absorb_convs(graph: Graph) -> None:
    hazards = Hazards(graph)
    for fusion in fusions(graph):
        source = fusion.operands.x
        if fusion.spec.norm.kind != "batch" or fusion.spec.pre_activation:
            continue
        if fusion.spec.conv or not (source.target in effects.PRODUCTS or source.target is stem.convolve):
            continue
        call = read_conv(source) if effects.is_fresh(source) else None
        if reason := _why_not_absorbed(fusion, call, hazards):
            fusion.remarks.append(reason)
        elif call:
            weight = call.weight
            if call.transposed:
                with graph.inserting_before(fusion.node):
                    weight = graph.call_method("t", (weight,))
                set_example_value(weight, example_value(call.weight).t())
                hazards.same_memory(weight, call.weight)
            fusion.update(fusion.spec._replace(conv=call.conv), x=call.x, conv_weight=weight, conv_bias=call.bias)
            if MOVED in source.meta:
                fusion.node.meta[MOVED] = True
            graph.erase_node(source)


def _why_not_absorbed(fusion: Fusion, call: ConvCall | None, hazards: Hazards) -> str | None:
    source = fusion.operands.x
    if call is None or not (effects.is_tensor(call.x) and effects.is_tensor(call.weight)):
        return "the kernels do not have this kind of convolution"
    x, weight, y = map(example_value, (call.x, call.weight, source))
    if x.dim() != weight.dim() or (
        call.bias and not effects.may_be_equal(example_value(call.bias).shape, y.shape[1:2])
    ):
        return "the convolution's input is not a batch of channels, or its bias broadcasts"
    # One that no route would take stays where it is, and costs the CPU nothing more.
    spec = fusion.spec._replace(conv=call.conv)
    if reason := why_conv_is_left_out(spec, x, weight, y, example_value(fusion.node).requires_grad):
        return reason
    if not fusion.reads_once(source):
        return "the convolution's result is used elsewhere too"
    if not hazards.can_wait(source, fusion.node, (call.x, call.weight, call.bias)):
        return "an operator before the norm may write to the convolution's tensors"
    return None


def absorb_shortcuts(graph: Graph) -> None:
    """Makes one residual unit of a chain and the bare norm that it adds."""
    hazards = Hazards(graph)
    for fusion in fusions(graph):
        other = fusion_at(fusion.operands.residual)
        if other is None or not fusion.reads_once(other.node):
            continue
        spec, t = other.spec, other.operands
        special = any(
            one.norm.kind != "batch" or one.norm.synchronized or one.norm.cumulative or one.extras
            for one in (fusion.spec, spec)
        )
        bare = not (spec.residual or spec.activation or spec.pool) and spec.replaces_eager == fusion.spec.replaces_eager
        shared = t.running_mean is not None and t.running_mean is fusion.operands.running_mean
        if bare and not special and not shared and hazards.can_wait(other.node, fusion.node, t.inputs, t.buffers):
            fusion.update(fusion.spec._replace(shortcut=spec), residual=None)
            fusion.node.args, fusion.shortcut = (fusion.operands, t), other
            graph.erase_node(other.node)


def absorb_biases(graph: Graph) -> None:
    """A library would add its bias in a pass of its own, and sum that bias's gradient in another."""
    hazards = Hazards(graph)
    for fusion in fusions(graph):
        spec, source = fusion.spec, fusion.operands.x
        if spec.conv or spec.shortcut or spec.norm.synchronized or not (spec.norm.training or spec.pre_activation):
            continue
        if source.op != "call_function" or source.target not in _BIASED or len(source.args) < 3:
            continue
        x, weight, bias, *others = source.args
        if not fusion.reads_once(source) or not all(
            effects.is_tensor(v) and is_plain(example_value(v)) for v in (x, weight, bias)
        ):
            continue
        per_channel = effects.may_be_equal(example_value(bias).shape, example_value(source).shape[1:2])
        batched = example_value(x).dim() == example_value(weight).dim()
        if per_channel and batched and hazards.can_wait(source, fusion.node, [bias]):
            source.args = (x, weight, None, *others)
            if spec.input_bias:
                fusion.operands.conv_bias.update_arg(1, bias)
            else:
                fusion.update(spec._replace(input_bias=True), conv_bias=bias)
