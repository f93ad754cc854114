"""The one pass over a captured graph."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.utils.checkpoint import checkpoint

from normfuse.graph import effects
from normfuse.graph.match_batch_norm import Chain, match_chain, match_pool
from normfuse.graph.match_neighbours import is_channels_last, match_average, match_factor, match_offset, match_stem
from normfuse.graph.match_product import can_wait, match_product
from normfuse.graph.match_small import Match, match_small
from normfuse.ops import batch_norm, broadcast, leaky_relu, normalize, pool, product, soft_margin
from normfuse.ops.product import offset, stem
from normfuse.ops.product.unit import unit
from normfuse.runtime import compiler, torch_private
from normfuse.runtime.torch_private import example_value

# A model's own calls of these stay whole in the graph. Traced into, they would be their PyTorch twins. That is
# welcome for batch norm alone, whose twin is matched again and may then fork.
torch.compiler.allow_in_graph([leaky_relu.leaky_relu, normalize.blend_normalize, soft_margin.loss])

NORMS = (batch_norm.chain, product.chain, unit, pool.chain)
"""The fused operators that hold a batch norm. The last two arguments of each are `fork` and `stock`."""
effects.declare_fresh(*NORMS, batch_norm.across_ranks, normalize.blend_normalize, soft_margin.loss)
effects.declare_fresh(stem.convolve, broadcast.average, broadcast.scale, offset.link, offset.move_mean)


class LeaveAlone(Exception):
    """This graph would not behave as the code it was captured from. The message says why."""


def rewrite(
    module: GraphModule, finish: Callable[[Graph], None] = lambda graph: None, compiled: bool = False
) -> GraphModule:
    """Fuses what it can, in place.

    Args:
        finish: gets each rewritten graph, whose fused nodes have "matches" in `meta`.
        compiled: whether a compiler takes the graph next. Otherwise it must run as it is.
    """
    graph = module.graph
    for node in graph.nodes:
        if torch_private.is_usage_log(node.target) and not node.users:  # It would count as an unknown effect.
            graph.erase_node(node)
        elif node.target is compiler.call:
            node.target, node.args = compiler.OPERATORS[node.args[0]], node.args[1:]
        elif compiled and torch_private.is_checkpoint(node.target):
            rewrite(module.get_submodule(node.args[0].target), finish, compiled)  # type: ignore[arg-type]
        elif not compiled and torch_private.is_higher_order(node.target):
            _restore_checkpoint(module, node, finish)
    effects.name_each_value(graph)
    for node in list(graph.nodes):
        if match := match_small(node):
            _replace_small(graph, match)
    fused = [_replace(graph, chain) for node in list(graph.nodes) if (chain := match_chain(node))]
    for node in fused:
        if node.args[5] is True and (arguments := match_stem(source := node.args[0])):  # type: ignore[arg-type]
            source.target, source.args, source.kwargs = stem.convolve, arguments, {}  # type: ignore[union-attr]
    fused = [node for node in fused if node.target is batch_norm.chain and not node.kwargs]
    for node in fused:
        _absorb_product(graph, node)
    for node in fused:  # A shortcut comes earlier than the chain that takes it in.
        _absorb_shortcut(graph, node)
    for node in [node for node in graph.nodes if node.target in NORMS]:
        _drop_offset(graph, node)
        _fork(graph, node)
        if not compiled and is_channels_last(node):  # A compiler fuses these itself.
            _replace_broadcasts(graph, node)
    finish(graph)
    module.recompile()
    return module


def _replace(graph: Graph, chain: Chain) -> Node:
    window = match_pool(chain)
    # Positional arguments only: the call is on every step's critical path.
    arguments = (*chain.call, window or chain.residual, chain.activation, chain.slope, chain.counter, False, True)
    with graph.inserting_before(chain.position):
        target = pool.chain if window else batch_norm.chain
        fused = graph.call_function(target, arguments, {"group": chain.group} if chain.group else {})  # type: ignore[arg-type]
    fused.meta = {**chain.nodes[-1].meta, "matches": [(chain, torch_private.module_path(chain.nodes[0]))]}
    chain.nodes[-1].replace_all_uses_with(fused)
    for node in (*reversed(chain.nodes), chain.increment):
        if node is not None:
            graph.erase_node(node)
    return fused


def _absorb_product(graph: Graph, node: Node) -> None:
    source: Any = node.args[0]
    if found := match_product(source, node):
        matrix = found.matrix
        if found.transposed:
            with graph.inserting_before(node):
                matrix = graph.call_method("t", (matrix,))
            torch_private.set_example_value(matrix, example_value(found.matrix).t())
        node.target, node.args = product.chain, (matrix, found.offset, found.geometry, found.x, *node.args[1:])
        graph.erase_node(source)


def _absorb_shortcut(graph: Graph, node: Node) -> None:
    """Makes one residual unit of a chain and the bare batch norm that it adds."""

    def parts(norm: Node) -> tuple[tuple[Any, ...], Any, Any, Any]:
        *side, residual, activation, slope, counter, _, _ = (None,) * (17 - len(norm.args)) + norm.args
        return (*side, counter), residual, activation, slope

    def updates(side: tuple[Any, ...]) -> set[Any]:
        return {*side[4:6], side[11]} - {None}

    main, other, activation, slope = parts(node)
    if other is None or other.target not in NORMS[:2] or other.kwargs or "matches" not in other.meta:
        return
    if list(other.users) != [node] or node.args.count(other) > 1:
        return
    shortcut, *ending, _ = parts(other)
    if any(ending) or not can_wait(other, node, shortcut, updates(shortcut)):
        return
    node.target, node.args = unit, (main, shortcut, activation, slope, False, True)
    node.meta["matches"] = other.meta["matches"] + node.meta["matches"]
    graph.erase_node(other)


def _drop_offset(graph: Graph, node: Node) -> None:
    if node.target not in (batch_norm.chain, pool.chain) or node.kwargs:
        return
    source: Any
    source, running_mean, _, _, _, training, momentum = node.args[:7]
    bias = match_offset(source, node) if training is True and not isinstance(momentum, Node) else None
    if bias is None:
        return
    source.update_arg(2, None)
    with graph.inserting_before(node):
        linked = graph.call_function(offset.link, (source, bias))
    torch_private.set_example_value(linked, example_value(source))
    node.update_arg(0, linked)
    if running_mean is not None:
        with graph.inserting_after(node):
            graph.call_function(offset.move_mean, (running_mean, bias, momentum, source))


def _replace_small(graph: Graph, match: Match) -> None:
    result = match.nodes[0]
    with graph.inserting_before(result):
        fused = graph.call_function(match.target, match.arguments)
    fused.meta = {**result.meta, "matches": [(match, torch_private.module_path(result))]}
    result.replace_all_uses_with(fused)
    for node in sorted(set(match.nodes), reverse=True):
        graph.erase_node(node)


def _fork(graph: Graph, node: Node) -> None:
    """Gives a result's last user a second alias, so that backward adds the two gradients inside the kernel.

    No user may write to the result, keep it or hook it, since each alias gets only part of the gradient. And each
    must send back a dense gradient, or the copies would cost more than the add.
    """

    def suits(user: Node) -> bool:
        dense = user.target in effects.PRODUCTS or user.target in effects.ARITHMETIC or user.target in NORMS
        return dense and effects.is_fresh(user)

    users = sorted(node.users)
    if len(users) < 2 or not example_value(node).requires_grad or not all(map(suits, users)):
        return
    node.update_arg(len(node.args) - 2, True)
    with graph.inserting_after(node):
        first, second = (graph.call_function(operator.getitem, (node, index)) for index in range(2))
    for alias in (first, second):
        torch_private.set_example_value(alias, example_value(node))
    for user in users:
        user.replace_input_with(node, second if user is users[-1] else first)


def _replace_broadcasts(graph: Graph, images: Node) -> None:
    """As with a fork, the readers of an alias must not write to it or keep it."""
    first, *others = sorted(images.users) or [images]
    kind = match_average(first, images)
    if kind and example_value(images).requires_grad and all(map(effects.is_fresh, others)):
        with graph.inserting_before(first):
            both = graph.call_function(broadcast.average, (images, kind))
            alias, mean = (graph.call_function(operator.getitem, (both, index)) for index in range(2))
        for new, like in ((both, first), (alias, images), (mean, first)):
            torch_private.set_example_value(new, example_value(like))
        first.replace_all_uses_with(mean)
        graph.erase_node(first)
        for user in others:
            user.replace_input_with(images, alias)
        images = alias
    for user in list(images.users):
        if factor := match_factor(user, images):
            user.op, user.target, user.args = "call_function", broadcast.scale, (images, factor, user.args[0] is factor)


def _restore_checkpoint(module: GraphModule, node: Node, finish: Callable[[Graph], None]) -> None:
    """Dynamo's checkpoint operator only marks a region for a compiler. Here it must really recompute."""
    if not torch_private.is_checkpoint(node.target):
        raise LeaveAlone(f"its caller uses {node.target}, whose captured form may differ from the original")
    attribute: Any = node.args[0]
    body: Any = module.get_submodule(attribute.target)
    if torch_private.has_checkpoint_context(body):
        raise LeaveAlone("its caller uses checkpoint with a context_fn")
    rewrite(body, finish)
    closed = tuple(map(_is_state, node.args[1:]))
    node.target = checkpointed
    node.args = (attribute, closed, *node.args[1:])
    node.meta.pop("example_value", None)  # With no value it is a barrier, as the operator was.


def _is_state(value: Any) -> bool:
    if not isinstance(value, Node) or value.op != "placeholder":
        return False
    return isinstance(example_value(value), torch.nn.Parameter) or torch_private.is_buffer(value)


def checkpointed(body: GraphModule, closed: tuple[bool, ...], *values: Any, **options: Any) -> Any:
    """`checkpoint`, with parameters and buffers passed by closure as they are in a module, and so not saved."""
    state = [value if kept else None for value, kept in zip(values, closed, strict=True)]

    def run(*inputs: Any) -> Any:
        rest = iter(inputs)
        return body.forward(*(value if kept else next(rest) for value, kept in zip(state, closed, strict=True)))

    return checkpoint(run, *(value for value, kept in zip(values, closed, strict=True) if not kept), **options)
