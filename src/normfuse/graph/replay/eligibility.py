"""Whether a rewritten graph would do the same if its kernels were recorded once and replayed."""

import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.fx import Graph, Node

from normfuse.graph.ir import effects
from normfuse.graph.ir.effects import argument
from normfuse.graph.ir.fusion import fusion_at, is_fused
from normfuse.graph.ir.operators import LISTED, Is, those
from normfuse.runtime.compat.fx import example_value, is_buffer, is_higher_order, is_plain, is_wrapped_number
from normfuse.runtime.compat.modes import depends_on_data
from normfuse.runtime.imitation.rules import package

FEWEST_CALLS = 4
"""A replay costs the CPU about as much as this many calls."""
FEWEST_PLAIN_CALLS = 12
"""A graph with nothing fused must also repay Dynamo's guards."""

_UNSAFE_KEYWORDS = {"generator", "sparse_grad"}
_FROM_THE_HOST = {"tensor", "as_tensor", "asarray", "new_tensor", "from_numpy"}
_NUMBERS = (int, float, torch.SymInt, torch.SymFloat)


class Traits(NamedTuple):
    """What replay needs to know of a graph. It is read before a compiler changes the graph."""

    obstacle: str | None
    """Why the graph cannot be replayed, if its nodes show that."""
    state: list[int]
    """The positions of the parameters and buffers, which are used where they lie."""
    buffers: list[int]
    inputs: list[int]
    """Those of the other tensors, which are copied."""
    numbers: list[int]
    """Those of the numbers, whose values select the recording."""
    size: int
    draws: bool
    recomputes: bool
    """Whether it has a checkpoint, so that backward reads parameters which forward did not save."""
    device: Any
    has_unlisted: bool
    """Whether it has operators that `graph/ir/operators.py` does not vouch for. Its capture then vets them."""
    compiled: bool
    """Whether a compiler runs it, whose kernels no dispatch mode sees."""
    communicates: bool
    is_state_static: bool
    """Whether no parameter or buffer has a symbolic size or stride."""


def traits(graph: Graph, compiled: bool = False) -> Traits:
    """A `compiled` graph's operators cannot be vetted, so all must be listed."""
    placeholders = [node for node in graph.nodes if node.op == "placeholder"]
    roles = list(map(_role, placeholders))
    state, buffers, inputs, numbers = (
        [index for index, role in enumerate(roles) if role in kinds]
        for kinds in (["parameter", "buffer"], ["buffer"], ["input"], ["number"])
    )
    nodes = list(_with_checkpointed(graph))
    calls = list(filter(effects.is_call, nodes))
    tensors = [example_value(node) for node in nodes if effects.is_tensor(node) and not is_wrapped_number(node)]
    unlisted = [node for node in calls if "recomputes" not in node.meta and not _is_listed(node)]
    unsafe = next((node for node in unlisted if compiled or not _can_be_vetted(node)), None)
    obstacle = unsafe and f"{effects.name(unsafe)} is not known to be safe in a CUDA graph"
    return Traits(
        obstacle or _obstacle(graph, calls, tensors), state, buffers, inputs, numbers, len(calls),
        any(map(_draws, calls)), any("recomputes" in node.meta for node in calls),
        tensors[0].device if tensors else None, bool(unlisted), compiled,
        any((fusion := fusion_at(node)) and fusion.spec.norm.synchronized for node in calls),
        all(_is_static(example_value(placeholders[index])) for index in state),
    )  # fmt: skip


def _is_static(example: torch.Tensor) -> bool:
    return is_plain(example) and all(type(size) is int for size in (*example.shape, *example.stride()))


def _with_checkpointed(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        yield node
        if "recomputes" in node.meta:
            yield from _with_checkpointed(node.meta["recomputes"])


def _draws(node: Node) -> bool:
    if node.target is F.dropout and len(node.args) > 2:
        return bool(node.args[1] and node.args[2])
    if node.target is F.scaled_dot_product_attention:
        return bool(argument(node, 4, "dropout_p"))
    return node.target in those(Is.RANDOM)


def _role(placeholder: Node) -> str:
    value = example_value(placeholder)
    if not isinstance(value, torch.Tensor) or is_wrapped_number(placeholder):
        return "number"
    if isinstance(value, torch.nn.Parameter):
        return "parameter"
    return "buffer" if is_buffer(placeholder) and not value.requires_grad else "input"


def _obstacle(graph: Graph, calls: list[Node], tensors: list[torch.Tensor]) -> str | None:
    if len(calls) < (FEWEST_CALLS if any(map(is_fused, calls)) else FEWEST_PLAIN_CALLS):
        return "it is too small"
    for node in calls:
        if "recomputes" in node.meta:
            inside = _with_checkpointed(node.meta["recomputes"])
            if node.kwargs.get("use_reentrant", True) or any(map(_draws, inside)):
                return "it has a checkpoint that is reentrant, or that draws random numbers"
    if any(
        node.op in ("get_attr", "call_module") and not all("recomputes" in u.meta for u in node.users)
        for node in graph.nodes
    ):
        return "it holds a constant or a module that was not traced"
    written = [*map(effects.overwritten, calls), *(t for node in calls if (f := fusion_at(node)) for t in f.writes())]
    if any(owner.op == "placeholder" and _role(owner) != "buffer" for owner in effects.owners(written)):
        return "it writes to an input or a parameter"
    if len({tensor.device for tensor in tensors}) > 1 or not all(map(_is_plain, tensors)):
        return "its tensors are not all plain, and on one device"
    if not all(_role(node) != "number" or _is_number(node) for node in graph.nodes if node.op == "placeholder"):
        return "it takes something other than tensors and numbers"
    outputs: Any = graph.output_node().args[0]
    if not any(map(effects.is_tensor, outputs)) or not all(effects.is_tensor(n) or _is_number(n) for n in outputs):
        return "it returns something other than tensors and numbers"
    return None


def _is_number(node: Any) -> bool:
    return isinstance(node, Node) and (isinstance(example_value(node), _NUMBERS) or is_wrapped_number(node))


def _is_plain(example: torch.Tensor) -> bool:
    return is_plain(example) and not example.is_complex() and not depends_on_data(example)


def _can_be_vetted(node: Node) -> bool:
    """Whether all that it does passes through ATen's dispatcher."""
    if is_higher_order(node.target) or _UNSAFE_KEYWORDS & node.kwargs.keys() or effects.name(node) in _FROM_THE_HOST:
        return False
    if node.target in (operator.getitem, operator.setitem):
        return not any(isinstance(index, list | tuple) for index in effects.indices(node))
    results = example_value(node) if isinstance(example_value(node), tuple | list) else [example_value(node)]
    is_torchs = node.op == "call_method" or package(getattr(node.target, "__module__", None)) in ("torch", "_operator")
    return is_torchs and any(isinstance(result, torch.Tensor) for result in results)


def _is_listed(node: Node) -> bool:
    if {"out", *_UNSAFE_KEYWORDS} & node.kwargs.keys():
        return False
    if not any(map(effects.is_tensor, node.all_input_nodes)) and isinstance(
        example_value(node), (*_NUMBERS, torch.Size)
    ):
        return True
    if node.target is F.cross_entropy:  # With class weights, label smoothing selects by a mask.
        return not (argument(node, 2, "weight") and argument(node, 7, "label_smoothing"))
    if node.target is torch.embedding:  # It may be sparse.
        return False
    if node.target is F.embedding:  # `max_norm` writes to the table, and `sparse` makes gradients of varying size.
        return not (argument(node, 3, "max_norm") or argument(node, 6, "sparse"))
    if node.target is F.scaled_dot_product_attention:  # Its dropout passes a seed to backward through the host.
        return not argument(node, 4, "dropout_p")
    if node.target is operator.getitem:  # An index that is a list comes from the host.
        return not any(isinstance(index, list | tuple) or effects.is_tensor(index) for index in effects.indices(node))
    if node.target is torch.batch_norm or node.target == "batch_norm":  # Unmatched, its writes would go unnoticed.
        return False
    return effects.is_known(node) or node.target in LISTED
