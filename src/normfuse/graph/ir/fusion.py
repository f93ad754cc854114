"""A chain in a graph: one node, whose argument is the chain's `Operands`, and the spec that the passes refine."""

import dataclasses
import operator
from collections.abc import Iterator
from typing import Any, NoReturn

from torch.fx import Graph, Node

from normfuse.ops.chain import dispatch
from normfuse.ops.chain.operands import Operands
from normfuse.ops.chain.spec import ChainSpec
from normfuse.runtime.compat.fx import example_value, set_example_value


def unlowered(*operands: Operands) -> NoReturn:
    """The target of a fusion's node until the last pass."""
    raise AssertionError("this graph has not been lowered")


class Aside(str):
    """A remark on something that the user cannot change."""


@dataclasses.dataclass
class Fusion:
    node: Node
    spec: ChainSpec
    remarks: list[str] = dataclasses.field(default_factory=list)
    """Why the chain ends where it does, or leaves its convolution out."""
    shortcut: "Fusion | None" = None

    @classmethod
    def put(cls, node: Node, spec: ChainSpec, *operands: Operands) -> None:
        node.target, node.args, node.kwargs = unlowered, operands, {}
        node.meta["fusion"] = cls(node, spec)

    @property
    def operands(self) -> Operands:
        return self.node.args[0]  # type: ignore[return-value]

    def update(self, spec: ChainSpec, **operands: Any) -> None:
        self.spec, self.node.args = spec, (self.operands._replace(**operands), *self.node.args[1:])

    def why_not(self, *wanted: str, **changes: Any) -> str | None:
        """Why no route would take the chain with these changes to its spec."""
        return dispatch.why_not(self.spec._replace(**changes), *wanted)

    def branches(self) -> Iterator[tuple[Any, Any]]:
        """The spec and operands of the chain, and in a residual unit those of the shortcut."""
        return zip((self.spec, self.spec.shortcut), self.node.args, strict=False)

    def reads_once(self, value: Node) -> bool:
        """Whether `value` serves as one operand of this chain, and for nothing else."""
        return list(value.users) == [self.node] and sum(t.count(value) for _, t in self.branches()) == 1

    def writes(self) -> Iterator[Any]:
        for spec, t in self.branches():
            yield from t.buffers if spec.norm.training else [t.counter]


def fusion_at(node: Any) -> Fusion | None:
    return node.meta.get("fusion") if isinstance(node, Node) else None


def fusions(graph: Graph) -> list[Fusion]:
    return [fusion for node in graph.nodes if (fusion := fusion_at(node))]


def unpacked(call: Node, *likes: Node) -> list[Node]:
    """Nodes for the results of `call`, which have the example values of `likes`."""
    call.meta["is unpacked"] = True  # Its own example is that of one result.
    with call.graph.inserting_after(call):
        items = [call.graph.call_function(operator.getitem, (call, index)) for index in range(len(likes))]
    for item, like in zip(items, likes, strict=True):
        set_example_value(item, example_value(like))
    return items


def added_results(call: Node, *likes: Node) -> list[Node]:
    """For a call that has just got more results: nodes for all of them. Its users get the first."""
    users = list(call.users)
    items = unpacked(call, call, *likes)
    for user in users:
        user.replace_input_with(call, items[0])
    return items


def is_fused(node: Node) -> bool:
    """Whether a node is a chain, one of the small operators, a convolution that may run on our kernels, or a piece."""
    return not node.meta.keys().isdisjoint(("fusion", "small operator", "convolution", "piece"))
