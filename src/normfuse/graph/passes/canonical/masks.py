"""Drops an attention mask that hides nothing, or only what `is_causal` would.

In eager, a library such as transformers looks at a mask's values and leaves such a mask out. It cannot look while it
is traced, and with a mask PyTorch picks a slower kernel.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node, map_arg

from normfuse.graph.ir import effects
from normfuse.graph.ir.effects import argument
from normfuse.graph.ir.hazards import Hazards
from normfuse.graph.ir.matching import erase_unused
from normfuse.graph.ir.operators import Is, those
from normfuse.graph.passes.layout import examples
from normfuse.runtime.compat import modes
from normfuse.runtime.compat.fx import example_value, set_example_value


def drop_plain_masks(graph: Graph) -> None:
    calls = graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention)
    hazards, kinds = Hazards(graph) if calls else None, {}  # type: ignore[var-annotated]
    for node in calls:
        mask = argument(node, 3, "attn_mask")
        # Another kernel would drop other weights. But then so does the one for a mask that only a compiler gets.
        if hazards is None or not effects.is_tensor(mask) or (argument(node, 4, "dropout_p") and not modes.is_compiler):
            continue
        if argument(node, 5, "is_causal") or len(node.args) < 2 or not (sources := _constant(mask, node, hazards)):
            _make_dense(node, mask)
            continue
        lengths = [example_value(value).shape[-2] for value in node.args[:2]]  # type: ignore[arg-type]
        if mask not in kinds:
            kinds[mask] = _kind(_value(sources))
        fits = all(type(length) is int for length in lengths) and examples.shape(mask)[-2:] == tuple(lengths)
        if kinds[mask] and fits and _broadcasts(mask, node):
            _set(node, 3, "attn_mask", None)
            _set(node, 5, "is_causal", kinds[mask] == "causal")
            erase_unused(sources)


def _constant(mask: Node, until: Node, hazards: Hazards) -> list[Node] | None:
    """The calls that compute a boolean mask from no input, in order."""
    found, waiting = set(), [mask]
    while waiting:
        if (node := waiting.pop()) not in found:
            is_exact = effects.is_call(node) and effects.is_tensor(node) and not example_value(node).is_floating_point()
            is_pure = (
                is_exact and effects.is_known(node) and not effects.written(node) and "empty" not in effects.name(node)
            )
            if not is_pure or node.target in those(Is.RANDOM) or hazards.may_write(node, until, [node]):
                return None
            found.add(node)
            waiting += node.all_input_nodes
    return sorted(found) if example_value(mask).dtype == torch.bool and example_value(mask).dim() >= 2 else None


def _value(nodes: list[Node]) -> Tensor:
    values: dict[Node, Any] = {}
    with modes.without_dispatch_modes():
        for node in nodes:
            arguments: Any = map_arg((node.args, node.kwargs), values.__getitem__)
            function: Any = getattr(Tensor, node.target) if isinstance(node.target, str) else node.target
            values[node] = function(*arguments[0], **arguments[1])
    return values[nodes[-1]]


def _kind(mask: Tensor) -> str | None:
    if mask.all():
        return "full"
    return "causal" if (mask == mask.new_ones(mask.shape[-2:]).tril()).all() else None


def _broadcasts(mask: Node, attention: Node) -> bool:
    own, result = examples.shape(mask)[:-2], examples.shape(attention.all_input_nodes[0])[:-2]
    return len(own) <= len(result) and all(
        size in (1, other) for size, other in zip(own[::-1], result[::-1], strict=False)
    )


def _set(node: Node, position: int, name: str, value: Any) -> None:
    node.update_arg(position, value) if len(node.args) > position else node.update_kwarg(name, value)


def _make_dense(node: Node, mask: Node) -> None:
    """A mask that is expanded along the keys would leave PyTorch only its float32 arithmetic."""
    if modes.is_compiler and examples.strides(mask)[-1:] == (0,):
        with node.graph.inserting_before(node):
            dense = node.graph.call_method("contiguous", (mask,))
        set_example_value(dense, example_value(mask).contiguous())
        node.replace_input_with(mask, dense)
