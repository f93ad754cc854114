"""Takes the sum of a residual stream and a branch, with the branch's factors, into the norm that follows it."""

import functools
from typing import Any

import torch
from torch.fx import Graph, Node

from normfuse.graph.ir import effects
from normfuse.graph.ir.fusion import Fusion, added_results, fusion_at
from normfuse.graph.ir.hazards import Hazards
from normfuse.graph.ir.matching import arguments_of, either_way, erase_unused
from normfuse.graph.ir.operators import ADD, MUL, targets
from normfuse.graph.ir.reach import Reach, outputs_reached
from normfuse.graph.options import Options
from normfuse.graph.passes.layout import examples
from normfuse.graph.passes.rows import biases, orders, values
from normfuse.graph.passes.rows.orders import Order
from normfuse.ops.chain.norms import Norm
from normfuse.ops.chain.operands import Operands
from normfuse.ops.chain.spec import ChainSpec
from normfuse.ops.shared.registered import dtype_name
from normfuse.runtime.compat.fx import example_value, is_erased

_IN_PLACE_ADD, _RESHAPES = targets("iadd add_"), targets("view reshape")


def absorb_branches(graph: Graph, options: Options) -> None:
    """Each such sum first becomes a chain with no norm. It stays one where it gives a bias its gradient."""
    hazards = Hazards(graph)
    exposure = values.Exposure(graph, hazards)
    for node in list(graph.nodes):
        if not is_erased(node) and (arguments_of(node, ADD, 2) or arguments_of(node, _IN_PLACE_ADD, 2)):
            _find_sum(node, hazards, exposure, may_stand_alone=not options.compiled)
    hazards, reach = Hazards(graph), outputs_reached(graph)
    is_exposed = values.Exposure(graph, hazards)
    for fusion in values.row_fusions(graph):
        if fusion.spec.norm.kind != "no":
            _merge(fusion, hazards, reach, is_exposed)


def _find_sum(node: Node, hazards: Hazards, exposure: values.Exposure, may_stand_alone: bool) -> None:
    left, right = node.args
    if not values.go_together(node, left, right) or left is right:
        return
    terms: list[Any] = [left, right]
    order = orders.needed_by(node)
    if not all(effects.same_shape(term, node) and orders.lies_in_rows(term, order) for term in (node, *terms)):
        return
    stream, branch = terms[::-1] if node.target in _IN_PLACE_ADD else sorted(terms)
    if node.target in _IN_PLACE_ADD and not (effects.is_fresh(branch) and len(branch.users) == 1):
        return
    x, own_order, factors, inner = _scaled(branch, node, order, hazards, exposure)
    dtypes = [values.dtype(value) for value in (x, stream, *(factor for factor, _ in factors.values()))]
    if functools.reduce(torch.promote_types, dtypes) != values.dtype(node):
        return
    is_alone = values.only_user(x) in (node, *inner)
    gains = is_alone and not own_order and biases.holder(x, hazards) and examples.numel(node) >= values.SMALLEST
    if not ((gains and may_stand_alone) or _feeds_a_norm(node, order)):
        return
    operands = {name: values.as_operand(factor, kind, node) for name, (factor, kind) in factors.items()}
    # Eager's backward reads a factor only for the branch, so a pass for the stream alone works after a write to it.
    for name, (factor, _) in factors.items():
        if example_value(node).requires_grad and exposure(factor, node):
            operands[name] = values.add_node(node, "clone", operands[name])
    x = orders.permuted(x, own_order, node, exposure)
    t = Operands(x, stream=orders.permuted(stream, order, node, exposure), **operands)
    spec = ChainSpec(
        Norm("no", True), replaces_eager=True, dtype=dtype_name(values.dtype(node)),
        stream="left" if stream is left else "right", branch_scale="branch_scale" in factors,
        branch_drop="drop_scale" in factors,
    )  # fmt: skip
    Fusion.put(orders.place_for_chain(node, order), spec, t)
    erase_unused([*inner, *[stream] * (stream.target in orders.PERMUTES)])


def _scaled(
    x: Node, total: Node, order: Order, hazards: Hazards, exposure: values.Exposure
) -> tuple[Node, Order, dict[str, Any], list[Node]]:
    """The branch before its factors, the order that it still needs, those factors, and the nodes between."""
    factors: dict[str, Any] = {}
    inner: list[Node] = []
    while len(x.users) == 1:
        if order and (source := orders.unpermuted(x, order, total, exposure)):
            x, order, inner = source, None, [*inner, x]
            continue
        for source, factor in either_way(x, MUL):
            is_alike = values.go_together(source, x) and orders.lies_in_rows(source, order)
            kind = is_alike and values.spread(factor, x, order)
            name = "drop_scale" if kind == "sample" else "branch_scale"
            if not kind or name in factors or not effects.same_shape(source, x):
                continue
            has_gradient = kind == "sample" and example_value(factor).requires_grad
            is_at_risk = example_value(total).requires_grad and exposure(source, total)
            if not (has_gradient or is_at_risk) and hazards.can_wait(x, total, [source, factor]):
                x, factors[name], inner = source, (factor, kind), [*inner, x]
                break
        else:
            break
    return x, order, factors, inner


def _feeds_a_norm(node: Node, order: Order) -> bool:
    views = [user for user in node.users if (orders.applied_by(user) == order if order else user.target in _RESHAPES)]
    readers = ((value, fusion_at(user)) for value in (node, *views) for user in value.users)
    return any(
        fusion and fusion.spec.norm.row.is_trailing and fusion.spec.norm.kind != "no" and fusion.operands.x is value
        for value, fusion in readers
    )


def _merge(fusion: Fusion, hazards: Hazards, reach: Reach, is_exposed: values.Exposure) -> None:
    node, total = fusion.node, fusion.operands.x
    order = orders.applied_by(total) if is_exposed.may_skip(total, node) else None
    if order and fusion_at(source := orders.unpermuted(total.args[0], order, node, is_exposed)):
        fusion.update(fusion.spec, x=source)
        erase_unused([total, total.args[0]])
        total = source
    is_reshaped = total.target in _RESHAPES and effects.is_call(total) and not total.kwargs
    before = fusion_at(total.args[0] if is_reshaped else total)
    if before is None or before.spec.norm.kind != "no" or not before.spec.stream or before.spec.fork:
        return
    t, others = before.operands, [user for user in total.users if user is not node]
    if is_reshaped:
        ends = [(examples.shape(value)[0], values.width(value), values.dtype(value)) for value in (total, before.node)]
        if ends[0] != ends[1] or len(before.node.users) > 1 or len(examples.shape(total)) < 3:
            return
    # A caller who hooks the sum must see the norm's gradient too. And one node serves one set of backward passes.
    if before.node in is_exposed.returned or reach[before.node] != reach[node] or any(user < node for user in others):
        return
    has_gradient = example_value(node).requires_grad
    returns_sum = bool(others) or (has_gradient and not fusion.spec.fork)
    saves_terms = has_gradient and not returns_sum
    changes = {name: getattr(before.spec, name) for name in ("stream", "branch_scale", "branch_drop")}
    if (
        fusion.why_not(**changes, returns_sum=returns_sum)
        or (saves_terms and (is_exposed(t.x, node) or is_exposed(t.stream, node)))
        or not hazards.can_wait(before.node, node, [*t.tensors, total])
        or sum(value is total for value in fusion.operands) > 1
    ):
        return
    x, stream = (values.add_node(node, total.target, v, *total.args[1:]) if is_reshaped else v for v in (t.x, t.stream))
    operands = {"x": x, "stream": stream, "branch_scale": t.branch_scale, "drop_scale": t.drop_scale}
    fusion.update(fusion.spec._replace(**changes, returns_sum=returns_sum), **operands)
    if returns_sum:
        out, returned = added_results(node, total)
        total.replace_all_uses_with(returned)
        hazards.same_memory(returned, total), hazards.same_memory(out, node)  # type: ignore[func-returns-value]
    erase_unused([total, before.node])


def relay_streams(graph: Graph) -> None:
    """Where no sum precedes a block's first norm, that norm's backward still adds the stream's gradient."""
    hazards, reach = Hazards(graph), outputs_reached(graph)
    for fusion in values.row_fusions(graph):
        node, x = fusion.node, fusion.operands.x
        later = [
            other
            for user in x.users
            if user > node and (other := fusion_at(user)) and other.operands.stream is x
            if reach[user] == reach[node] and hazards.can_wait(node, user, [x])
        ]
        suits = fusion.spec.norm.kind != "no" and values.are_dense_rows(x) and example_value(x).requires_grad
        if later and suits and not fusion.why_not(passes_input=True):
            fusion.update(fusion.spec._replace(passes_input=True))
            _, alias, _ = added_results(node, x, x)
            for other in later:
                other.update(other.spec, stream=alias)
