"""Whether a rewritten graph would do the same if its kernels were recorded once and replayed."""

import operator
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Graph, Node

from normfuse.graph import effects
from normfuse.runtime import torch_private
from normfuse.runtime.torch_private import example_value

FEWEST_CALLS = 4
"""A replay costs the host about as much as this many calls."""

# With those that `effects` lists, these neither wait for the device nor read memory on the host, in either direction.
_SAFE = {getattr} | effects.targets(
    "abs amax amin avg_pool1d bmm chunk clamp clamp_min clamp_max clip concat concatenate cos detach dim dropout1d "
    "dropout2d dropout3d einsum elu exp expand expand_as floordiv gather glu half bfloat16 index_add index_select log "
    "log_softmax maximum minimum mish mod movedim narrow numel pixel_shuffle prelu repeat reshape_as roll "
    "scaled_dot_product_attention scatter_add selu sin softplus split squeeze std t type_as unbind unflatten unsqueeze "
    "var view_as where"
)


def role(placeholder: Node) -> str:
    """A "parameter" or a "buffer" is used where it lies, an "input" is copied, and a "number" selects the recording."""
    value = example_value(placeholder)
    if not isinstance(value, torch.Tensor):
        return "number"
    if isinstance(value, torch.nn.Parameter):
        return "parameter"
    return "buffer" if torch_private.is_buffer(placeholder) and not value.requires_grad else "input"


def obstacle(graph: Graph) -> str | None:
    """Why the graph cannot be replayed, if its nodes show that."""
    calls = [node for node in graph.nodes if effects.is_call(node)]
    if len(calls) < FEWEST_CALLS or not any("matches" in node.meta for node in calls):
        return "it is too small, or nothing in it is fused"
    for node in graph.nodes:
        if node.op != "placeholder" and node.op != "output" and not _is_safe(node):
            return f"{getattr(node.target, '__name__', node.target)} is not known to be safe in a CUDA graph"
        if any(owner.op == "placeholder" and role(owner) != "buffer" for owner in effects.owners(_written(node))):
            return "it writes to an input or a parameter"
    tensors = [example_value(node) for node in graph.nodes if effects.is_tensor(node)]
    if len({tensor.device for tensor in tensors}) > 1 or not all(map(_is_plain, tensors)):
        return "its tensors are not all plain, and on one device"
    outputs: Any = graph.output_node().args[0]
    if not outputs or not all(map(effects.is_tensor, outputs)):
        return "it returns something other than tensors"
    # Backward from only some outputs must leave the others' parameters without a gradient.
    if sum(example_value(output).requires_grad for output in outputs) > 1:
        return "more than one of its outputs needs a gradient"
    return None


def _is_plain(example: torch.Tensor) -> bool:
    return torch_private.is_plain(example) and not example.is_complex()


def _is_safe(node: Node) -> bool:
    if not effects.is_call(node) or "out" in node.kwargs or "group" in node.kwargs:
        return False
    if node.target is F.embedding:  # `max_norm` writes to the table, and `sparse` makes gradients of varying size.
        options = dict(zip(("padding_idx", "max_norm", "norm_type", "scale", "sparse"), node.args[2:], strict=False))
        return not any({**options, **node.kwargs}.get(name) for name in ("max_norm", "sparse"))
    if node.target is operator.getitem:  # An index that is a list comes from the host.
        indices = node.args[1] if isinstance(node.args[1], tuple) else (node.args[1],)
        return not any(isinstance(index, list | tuple) or effects.is_tensor(index) for index in indices)
    if node.target is torch.batch_norm or node.target == "batch_norm":  # Unmatched, its writes would go unnoticed.
        return False
    return effects.is_known(node) or node.target in _SAFE or "matches" in node.meta


def _written(node: Node) -> Iterator[Any]:
    yield effects.overwritten(node)
    for match, _ in node.meta.get("matches", ()):
        if hasattr(match, "call"):
            yield match.counter
            if match.call.training:
                yield from (match.call.running_mean, match.call.running_var)
