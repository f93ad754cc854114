"""The passes over a captured graph, in their order. They build and refine `Fusion`s, which `lower` makes runnable."""

import logging
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch.fx import Graph, GraphModule

from normfuse.graph.ir.fusion import fusions
from normfuse.graph.options import Options
from normfuse.graph.passes.canonical import canonicalize, checkpoints, frozen, masks, small_ops, spellings
from normfuse.graph.passes.chain import bare, chains, conv, inputs, neighbours, pools, results
from normfuse.graph.passes.layout import activations, concat, grouped, narrow, padding, precision, upsampling, weights
from normfuse.graph.passes.pieces import pieces
from normfuse.graph.passes.rows import attention, biases, branches, heads, norms, patches, products, transposes
from normfuse.runtime import backend

_log = logging.getLogger("normfuse.passes")


class Pass(NamedTuple):
    name: str
    run: Callable[[Graph, Options], None]
    before_a_compiler: bool = True
    """If not, Inductor does such work itself."""
    is_required: bool = False
    option: str | None = None
    """The one that switches it on or off, whatever NORMFUSE_SKIP_PASSES says."""


def _pass(run: Callable[[Graph], None], **traits: Any) -> Pass:
    return Pass(run.__name__, lambda graph, options: run(graph), **traits)


def _lower(graph: Graph, options: Options) -> None:
    for fusion in fusions(graph):
        fusion.node.target = options.make(fusion.spec)


PASSES = (
    _pass(canonicalize.name_each_value, is_required=True),
    _pass(canonicalize.mark_unsure_strides, is_required=True),
    _pass(canonicalize.find_norms),
    _pass(frozen.find_frozen_norms, before_a_compiler=False),
    _pass(spellings.respell),
    _pass(small_ops.replace_small_ops),
    _pass(masks.drop_plain_masks, before_a_compiler=False),
    _pass(patches.multiply_patches, before_a_compiler=False, option="layout"),
    _pass(precision.store_in_half, before_a_compiler=False),
    Pass("move_to_channels_last", activations.move_to_channels_last, before_a_compiler=False, option="layout"),
    _pass(upsampling.replace_upsampling, before_a_compiler=False),
    _pass(chains.extend_chains),
    _pass(inputs.absorb_inputs),
    _pass(inputs.copy_overwritten_inputs, is_required=True),
    _pass(results.keep_channels_last, option="layout"),
    _pass(results.narrow_results),
    _pass(upsampling.fold_upsampling, before_a_compiler=False, option="layout"),
    _pass(narrow.convert_inputs, before_a_compiler=False, option="layout"),
    _pass(bare.find_bare_convolutions, before_a_compiler=False),
    _pass(conv.absorb_convs),
    _pass(conv.absorb_shortcuts),
    _pass(conv.absorb_biases),
    _pass(neighbours.absorb_gates, before_a_compiler=False),
    _pass(pools.replace_pools, before_a_compiler=False),
    _pass(concat.join_in_place, before_a_compiler=False),
    _pass(results.fork_in_half, before_a_compiler=False),
    _pass(neighbours.relay_inputs, before_a_compiler=False),
    _pass(neighbours.fork_results),
    _pass(neighbours.replace_broadcasts, before_a_compiler=False),
    _pass(transposes.copy_transposed, before_a_compiler=False, option="layout"),
    _pass(attention.simplify_attention, before_a_compiler=False, option="layout"),
    _pass(norms.find_row_norms),
    _pass(norms.narrow_rows),
    _pass(norms.fork_rows, before_a_compiler=False),
    Pass("absorb_branches", branches.absorb_branches),
    _pass(norms.fork_sums, before_a_compiler=False),
    _pass(biases.hold_biases, before_a_compiler=False),
    _pass(branches.relay_streams, before_a_compiler=False),
    _pass(weights.prepare_weights, before_a_compiler=False),
    _pass(padding.pad_channels, before_a_compiler=False, option="layout"),
    Pass("replace_narrow", narrow.replace_narrow),
    _pass(grouped.replace_grouped, before_a_compiler=False, option="layout"),
    _pass(heads.arrange_heads, before_a_compiler=False),
    Pass("compile_pieces", pieces.hand_over, before_a_compiler=False, option="inductor"),
    _pass(products.replace_linears, before_a_compiler=False),
    Pass("lower", _lower, is_required=True),
)
OPTIONAL = [one.name for one in PASSES if not one.is_required]


def rewrite(module: GraphModule, options: Options) -> list[Graph]:
    """Fuses what it can, in place. Returns the graph and those of its checkpointed parts."""
    skipped, modules = backend.skipped_passes(OPTIONAL), list(_with_parts(module, options.compiled))
    for part in modules:
        for one in PASSES:
            is_wanted = options.choices.get(one.option or "", one.name not in skipped)
            if is_wanted and (one.before_a_compiler or not options.compiled):
                one.run(part.graph, options)
                _log.debug("after %s:\n%s", one.name, part.graph)
        part.recompile()
    return [part.graph for part in modules]


def _with_parts(module: GraphModule, compiled: bool) -> Iterator[GraphModule]:
    for body in checkpoints.bodies(module, compiled):
        yield from _with_parts(body, compiled)
    yield module
