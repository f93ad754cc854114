"""Extends each norm by the factors, the residual, the activation and the max-pool that follow it."""

import math
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from normfuse.graph.ir import effects
from normfuse.graph.ir.fusion import Aside, Fusion, fusion_at, fusions
from normfuse.graph.ir.hazards import Hazards
from normfuse.graph.ir.operators import PRODUCTS, targets
from normfuse.graph.passes.chain import factors, pools
from normfuse.graph.passes.layout import examples
from normfuse.graph.passes.layout.rules import ANY_STRIDES
from normfuse.ops import activations
from normfuse.ops.chain.spec import GLOBAL_POOL, Pool
from normfuse.ops.layout import wrappers
from normfuse.ops.layout.convert.convert import convert
from normfuse.ops.shared.registered import dtype_name
from normfuse.ops.small import affine
from normfuse.runtime.compat.fx import example_value, set_example_value
from normfuse.runtime.plans import accumulator

_GLOBAL_POOLS = targets(
    "adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d", wrappers.global_max, wrappers.global_max_pool
)
_POOLS = pools.MAX_POOLS | _GLOBAL_POOLS
_PRELU = targets("prelu")


def extend_chains(graph: Graph) -> None:
    hazards = Hazards(graph)
    for fusion in fusions(graph):
        extend(fusion, hazards)


def extend(fusion: Fusion, hazards: Hazards) -> None:
    while fusion.spec.pool is None and (user := _next_call(fusion, hazards)):
        absorb = _absorber(fusion, user)
        if (
            reason := _why_restrided(fusion, user, absorb)
            or _why_not_bare(fusion, user, absorb)
            or absorb(fusion, user, hazards)
        ):
            expected = user.target in PRODUCTS or user.target is convert
            if not expected and (absorb is _pool or fusion.spec.activation is None):
                fusion.remarks.append(Aside(reason) if reason.startswith("it ends at") or absorb is _pool else reason)
            break
        hazards.same_memory(fusion.node, user)
        if example_value(user).dtype != example_value(fusion.node).dtype:
            fusion.update(fusion.spec._replace(dtype=dtype_name(example_value(user).dtype)))
        set_example_value(fusion.node, example_value(user))
        user.replace_all_uses_with(fusion.node)
        user.graph.erase_node(user)


def hides_its_format(node: Node) -> bool:
    """One channel or pixel is in both formats. A new result is then contiguous, and a later operator can tell."""
    is_both = examples.has_channels_inside(node) and not examples.has_two_layouts(examples.shape(node))
    return is_both and ANY_STRIDES not in node.meta


def _why_restrided(fusion: Fusion, user: Node, absorb: Any) -> str | None:
    is_seen = hides_its_format(fusion.node) and absorb is not _pool and effects.is_fresh(user)
    return "it ends at an operator whose result is contiguous, unlike the norm's" if is_seen else None


def _why_not_bare(fusion: Fusion, user: Node, absorb: Any) -> str | None:
    """A chain with no norm takes a plain residual and an activation, and has no backward pass."""
    if fusion.spec.norm.normalizes:
        return None
    is_alike = effects.is_tensor(user) and example_value(user).dtype == example_value(fusion.node).dtype
    suits = is_alike and absorb in (_add, _activation) and not example_value(user).requires_grad
    return None if suits else f"it ends at {effects.name(user)}"


def _absorber(fusion: Fusion, user: Node) -> Any:
    """Each of these takes the node into the chain, or returns why not."""
    if user.target in factors.ADDS:
        found = factors.broadcast_operand(user, fusion.node)
        return factors.absorb if found and not effects.same_shape(found[0], user) else _add
    if user.target in factors.MULS and fusion.spec.activation is None:
        return factors.absorb
    return _pool if user.target in _POOLS else _prelu if user.target in _PRELU else _activation


def _next_call(fusion: Fusion, hazards: Hazards) -> Node | None:
    """The call that alone reads the chain's result."""
    users = list(fusion.node.users)
    extending = [user for user in users if user.target in activations.SPELLINGS or user.target in _POOLS]
    if len(users) > 1 and extending:
        fusion.remarks.append(f"the value before {effects.name(extending[0])} is used elsewhere too")
    if len(users) != 1 or not effects.is_call(users[0]) or fusion_at(users[0]):
        return None
    if hazards.has_barrier(fusion.node, users[0]):
        if extending or users[0].target in factors.ADDS:
            fusion.remarks.append("a change of mode, or an operator with unknown effects, ends the chain")
        return None
    return users[0]


def _add(fusion: Fusion, add: Node, hazards: Hazards) -> str | None:
    start, spec, t = fusion.node, fusion.spec, fusion.operands
    if spec.residual or spec.activation or len(add.args) != 2 or add.kwargs:
        return "only one plain sum is fused, before the activation"
    left: Any
    left, right = add.args
    residual: Any = right if left is start else left
    if not effects.is_tensor(residual) or residual is start:
        return "what is added is not another tensor"
    ours, theirs = example_value(start), example_value(residual)
    narrow = example_value(t.x).dtype
    mixed = narrow.itemsize == 2 and {ours.dtype, theirs.dtype} == {narrow, torch.float32}
    if (
        not (ours.dtype == theirs.dtype or (mixed and not fusion.why_not(residual=True, dtype="float32")))
        or ours.device != theirs.device
    ):
        return "the residual broadcasts or promotes"
    if not effects.same_shape(start, residual):
        return "the residual broadcasts or promotes"
    # A sum takes its first operand's strides, and the fused operator those of the norm.
    if left is residual and not effects.lie_alike(start, residual):
        return "the residual has other strides"
    if effects.overwritten(add) is residual and not _is_private(residual, add):
        return "the sum overwrites a residual that can be seen elsewhere"
    if not hazards.can_wait(start, add, t.inputs, t.buffers):
        return "an operator before the add may touch the norm's tensors"
    if spec.norm.synchronized and hazards.has_collective(start, add):
        return "collectives must run in the same order on every rank"
    start.meta["residual is replaced"] = effects.overwritten(add) is residual
    add.prepend(start)
    dtype = spec.dtype if ours.dtype == theirs.dtype else dtype_name(example_value(add).dtype)
    fusion.update(spec._replace(residual=True, dtype=dtype), residual=residual)
    return None


def _activation(fusion: Fusion, node: Node, hazards: Hazards) -> str | None:
    name, slope = activations.read(node.target, node.args, node.kwargs) or (None, None)
    if slope is None or fusion.spec.activation or (isinstance(slope, Node) and slope > fusion.node):
        return f"it ends at {effects.name(node)}, which the kernels do not have in this form"
    if activations.is_smooth(name) and (reason := _why_residual_is_lost(fusion, node, hazards)):
        return reason
    fusion.update(fusion.spec._replace(activation=name), slope=slope)
    return None


def _why_residual_is_lost(fusion: Fusion, activation: Node, hazards: Hazards) -> str | None:
    # Where the sum overwrote the residual, later writes were meant for the sum, which now lies in new memory.
    saved = [] if fusion.node.meta.get("residual is replaced") else [fusion.operands.residual]
    lost = hazards.may_write(fusion.node, None, saved, ignoring=activation)
    return "the residual is overwritten later, and this activation's backward would need it" if lost else None


def _prelu(fusion: Fusion, node: Node, hazards: Hazards) -> str | None:
    spec, t, result = fusion.spec, fusion.operands, example_value(fusion.node)
    slopes: Any = node.args[1] if len(node.args) == 2 and node.args[0] is fusion.node else None
    if (
        spec.activation
        or fusion.why_not(activation=activations.PRELU)
        or not examples.is_floating(slopes)
        or slopes is fusion.node
    ):
        return "it ends at prelu, which the kernels do not have in this form"
    if result.dim() < 2 or type(result.shape[1]) is not int or example_value(slopes).device != result.device:
        return "it ends at prelu, which the kernels do not have in this form"
    if spec.norm.synchronized and hazards.has_collective(fusion.node, node):
        return "collectives must run in the same order on every rank"
    if not hazards.can_wait(fusion.node, node, t.inputs, t.buffers):
        return "an operator before prelu may touch the norm's tensors"
    if reason := _why_residual_is_lost(fusion, node, hazards):
        return reason
    node.prepend(fusion.node)
    if examples.shape(slopes) != tuple(result.shape[1:2]):
        shared = slopes
        with node.graph.inserting_before(fusion.node):
            slopes = node.graph.call_function(
                affine.offset, (shared, None, (2, False, accumulator(result.dtype), result.shape[1]))
            )
        examples.restyle(slopes, example_value(shared), False, accumulator(result.dtype), result.shape[1:2])
    fusion.update(spec._replace(activation=activations.PRELU), slopes=slopes)
    return None


def _pool(fusion: Fusion, node: Node, hazards: Hazards) -> str | None:
    spec = fusion.spec
    if reason := fusion.why_not(pool=GLOBAL_POOL if node.target in _GLOBAL_POOLS else Pool(1)):
        return reason
    if node.target in _GLOBAL_POOLS:
        sizes = example_value(node).shape if effects.is_tensor(node) else (0, 0, 0)
        batched = node.target is wrappers.global_max or node.target is wrappers.global_max_pool
        batched = batched or effects.name(node).endswith(f"{len(sizes) - 2}d")
        if not (batched and statically_known_true(math.prod(sizes[2:]) == 1)) or node.all_input_nodes != [fusion.node]:
            return "the adaptive max-pool returns its indices, or more than one value a channel"
        fusion.update(spec._replace(pool=GLOBAL_POOL))
        return None
    if not effects.is_channels_last(fusion.node):
        return "the max-pool's input is not channels-last"
    if not effects.is_tensor(node) or node.all_input_nodes != [fusion.node]:
        return "the max-pool returns its indices, or its window varies"
    fusion.update(spec._replace(pool=pools.read_pool(*node.args, **node.kwargs)))
    return None


def _is_private(value: Any, add: Node) -> bool:
    """Whether nothing would notice if `add` left `value` unwritten."""
    while all(user is add or effects.is_fresh(user) for user in value.users):
        base = effects.overwritten(value)
        if base is None:
            return effects.is_fresh(value)
        value, add = base, value
    return False
