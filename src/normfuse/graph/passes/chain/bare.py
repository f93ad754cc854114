"""Makes a chain of a convolution that has no norm and needs no gradient, with its bias, residual and activation."""

from torch.fx import Graph, Node

from normfuse.graph.ir.conv import Convolution, read
from normfuse.graph.ir.fusion import Fusion, fusion_at, unlowered
from normfuse.graph.ir.hazards import Hazards
from normfuse.graph.ir.operators import Is, those
from normfuse.graph.passes.chain import chains
from normfuse.graph.passes.layout import examples, rules
from normfuse.ops.chain.dispatch import why_conv_is_left_out
from normfuse.ops.chain.norms import Norm
from normfuse.ops.chain.operands import Operands
from normfuse.ops.chain.spec import ChainSpec
from normfuse.ops.conv.narrow.convolution import forward_pass
from normfuse.ops.conv.narrow.tuning import NARROW
from normfuse.runtime.compat.fx import example_value

SMALLEST = 1 << 20
"""Elements of a result for which a pass that only adds the bias repays its compilation."""
_BARE = ChainSpec(Norm("identity", False), replaces_eager=True, keeps_order=True)


def find_bare_convolutions(graph: Graph) -> None:
    chained = [(call, _chain_after(call.node)) for call in list(filter(None, map(_read_bare, graph.nodes)))]
    hazards = Hazards(graph)
    ours = {fusion.node for call, fusion in chained if _is_our_product(call)}
    """These add their own bias, and so can add their residual's too."""
    for _, fusion in sorted(chained, key=lambda pair: pair[1].node not in ours):  # They take a sum of two.
        chains.extend(fusion, hazards)
    for call, fusion in chained:
        is_extended = fusion.spec.residual or fusion.spec.activation
        if fusion.node in ours and (is_extended or call.bias is not None):
            continue
        adder = None if is_extended else _adder(fusion, ours)
        may_wait = call.bias is not None and hazards.can_wait(call.node, (adder or fusion).node, [call.bias])
        keeps = is_extended or (may_wait and not adder and _gains_by_its_bias(call, fusion))
        if may_wait and (keeps or adder):  # cuDNN would add the bias in a pass of its own.
            (adder or fusion).update((adder or fusion).spec, bias=call.bias)
            call.set_bias(None)
        if not keeps:
            hazards.same_memory(call.node, fusion.node)
            fusion.node.replace_all_uses_with(call.node)
            graph.erase_node(fusion.node)


def _adder(fusion: Fusion, among: set[Node]) -> Fusion | None:
    """The chain that alone reads this one, as its residual."""
    other = fusion_at(next(iter(among & fusion.node.users.keys()), None))
    return other if other and other.reads_once(fusion.node) and other.operands.residual is fusion.node else None


def _read_bare(node: Node) -> Convolution | None:
    """A norm takes the bias of the convolution before it. And a chain without a norm has no backward pass."""
    call = rules.read_convolution(node) or (read(node) if rules.ADDS_BIAS_APART in node.meta else None)
    if call is None or example_value(node).requires_grad or not examples.numel(node):
        return None
    if chains.hides_its_format(node):
        return None
    is_normalized = all((fusion := fusion_at(user)) and fusion.operands.x is node for user in node.users)
    # No route takes these, but the narrow kernels have an ending of their own.
    is_narrow = rules.is_transposed(call) and forward_pass(call.conv) in rules.narrow_passes(call)
    return None if is_normalized or is_narrow or rules.wants_fourth_channel(call) else call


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
    x, weight, y = map(example_value, (call.x, call.weight, call.node))
    is_product = max(examples.shape(call.weight)[2:]) == 1
    return is_product and not why_conv_is_left_out(_BARE._replace(conv=call.conv), x, weight, y, False)


def _gains_by_its_bias(call: Convolution, fusion: Fusion) -> bool:
    """Our pass takes half the time of PyTorch's. But a piece, or the narrow kernel after upsampling, may need none."""
    is_free = any(user.target in those(Is.COMPILED) for user in fusion.node.users)
    is_free = is_free or (call.method != "library" and min(rules.channels(call)) <= NARROW)
    return not is_free and examples.numel(call.node) >= SMALLEST
