"""Takes into a chain what is the same for all of a sample's positions: layer scale, drop-path, a scale and shift."""

from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from normfuse.graph.ir import effects
from normfuse.graph.ir.fusion import Fusion, unpacked
from normfuse.graph.ir.hazards import Hazards
from normfuse.graph.ir.operators import targets
from normfuse.graph.passes.layout import examples
from normfuse.ops.small import affine
from normfuse.runtime.compat.fx import example_value, set_example_value
from normfuse.runtime.plans import accumulator

ADDS, MULS = targets("add iadd add_"), targets("mul imul mul_")


def broadcast_operand(node: Node, whole: Node) -> tuple[Node, bool, bool] | None:
    """The other operand of a sum or product, if it has no positions; whether it has samples, and whether channels."""
    if len(node.args) != 2 or node.kwargs or effects.overwritten(node) not in (None, whole):
        return None
    value: Any = node.args[1] if node.args[0] is whole else node.args[0]
    if value is whole or not (examples.is_floating(value) and effects.same_shape(node, whole)):
        return None
    ours, theirs = example_value(whole), example_value(value)
    varies = [False] * (ours.dim() - theirs.dim()) + [not statically_known_true(size == 1) for size in theirs.shape]
    if ours.dim() < 2 or any(varies[2:]) or type(ours.shape[1]) is not int or ours.device != theirs.device:
        return None
    result = example_value(node)
    alike = result.dtype in (ours.dtype, torch.float32) and (node.args[0] is whole or effects.lie_alike(node, whole))
    return (value, varies[0], varies[1]) if alike else None


def absorb(fusion: Fusion, node: Node, hazards: Hazards) -> str | None:
    """Takes the product or sum into the chain, or returns why not."""
    spec, t, adds = fusion.spec, fusion.operands, node.target in ADDS
    found = broadcast_operand(node, fusion.node)
    # It must come right after the norm, which must be free to wait for it.
    if found is None or spec.residual or spec.activation or spec.norm.synchronized:
        return f"it ends at {effects.name(node)}, which is no per-sample or per-channel factor right after the norm"
    value, by_sample, by_channel = found
    is_constant = not (by_channel or adds or example_value(value).requires_grad)
    drop_path = by_sample and is_constant and not (spec.drop_path or fusion.why_not(drop_path=True))
    folds = not ((adds and spec.drop_path) or spec.norm.row.is_frozen or (by_sample and fusion.why_not(modulated=True)))
    # Folded parameters are float32, in which small factors keep their digits. On the CPU the statistics must be too.
    folds = folds and (t.running_mean is None or example_value(t.running_mean).element_size() > 2)
    if not (folds or drop_path):
        return f"it ends at {effects.name(node)}, which the kernels do not have in this form"
    is_statistic = hazards.may_write(fusion.node.prev, fusion.node.next, [value])
    if is_statistic or not hazards.can_wait(fusion.node, node, t.inputs, t.buffers):
        return f"an operator before the {effects.name(node)} may touch the norm's tensors"
    node.prepend(fusion.node)
    with node.graph.inserting_before(fusion.node):
        if drop_path:
            keep = node.graph.call_method("flatten", (value,))
            set_example_value(keep, example_value(value).flatten())
            hazards.same_memory(keep, value)
            fusion.update(spec._replace(drop_path=True), drop_scale=keep)
        else:
            _fold(fusion, value, adds, by_sample or spec.modulated, by_sample)
    return None


def _fold(fusion: Fusion, value: Node, adds: bool, modulated: bool, by_sample: bool) -> None:
    t, result = fusion.operands, example_value(fusion.node)
    given = [example_value(one) for one in (t.weight, t.bias) if one is not None]
    dtype = accumulator(result.dtype)
    form = (result.dim(), by_sample, dtype, result.shape[1])
    call = value.graph.call_function(affine.fold, (t.weight, t.bias, value, adds, form))
    like = result.detach().new_empty(result.shape[:2] if modulated else result.shape[1:2], dtype=dtype)
    set_example_value(call, like.requires_grad_(any(v.requires_grad for v in (*given, example_value(value)))))
    weight, bias = unpacked(call, call, call)
    fusion.update(fusion.spec._replace(modulated=modulated), weight=weight, bias=bias)
