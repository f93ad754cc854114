"""What graph nodes may do to memory."""

import inspect
import operator
from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from normfuse.graph.ir.fusion import is_fused
from normfuse.graph.ir.operators import PRODUCTS, Is, targets, those
from normfuse.runtime.compat.fx import example_value, is_higher_order, is_wrapped_number
from normfuse.runtime.python import closure

UNSURE_STRIDES = "its example may have other strides than it"
"""A key of a node's `meta`."""
_FRESH, _IN_PLACE, _READ_ONLY = those(Is.FRESH), those(Is.IN_PLACE), those(Is.ALIASING)
_EMBEDDING = targets("embedding")
_INPLACE_POSITIONS: dict[Any, int] = {
    target: list(inspect.signature(target).parameters).index("inplace")
    for target in _FRESH | _READ_ONLY
    if inspect.isfunction(target) and "inplace" in inspect.signature(target).parameters
}


def name(node: Node) -> str:
    return getattr(node.target, "__name__", str(node.target))


def argument(node: Node, position: int, name: str, default: Any = None) -> Any:
    return node.args[position] if len(node.args) > position else node.kwargs.get(name, default)


def indices(node: Node) -> tuple[Any, ...]:
    """Of a `getitem` or a `setitem`."""
    return node.args[1] if isinstance(node.args[1], tuple) else (node.args[1],)


def drops_nothing(dropout: Node) -> bool:
    """It then returns its input itself."""
    return argument(dropout, 1, "p") == 0 or argument(dropout, 2, "training") is False


def is_call(node: Node) -> bool:
    return node.op in ("call_function", "call_method")


def is_tensor(value: Any) -> bool:
    return isinstance(value, Node) and isinstance(example_value(value), torch.Tensor)


def is_channels_last(node: Node) -> bool:
    value = example_value(node)
    return isinstance(value, torch.Tensor) and value.dim() == 4 and statically_known_true(value.stride(1) == 1)


def may_be_equal(these: Any, those: Any) -> bool:
    """Compares sizes without adding a guard. The operators cope with symbolic ones that turn out to differ."""
    return len(these) == len(those) and all(
        statically_known_true(a == b) or (isinstance(a, torch.SymInt) and isinstance(b, torch.SymInt))
        for a, b in zip(these, those, strict=True)
    )


def same_shape(one: Node, other: Node) -> bool:
    return may_be_equal(example_value(one).shape, example_value(other).shape)


def lie_alike(one: Node, other: Node) -> bool:
    """Whether two tensors of one shape may have the same strides, those of dimensions of size 1 aside."""

    def strides(tensor: torch.Tensor) -> list[Any]:
        pairs = zip(tensor.shape, tensor.stride(), strict=True)
        return [step for size, step in pairs if not statically_known_true(size == 1)]

    is_unsure = one.meta.get(UNSURE_STRIDES) or other.meta.get(UNSURE_STRIDES)
    return not is_unsure and may_be_equal(strides(example_value(one)), strides(example_value(other)))


def overwritten(node: Node) -> Node | None:
    """The tensor that a known in-place operator writes and returns."""
    if not is_call(node) or not node.args or not is_tensor(node.args[0]):
        return None
    position = _INPLACE_POSITIONS.get(node.target, len(node.args))
    in_place = node.target in _IN_PLACE or node.kwargs.get("inplace") or any(node.args[position : position + 1])
    return node.args[0] if in_place else None  # type: ignore[return-value]


def out_of_place(node: Node) -> tuple[Any, tuple, dict[str, Any]]:
    """For a node that has `overwritten`: the target and arguments that give its result in new memory."""
    target, called = node.target, name(node)
    if target in _IN_PLACE and isinstance(target, str):
        target = called[:-1]
    elif target in _IN_PLACE and called[-1] != "_":
        target = getattr(operator, called[1:])
    elif target in _IN_PLACE:
        target = getattr(F, called[:-1], None) or getattr(torch, called[:-1])
    position = _INPLACE_POSITIONS.get(node.target)
    args = tuple(False if index == position else value for index, value in enumerate(node.args))
    return target, args, {key: value for key, value in node.kwargs.items() if key != "inplace"}


def _is_among(node: Node, among: frozenset[Any]) -> bool:
    writes = overwritten(node) or node.kwargs.get("inplace") or "out" in node.kwargs
    writes = writes or (node.target in _EMBEDDING and argument(node, 3, "max_norm") is not None)
    return is_call(node) and node.target in among and not writes


def is_fresh(node: Node) -> bool:
    """Whether a node returns new memory and writes to nothing else, running statistics aside."""
    return is_fused(node) or (_is_among(node, _FRESH) and (is_tensor(node) or node.target in PRODUCTS))


def is_known(node: Node) -> bool:
    """Whether this operator's effects are known."""
    listed = node.target in _FRESH or node.target in _READ_ONLY or node.target in _IN_PLACE
    return listed or is_fused(node) or _reads_number(node)


def _reads_number(node: Node) -> bool:
    return node.target == "item" and all(map(is_wrapped_number, node.all_input_nodes))


def has_memory(node: Node) -> bool:
    return not isinstance(example_value(node), torch.SymInt | torch.SymFloat | torch.Size | int | float)


def bases(node: Node) -> list[Node]:
    """The nodes in whose memory a node's value may lie."""
    if base := overwritten(node):
        return [base]
    if node.op == "output" or is_fresh(node) or not has_memory(node):
        return []
    return list(filter(has_memory, node.all_input_nodes))


def written(node: Node) -> list[Node]:
    """The nodes whose values a node may change, running statistics aside."""
    if base := overwritten(node):
        return [base]
    harmless = node.op == "output" or is_fused(node) or _is_among(node, _FRESH) or _is_among(node, _READ_ONLY)
    return [] if harmless else list(filter(has_memory, node.all_input_nodes))


def owners(values: Iterable[Any]) -> set[Node]:
    """These values, their bases, and so on."""
    return closure((value for value in values if isinstance(value, Node)), bases)


def input_storage(node: Node) -> int | None:
    """The same for two of the graph's inputs that were views of each other when it was traced."""
    dense = node.op == "placeholder" and is_tensor(node) and example_value(node).layout == torch.strided
    return id(example_value(node).untyped_storage()) if dense else None


def is_barrier(node: Node) -> bool:
    """Whether a node may change how others run, as a switch of autocast, grad mode or stream does."""
    values = (torch.Tensor, torch.SymInt, torch.SymFloat, tuple, list, int, float)
    return is_call(node) and (is_higher_order(node.target) or not isinstance(example_value(node), values))
