"""Traces a piece down to ATen's operators, and splits it into a forward and a backward graph.

Backward reads only the piece's arguments, its outputs, and values that have no gradient. It recomputes the rest. So
autograd knows where all that it reads came from, and gets second derivatives by running the same graph in eager.
"""

import operator
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx

from normfuse.ops.pieces import decompositions
from normfuse.ops.shared.memory import dense_strides, extent, is_dense
from normfuse.runtime.compat.modes import is_mutating
from normfuse.runtime.python import closure

aten = torch.ops.aten


class Unsuitable(Exception):
    """Compiled, this piece could not behave as it does in eager. The message says why."""


def blank(like: Tensor) -> Tensor:
    memory = torch.zeros(extent(like), dtype=like.dtype, device=like.device)
    return memory.as_strided(like.shape, like.stride()).detach().requires_grad_(like.requires_grad)


class Split:
    """Places count the tensor arguments first, and then the results of `forward`."""

    forward: GraphModule
    """From the tensor arguments to the outputs, followed by any other values that backward reads."""
    backward: GraphModule | None = None
    """From the saved values and the roots' gradients to the gradients."""
    reference: GraphModule
    """The same for any strides, in operators that autograd can differentiate."""
    backward_inputs: list[Tensor]
    """Fake tensors."""
    copied: Container[int] = ()
    """The places of the arguments that backward must read from a copy, since they may be overwritten by then."""
    saved: Sequence[int] = ()
    """The places of the values that backward reads."""
    gradients: list[tuple[int, frozenset[int]]]
    """For each tensor argument, its gradient's index among backward's results, and the roots that depend on it."""
    passed_through: set[int]
    """The indices of backward's results that are a root's gradient, or a view of it, in eager too."""

    def __init__(self, body: Callable[..., Any], arguments: Sequence[Any], exposed: frozenset[int]) -> None:
        tensors = [value for value in arguments if isinstance(value, Tensor)]
        outputs = body(*arguments)
        _check(tensors, outputs)
        self.strides = [out.stride() for out in outputs]
        self.roots = [index for index, out in enumerate(outputs) if out.requires_grad]
        self._forms = [(out.shape, out.dtype, out.device) for out in outputs]
        largest = max(out.numel() for out in outputs)
        del outputs
        graph = _joint_graph(body, arguments, self.roots, list(map(self.zeros, self.roots)))
        placeholders = list(graph.find_nodes(op="placeholder"))
        results: Any = graph.output_node().args[0]
        inputs, grads = placeholders[: len(tensors)], placeholders[len(tensors) :]
        outs, found = results[: len(self.strides)], results[len(self.strides) :]
        forward = _forward_nodes(outs)
        extras: list[Node] = []
        if self.roots:
            # `exposed` counts the integers too.
            places = [place for place, value in enumerate((*arguments, *outs)) if type(value) is not int]
            at_risk = {node for node, place in zip((*inputs, *outs), places, strict=True) if place in exposed}
            trained = {node for node, tensor in zip(inputs, tensors, strict=True) if tensor.requires_grad}
            saved, unsafe = _to_save(graph, forward, set(outs), trained, at_risk)
            self.copied = {inputs.index(node) for node in unsafe}
            # A small copy, as of a bias, costs little. And where a piece reduces, as a loss does, eager keeps more.
            if any(tensors[place].numel() == largest or not is_dense(tensors[place]) for place in self.copied):
                raise Unsuitable("its backward pass would need a tensor that may be overwritten by then")
            extras = [node for node in saved if node not in inputs and node not in outs]
            self.saved = [(*inputs, *outs, *extras).index(node) for node in saved]
            self._split_backward(saved, grads, found, [node.meta["val"] for node in inputs])
        results = [*zip(outs, self.strides, strict=True), *((node, _dense(node.meta["val"])) for node in extras)]
        self.forward = self._part(inputs, results)
        if self.roots:
            forms = [*((node, tensor.stride()) for node, tensor in zip(inputs, tensors, strict=True)), *results]
            read = [*self.saved, *(len(inputs) + root for root in self.roots)]
            self.backward_inputs = [_restrided(*forms[place]) for place in read]

    def zeros(self, output: int) -> Tensor:
        shape, dtype, device = self._forms[output]
        return torch.empty_strided(shape, self.strides[output], dtype=dtype, device=device).zero_()

    def _split_backward(self, saved: list[Node], grads: list[Node], found: list[Any], tensors: list[Tensor]) -> None:
        results: dict[tuple[Node, Any], int] = {}
        self.gradients = []
        for node, tensor in zip(found, tensors, strict=True):
            # A gradient that passes through unchanged needs no copy.
            strides = None if node in grads else _dense(tensor)
            place = 0 if node is None else results.setdefault((node, strides), len(results))
            sources = _ancestors([] if node is None else [node])
            self.gradients.append((place, frozenset(r for r, g in zip(self.roots, grads, strict=True) if g in sources)))
        self.passed_through = {place for (node, _), place in results.items() if _base(node) in grads}
        self.backward = self._part(saved + grads, results)
        self.reference = self._part(saved + grads, [(node, None) for node, _ in results])
        for node in self.reference.graph.nodes:
            if node.target in (aten.view.default, aten._unsafe_view.default):
                node.target = aten.reshape.default
        self.reference.recompile()

    def _part(self, inputs: list[Node], results: Iterable[tuple[Node, Any]]) -> GraphModule:
        """`results` has nodes, each with the strides that it must have, or None."""
        part, results = Graph(), list(results)
        copies = {node: part.placeholder(f"input_{index}") for index, node in enumerate(inputs)}
        for node in sorted(_ancestors((node for node, _ in results), copies.__contains__) - copies.keys()):
            copies[node] = part.call_function(node.target, *torch.fx.map_arg((node.args, node.kwargs), copies.get))  # type: ignore[arg-type, misc]

        def result(node: Node, strides: Any) -> Node:
            if strides is None:
                return copies[node]
            like = node.meta["val"]
            options = {"dtype": like.dtype, "device": like.device}
            memory = part.call_function(aten.empty_strided.default, (list(like.shape), list(strides)), options)
            return part.call_function(aten.copy.default, (memory, copies[node]))

        part.output([result(*pair) for pair in results])
        return GraphModule({}, part)


def _dense(tensor: Tensor) -> tuple[int, ...]:
    return dense_strides(tensor.shape, tensor.stride())


def _restrided(node: Node, strides: tuple[int, ...]) -> Tensor:
    return node.meta["val"].new_empty_strided(node.meta["val"].shape, strides)


def _check(tensors: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    if any(tensor.is_neg() or not tensor.numel() for tensor in (*tensors, *outputs)):
        raise Unsuitable("a tensor is empty, or a negated view")
    memory = {out.untyped_storage().data_ptr() for out in outputs} - {t.untyped_storage().data_ptr() for t in tensors}
    if len(memory) < len(outputs) or not all(map(is_dense, outputs)):
        raise Unsuitable("a result is a view")


def _joint_graph(body: Callable[..., Any], arguments: Sequence[Any], roots: list[int], grads: list[Tensor]) -> Graph:
    """From the tensors and the roots' gradients to the outputs and the tensors' gradients."""

    def joint(tensors: list[Tensor], grads: list[Tensor]) -> list[Any]:
        given = iter(tensors)
        outputs = body(*(next(given) if isinstance(value, Tensor) else value for value in arguments))
        leaves = [tensor for tensor in tensors if tensor.requires_grad and roots]
        with torch.autocast(tensors[0].device.type, enabled=False):
            ends = [outputs[index] for index in roots]
            found = iter(roots and torch.autograd.grad(ends, leaves, grads, create_graph=True, allow_unused=True))
        return [*outputs, *(next(found) if tensor.requires_grad and roots else None for tensor in tensors)]

    tensors = [value for value in arguments if isinstance(value, Tensor)]
    graph = make_fx(joint, decompositions.DECOMPOSITIONS)(tensors, grads).graph
    for node in list(graph.nodes):
        if node.target is aten.detach.default:  # Autograd's own, around saved tensors.
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)
        elif node.op == "get_attr" or decompositions.is_irregular(node):
            raise Unsuitable("it holds a constant tensor, or upsamples by a fraction")
    graph.eliminate_dead_code()
    return graph


def _ancestors(nodes: Iterable[Node], stop: Callable[[Node], bool] = lambda node: False) -> set[Node]:
    """With the nodes themselves. It does not look behind those where it is to `stop`."""
    return closure(nodes, lambda node: () if stop(node) else node.all_input_nodes)


def _writes(node: Node) -> bool:
    return hasattr(node.target, "overloadpacket") and is_mutating(node.target)


def _is_view(node: Node) -> bool:
    source: Any = node.args[0] if node.target is operator.getitem else node
    return getattr(source.target, "is_view", False)


def _base(node: Node) -> Node:
    while _is_view(node):
        node = node.all_input_nodes[0]
    return node


def _forward_nodes(outputs: list[Node]) -> set[Node]:
    nodes = _ancestors(outputs)
    if any(_writes(node) and (node in nodes or _is_view(node.args[0])) for node in outputs[0].graph.nodes):  # type: ignore[arg-type]
        raise Unsuitable("an operator in it writes in place")
    return nodes | {user for node in nodes for user in node.users if user.target is operator.getitem}


def _to_save(
    graph: Graph, forward: set[Node], outputs: set[Node], trained: set[Node], at_risk: set[Node]
) -> tuple[list[Node], set[Node]]:
    """What backward reads, and which of that is `at_risk` though eager does not save it.

    Autograd refuses a saved tensor that was overwritten.
    """
    for node in graph.nodes:
        if node in forward and not trained.isdisjoint(node.all_input_nodes) and not _is_statistic(node):
            trained.add(node)
    read = {
        value for node in graph.nodes if node not in forward and node.op != "output" for value in node.all_input_nodes
    }
    at_risk = at_risk - _ancestors(read & forward, stop=lambda node: not _is_view(node))

    def is_saved(node: Node) -> bool:
        if node in outputs:
            return node not in at_risk
        is_tensor = isinstance(node.meta.get("val"), Tensor)
        if not is_tensor or node.op == "placeholder":
            return is_tensor
        is_cheap = torch.Tag.pointwise in getattr(node.target, "tags", ()) or node.target is aten._to_copy.default
        return node not in trained and not _is_view(node) and not (is_cheap and at_risk.isdisjoint(_ancestors([node])))

    saved = set(filter(is_saved, _ancestors(read & forward, stop=is_saved)))
    return sorted(saved), saved & at_risk


def _is_statistic(node: Node) -> bool:
    """A pool's indices, or a layer norm's mean and deviation. Their derivatives are part of the main result's."""
    return node.target is operator.getitem and bool(node.args[1]) and not _is_view(node)
