"""What graph nodes may do to memory. An operator that is not listed is assumed to alias and to write all it gets."""

import operator
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from normfuse.runtime.torch_private import example_value, is_buffer, is_higher_order


def targets(names: str) -> set[Any]:
    """Each name as a method, and as a function of `torch`, `torch.nn.functional` and `operator`."""
    found = {getattr(space, name, name) for name in names.split() for space in (torch, F, operator)}
    return found | set(names.split())


PRODUCTS = targets("conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d linear matmul mm addmm")
ARITHMETIC = targets("add sub mul")
_FRESH = {*PRODUCTS, *ARITHMETIC} | targets(
    "div truediv neg sum mean cat stack clone sigmoid tanh relu relu6 hardtanh leaky_relu silu gelu hardswish "
    "hardsigmoid batch_norm pad max_pool1d max_pool2d max_pool3d avg_pool1d avg_pool2d avg_pool3d "
    "adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d new_empty pow square sqrt rsqrt lerp normalize "
    "empty zeros ones zeros_like ones_like new_zeros new_ones rand rand_like randn_like layer_norm group_norm softmax "
    "adaptive_max_pool1d adaptive_max_pool2d"
)
_READ_ONLY = targets("size getitem view reshape flatten permute transpose contiguous to float dropout interpolate")
_IN_PLACE = targets("iadd imul add_ mul_ div_ relu_ hardtanh_ leaky_relu_ bernoulli_ copy_")
_INPLACE_POSITIONS = {F.relu: 1, F.relu6: 1, F.silu: 1, F.hardswish: 1, F.hardsigmoid: 1, F.leaky_relu: 2}
_INPLACE_POSITIONS |= {F.hardtanh: 3, F.dropout: 3}  # type: ignore[dict-item]


def declare_fresh(*operators: Any) -> None:
    """Adds fused operators to those that return new memory."""
    _FRESH.update(operators)


def is_call(node: Node) -> bool:
    return node.op in ("call_function", "call_method")


def is_tensor(value: Any) -> bool:
    return isinstance(value, Node) and isinstance(example_value(value), torch.Tensor)


def may_be_equal(these: Any, those: Any) -> bool:
    """Compares sizes without adding a guard. The operators cope with symbolic ones that turn out to differ."""
    return len(these) == len(those) and all(
        statically_known_true(a == b) or (isinstance(a, torch.SymInt) and isinstance(b, torch.SymInt))
        for a, b in zip(these, those, strict=True)
    )


def same_shape(one: Node, other: Node) -> bool:
    return may_be_equal(example_value(one).shape, example_value(other).shape)


def overwritten(node: Node) -> Node | None:
    """The tensor that a known in-place operator writes and returns."""
    if not is_call(node) or not node.args or not is_tensor(node.args[0]):
        return None
    position = _INPLACE_POSITIONS.get(node.target, len(node.args))  # type: ignore[arg-type]
    in_place = node.target in _IN_PLACE or node.kwargs.get("inplace") or any(node.args[position : position + 1])
    return node.args[0] if in_place else None  # type: ignore[return-value]


def _is_among(node: Node, among: set[Any]) -> bool:
    writes = overwritten(node) or node.kwargs.get("inplace") or "out" in node.kwargs
    return is_call(node) and node.target in among and not writes


def is_fresh(node: Node) -> bool:
    """Whether a node returns new memory and writes to nothing else, running statistics aside."""
    return _is_among(node, _FRESH) and is_tensor(node)


def is_known(node: Node) -> bool:
    """Whether the lists above have this operator."""
    return node.target in _FRESH or node.target in _READ_ONLY or node.target in _IN_PLACE


def owners(values: Iterable[Any]) -> set[Node]:
    """The nodes in whose memory these values may lie."""
    found: set[Node] = set()
    waiting = [value for value in values if isinstance(value, Node)]
    while waiting:
        node = waiting.pop()
        if node not in found and not isinstance(example_value(node), torch.SymInt | torch.SymFloat):
            found.add(node)
            if base := overwritten(node):
                waiting.append(base)
            elif not is_fresh(node):
                waiting.extend(node.all_input_nodes)
    return found


def may_write(node: Node, tensors: Iterable[Any]) -> bool:
    if node.op == "output" or _is_among(node, _FRESH) or _is_among(node, _READ_ONLY):
        return False
    base = overwritten(node)
    written, read = owners([base] if base else node.all_input_nodes), owners(tensors)
    # Dynamo does not guard against inputs that are views of each other only in a later call.
    return _overlap(written, read) or (
        base is not None and all(any(map(_is_argument, side)) for side in (written, read))
    )


def _is_argument(node: Node) -> bool:
    return node.op == "placeholder" and not is_buffer(node)


def may_touch(node: Node, tensors: Iterable[Any]) -> bool:
    return _overlap(owners(node.all_input_nodes), owners(tensors))


def _overlap(these: set[Node], those: set[Node]) -> bool:
    def storages(nodes: set[Node]) -> set[int]:
        inputs = (example_value(node) for node in nodes if node.op == "placeholder" and is_tensor(node))
        return {id(tensor.untyped_storage()) for tensor in inputs if tensor.layout == torch.strided}

    return bool(these & those or storages(these) & storages(those))


def is_barrier(node: Node) -> bool:
    """Whether a node may change how others run, as a switch of autocast, grad mode or stream does."""
    values = (torch.Tensor, torch.SymInt, torch.SymFloat, tuple, list, int)
    return is_call(node) and (is_higher_order(node.target) or not isinstance(example_value(node), values))


def between(first: Node, last: Node | None = None) -> Iterator[Node]:
    """The nodes after `first`, up to `last` or through the graph's output."""
    node = first.next
    while node is not last and node.op != "root":
        yield node
        node = node.next


def name_each_value(graph: Graph) -> None:
    """After `x.relu_()`, makes later readers of `x` read that node's result, so that a node stands for one value."""
    for node in graph.nodes:
        base = overwritten(node)
        if base is not None and base.op != "placeholder":
            for user in [user for user in base.users if user > node]:
                user.replace_input_with(base, node)
