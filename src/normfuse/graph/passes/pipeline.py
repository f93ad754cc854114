"""The passes over a captured graph, in their order. They build and refine `Fusion`s, which `lower` makes runnable."""

from collections.abc import Callable, Iterator
from typing import Any

from torch.fx import Graph, GraphModule

from normfuse.graph.ir.fusion import fusions
from normfuse.graph.passes.canonical import canonicalize, checkpoints, frozen, small_ops, spellings
from normfuse.graph.passes.chain import chains, conv, inputs, neighbours, results
from normfuse.graph.passes.layout import activations, concat, grouped, padding, precision, weights
from normfuse.graph.passes.pieces import pieces
from normfuse.ops.chain.dispatch import chain_op
from normfuse.ops.chain.spec import ChainSpec

PASSES: tuple[Callable[[Graph], None], ...] = (
    canonicalize.name_each_value,
    canonicalize.find_norms,
    frozen.find_frozen_norms,
    spellings.respell,
    small_ops.replace_small_ops,
    precision.store_in_half,
    activations.move_to_channels_last,
    chains.extend_chains,
    inputs.absorb_inputs,
    inputs.copy_overwritten_inputs,
    results.keep_channels_last,
    results.narrow_results,
    neighbours.rearrange_stems,
    conv.absorb_convs,
    conv.absorb_shortcuts,
    conv.absorb_biases,
    concat.join_in_place,
    results.fork_in_half,
    neighbours.relay_inputs,
    neighbours.fork_results,
    neighbours.replace_broadcasts,
    weights.prepare_weights,
    padding.pad_channels,
    grouped.replace_depthwise,
    grouped.replace_grouped,
)
LEFT_TO_A_COMPILER = {
    frozen.find_frozen_norms,
    results.fork_in_half,
    neighbours.relay_inputs,
    precision.store_in_half,
    activations.move_to_channels_last,
    concat.join_in_place,
    neighbours.replace_broadcasts,
    weights.prepare_weights,
    padding.pad_channels,
    grouped.replace_depthwise,
    grouped.replace_grouped,
}


def rewrite(
    module: GraphModule,
    compiled: bool = False,
    make: Callable[[ChainSpec], Any] = chain_op,
    inductor: bool | None = False,
) -> list[Graph]:
    """Fuses what it can, in place. Returns the graph and those of its checkpointed parts.

    Args:
        compiled: whether a compiler takes the graph next. Otherwise it must run as it is.
        make: gives the operator for a spec.
        inductor: whether Inductor gets the pieces that are left. With None it gets those that are worth it.
    """
    modules = list(_with_parts(module, compiled))
    for part in modules:
        for run in PASSES:
            if not (compiled and run in LEFT_TO_A_COMPILER):
                run(part.graph)
        if inductor is not False:
            pieces.hand_over(part.graph, always=bool(inductor))
        lower(part.graph, make)
        part.recompile()
    return [part.graph for part in modules]


def lower(graph: Graph, make: Callable[[ChainSpec], Any]) -> None:
    for fusion in fusions(graph):
        fusion.node.target = make(fusion.spec)


def _with_parts(module: GraphModule, compiled: bool) -> Iterator[GraphModule]:
    for body in checkpoints.bodies(module, compiled):
        yield from _with_parts(body, compiled)
    yield module
