"""Brings a graph to one form before anything is matched: a node for each value, and a `Fusion` for each norm."""

from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Graph, Node, map_arg

from normfuse.graph.ir import effects
from normfuse.graph.ir.fusion import Fusion
from normfuse.ops.chain.spec import ChainSpec, Norm, Operands, from_literal
from normfuse.runtime import tracing
from normfuse.runtime.compat.fx import example_value, is_usage_log, module_path


def name_each_value(graph: Graph) -> None:
    """After `x.relu_()`, makes later readers of `x` read that node's result, so that a node stands for one value."""
    for node in graph.nodes:
        base = effects.overwritten(node)
        if is_usage_log(node.target) and not node.users:  # It would count as an unknown effect.
            graph.erase_node(node)
        elif base is not None and base.op != "placeholder":
            for user in [user for user in base.users if user > node]:
                user.replace_input_with(base, node)


def find_norms(graph: Graph) -> None:
    for node in graph.nodes:
        if node.target is tracing.call:
            _read_own_call(node, *node.args)
        elif node.target in NORMS and (found := NORMS[node.target](node, *node.args, **node.kwargs)):
            norm, operands = found
            Fusion.put(node, ChainSpec(norm, replaces_eager=True), module_path(node), operands)


def _batch_norm(
    node: Node,
    input: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: Any = False,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
) -> tuple[Norm, Operands] | None:
    if isinstance(training, Node):
        return None
    return Norm("batch", bool(training)), Operands(
        input, weight=weight, bias=bias, running_mean=running_mean, running_var=running_var,
        counter=_take_counter(node), momentum=momentum, eps=eps,
    )  # fmt: skip


def _group_norm(
    node: Node, input: Any, num_groups: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5
) -> tuple[Norm, Operands] | None:
    if type(num_groups) is not int:
        return None
    norm = Norm("group", True, groups=num_groups, float32_out=example_value(node).dtype != example_value(input).dtype)
    return norm, Operands(input, weight=weight, bias=bias, eps=eps)


def _instance_norm(
    node: Node,
    input: Any,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: Any = True,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
) -> tuple[Norm, Operands] | None:
    if isinstance(use_input_stats, Node):
        return None
    return Norm("instance", bool(use_input_stats)), Operands(
        input, weight=weight, bias=bias, running_mean=running_mean, running_var=running_var, momentum=momentum, eps=eps
    )


NORMS: dict[Any, Any] = {F.batch_norm: _batch_norm, F.group_norm: _group_norm, F.instance_norm: _instance_norm}
"""For each function that starts a chain, what reads its node and arguments."""


def _take_counter(norm: Node) -> Node | None:
    """Erases the increment of `num_batches_tracked` just before a norm, and returns that counter."""
    before = norm.prev
    while before.target == "item":  # A momentum or eps that has changed between calls.
        before = before.prev
    if before.target != "add_" or before.users or before.kwargs or before.args[1:] != (1,):
        return None
    [counter] = before.all_input_nodes
    if counter.op != "placeholder" or (example_value(counter).dtype, example_value(counter).dim()) != (torch.int64, 0):
        return None
    norm.graph.erase_node(before)
    return counter


def _read_own_call(node: Node, name: Any, *arguments: Any) -> None:
    """A call of one of normfuse's functions, which Dynamo kept whole."""
    spec, *operands = arguments
    varying: list[Node] = []
    map_arg(spec, varying.append)
    if name == "chain" and not varying:
        Fusion.put(node, from_literal(spec), module_path(node), *map(Operands._make, operands))
    else:
        node.target, node.args = tracing.OPERATORS[name], arguments
