"""Takes into a chain what comes before its norm: the convolution or only its bias, and a residual unit's shortcut."""

from typing import Any

from torch.fx import Graph

from normfuse.graph.ir import effects
from normfuse.graph.ir.conv import Convolution, read
from normfuse.graph.ir.fusion import Aside, Fusion, fusion_at, fusions
from normfuse.graph.ir.hazards import Hazards
from normfuse.graph.ir.operators import PRODUCTS
from normfuse.graph.passes.layout.rules import MOVED
from normfuse.ops.chain.dispatch import why_conv_is_left_out
from normfuse.ops.chain.spec import ChainSpec, Conv
from normfuse.runtime.compat.fx import example_value, is_plain, set_example_value


def absorb_convs(graph: Graph) -> None:
    hazards = Hazards(graph)
    for fusion in fusions(graph):
        source = fusion.operands.x
        if fusion.spec.conv or source.target not in PRODUCTS or fusion.why_not(conv=Conv("conv")):
            continue
        call = read(source) if effects.is_fresh(source) else None
        if reason := _why_not_absorbed(fusion, call, hazards):
            fusion.remarks.append(Aside(reason))
        elif call:
            weight = call.weight
            if call.weight_is_matrix:
                with graph.inserting_before(fusion.node):
                    weight = graph.call_method("t", (weight,))
                set_example_value(weight, example_value(call.weight).t())
                hazards.same_memory(weight, call.weight)
            fusion.update(_with(fusion.spec, call), x=call.x, conv_weight=weight, conv_bias=call.bias)
            if MOVED in source.meta:
                fusion.node.meta[MOVED] = True
            graph.erase_node(source)


def _with(spec: ChainSpec, call: Convolution) -> ChainSpec:
    is_fixed = all(type(size) is int for node in (call.x, call.weight) for size in example_value(node).shape)
    return spec._replace(conv=call.conv, has_fixed_sizes=is_fixed and not spec.norm.training)


def _why_not_absorbed(fusion: Fusion, call: Convolution | None, hazards: Hazards) -> str | None:
    source = fusion.operands.x
    if call is None or call.method != "library" or call.conv.kind == "conv_transpose":
        return "the kernels do not have this kind of convolution"
    if not (effects.is_tensor(call.x) and effects.is_tensor(call.weight)):
        return "the product's operands are not tensors"
    x, weight, y = map(example_value, (call.x, call.weight, source))
    if x.dim() != weight.dim() or (
        call.bias and not effects.may_be_equal(example_value(call.bias).shape, y.shape[1:2])
    ):
        return "the convolution's input is not a batch of channels, or its bias broadcasts"
    # One that no route would take stays where it is, and costs the CPU nothing more.
    if reason := why_conv_is_left_out(_with(fusion.spec, call), x, weight, y, example_value(fusion.node).requires_grad):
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
        shared = t.running_mean is not None and t.running_mean is fusion.operands.running_mean
        suits = spec.replaces_eager == fusion.spec.replaces_eager and not (shared or fusion.why_not(shortcut=spec))
        suits = suits and not (_loses_its_epilogue(fusion, "adds_deferred") or _loses_its_epilogue(other, "deferred"))
        if suits and hazards.can_wait(other.node, fusion.node, t.inputs, t.buffers):
            fusion.update(fusion.spec._replace(shortcut=spec), residual=None)
            fusion.node.args, fusion.shortcut = (fusion.operands, t), other
            graph.erase_node(other.node)


def _loses_its_epilogue(fusion: Fusion, role: Any) -> bool:
    """In inference, two convolutions with epilogues are faster than a residual unit without them."""
    t, y = fusion.operands, example_value(fusion.node)
    if fusion.spec.conv is None or fusion.spec.norm.training or y.requires_grad:
        return False
    spec = fusion.spec._replace(role=role)
    return bool(why_conv_is_left_out(spec, example_value(t.x), example_value(t.conv_weight), y, False))


def absorb_biases(graph: Graph) -> None:
    """A library would add its bias in a pass of its own, and sum that bias's gradient in another."""
    hazards = Hazards(graph)
    for fusion in fusions(graph):
        spec, source = fusion.spec, fusion.operands.x
        call = read(source) if fusion.reads_once(source) and not fusion.why_not(input_bias=True) else None
        is_kept = spec.norm.kind == "batch" and not (spec.norm.training or spec.pre_activation)
        if call is None or call.weight_is_matrix or (is_kept and example_value(fusion.node).requires_grad):
            continue
        x, weight, bias = call.x, call.weight, call.bias
        if not all(effects.is_tensor(v) and is_plain(example_value(v)) for v in (x, weight, bias)):
            continue
        per_channel = effects.may_be_equal(example_value(bias).shape, example_value(source).shape[1:2])
        batched = example_value(x).dim() == example_value(weight).dim()
        if per_channel and batched and hazards.can_wait(source, fusion.node, [bias]):
            call.set_bias(None)
            if spec.embedding:
                fusion.operands.input_bias.update_arg(1, bias)
            else:
                fusion.update(spec._replace(input_bias=True), input_bias=bias)
