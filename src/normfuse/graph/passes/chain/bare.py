"""Makes a chain of a convolution that has no norm and needs no gradient, with its bias, residual and activation."""

from torch.fx import Graph, Node

from normfuse.graph.ir.conv import Convolution
from normfuse.graph.ir.fusion import Fusion, fusion_at, unlowered
from normfuse.graph.ir.hazards import Hazards
from normfuse.graph.passes.chain import chains
from normfuse.graph.passes.layout import examples, rules
from normfuse.ops.chain.norms import Norm
from normfuse.ops.chain.operands import Operands
from normfuse.ops.chain.spec import ChainSpec
from normfuse.ops.routes.inference.product import ProductPlan
from normfuse.runtime.compat.fx import example_value

_BARE = ChainSpec(Norm("identity", False), replaces_eager=True, keeps_order=True)


def find_bare_convolutions(graph: Graph) -> None:
    calls = [call for call in map(rules.read_convolution, graph.nodes) if call and _suits(call)]
    chained = [(call, _chain_after(call.node)) for call in calls]
    hazards = Hazards(graph)
    for call, fusion in chained:
        chains.extend(fusion, hazards)
        may_wait = call.bias is not None and hazards.can_wait(call.node, fusion.node, [call.bias])
        if fusion.spec.residual or fusion.spec.activation or (may_wait and _is_our_product(call)):
            if may_wait:  # If cuDNN runs the convolution, it would add the bias in a pass of its own.
                fusion.update(fusion.spec, bias=call.bias)
                call.set_bias(None)
        else:
            hazards.same_memory(call.node, fusion.node)
            fusion.node.replace_all_uses_with(call.node)
            graph.erase_node(fusion.node)


def _suits(call: Convolution) -> bool:
    """A norm takes the bias of the convolution before it. And no chain without a norm has a backward pass."""
    node = call.node
    is_normalized = any((fusion := fusion_at(user)) and fusion.operands.x is node for user in node.users)
    return examples.numel(node) > 0 and not (is_normalized or example_value(node).requires_grad)


def _chain_after(node: Node) -> Fusion:
    users = list(node.users)
    with node.graph.inserting_after(node):
        chain = node.graph.create_node("call_function", unlowered, name=f"{node.name}_chain")
    chain.meta = {key: value for key, value in node.meta.items() if key != rules.MOVED}
    Fusion.put(chain, _BARE, Operands(node))
    for user in users:
        user.replace_input_with(node, chain)
    return chain.meta["fusion"]


def _is_our_product(call: Convolution) -> bool:
    values = map(example_value, (call.x, call.weight, call.node))
    return ProductPlan.why_never(_BARE._replace(conv=call.conv), *values, False) is None  # type: ignore[call-arg]
