"""Takes into a chain what is done to its norm's input: an activation before batch norm, or an added embedding."""

from typing import Any

from torch.fx import Graph, Node

from normfuse.graph.ir import effects
from normfuse.graph.ir.fusion import Fusion, fusion_at, fusions
from normfuse.graph.ir.hazards import Hazards
from normfuse.graph.passes.chain import factors
from normfuse.graph.passes.layout import examples
from normfuse.ops import activations
from normfuse.ops.small import affine
from normfuse.runtime.compat.fx import example_value, set_example_value
from normfuse.runtime.plans import accumulator


def absorb_inputs(graph: Graph) -> None:
    hazards = Hazards(graph)
    for fusion in fusions(graph):
        source = fusion.operands.x
        if not effects.is_call(source) or not fusion.reads_once(source):
            continue
        if source.target in factors.ADDS and not fusion.why_not(input_bias=True, embedding=True):
            _embedding(fusion, source, hazards)
        elif not fusion.why_not(pre_activation=("relu", 0.0)):
            _activation(fusion, source, hazards)


def _is_private(value: Any, user: Node) -> bool:
    """The chain will save it, so nothing else may get to overwrite it."""
    return examples.is_floating(value) and effects.is_fresh(value) and list(value.users) == [user]


def _activation(fusion: Fusion, node: Node, hazards: Hazards) -> None:
    found = activations.read(node.target, node.args, node.kwargs)
    if found is None or len(node.all_input_nodes) != 1 or fusion_at(x := node.all_input_nodes[0]):
        return
    alike = _is_private(x, node) and example_value(x).dtype == example_value(node).dtype
    if alike and not hazards.has_barrier(x, fusion.node):
        fusion.update(fusion.spec._replace(pre_activation=(found[0], float(found[1]))), x=x)
        node.graph.erase_node(node)


def _embedding(fusion: Fusion, add: Node, hazards: Hazards) -> None:
    for x in add.all_input_nodes:
        found = factors.broadcast_operand(add, x) if _is_private(x, add) else None
        if found is None or hazards.has_barrier(x, add) or not hazards.can_wait(add, fusion.node, found[:1]):
            continue
        (value, by_sample, _), like, spec = found, example_value(x), fusion.spec
        form = (like.dim(), by_sample, accumulator(like.dtype), like.shape[1])
        with add.graph.inserting_before(fusion.node):
            offset = add.graph.call_function(affine.offset, (value, None, form))
        rows = like.detach().new_empty(like.shape[:2] if by_sample else like.shape[1:2], dtype=form[2])
        set_example_value(offset, rows.requires_grad_(example_value(add).requires_grad))
        norm = spec.norm._replace(float32_out=spec.norm.float32_out or like.dtype != example_value(add).dtype)
        fusion.update(spec._replace(norm=norm, input_bias=True, embedding=True), x=x, input_bias=offset)
        add.graph.erase_node(add)
        return


def copy_overwritten_inputs(graph: Graph) -> None:
    """For these norms eager may save a copy of the input, or nothing, and so allow a later write to it."""
    hazards = Hazards(graph)
    visible = effects.owners(graph.output_node().all_input_nodes) | set(graph.find_nodes(op="placeholder"))
    for fusion in fusions(graph):
        spec, x = fusion.spec, fusion.operands.x
        if spec.norm.row.is_frozen:
            at_risk = bool(spec.pool) or activations.is_smooth(spec.activation)
        else:
            at_risk = spec.norm.row.by_sample and (spec.norm.float32_out or not example_value(x).is_contiguous())
        at_risk = at_risk and spec.replaces_eager and example_value(fusion.node).requires_grad
        if at_risk and (hazards.may_write(fusion.node, None, [x]) or not visible.isdisjoint(effects.owners([x]))):
            with graph.inserting_before(fusion.node):
                copy = graph.call_method("clone", (x,))
            set_example_value(copy, example_value(x).clone())
            fusion.update(spec, x=copy)
