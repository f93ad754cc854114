"""Lets the parts of a channels-last `cat` lie in its result from the start, so that it need not copy them.

A part is in place if a chain writes it there, or if it is an earlier `cat` that only norms read, as in a dense block.
"""

import collections
import dataclasses
import operator
from collections.abc import Iterator
from typing import Any

from torch.fx import Graph, Node

from normfuse.graph.ir import effects
from normfuse.graph.ir.effects import argument
from normfuse.graph.ir.fusion import Fusion, added_results, fusion_at
from normfuse.graph.ir.hazards import Hazards
from normfuse.graph.ir.operators import CATS, PRODUCTS, targets
from normfuse.graph.ir.reach import Reach, outputs_reached
from normfuse.graph.passes.layout import examples
from normfuse.ops.layout import concat
from normfuse.ops.layout.form import strides_of
from normfuse.ops.shared.memory import VECTOR
from normfuse.runtime.compat.fx import example_value, set_example_value
from normfuse.runtime.plans import accumulator

SMALLEST = 1 << 20
"""Bytes of a result. Below this, the copy takes less time than the calls that avoid it."""
_SPLITS = targets("chunk split")


@dataclasses.dataclass(eq=False)
class _Cat:
    node: Node
    parts: list[Node]
    inner: dict[Node, "_Cat"] = dataclasses.field(default_factory=dict)
    """Those of its parts that are concatenations in its own memory."""

    def placed(self, start: int) -> Iterator[tuple[int, Node]]:
        for part in self.parts:
            yield start, part
            start += _width(part)

    def nested(self) -> list[tuple[int, "_Cat"]]:
        """Itself and all inside it, each with its first channel. Outer ones come first."""
        found = [(0, self)]
        for start, cat in found:
            found += [(at, cat.inner[part]) for at, part in cat.placed(start) if part in cat.inner]
        return found


def join_in_place(graph: Graph) -> None:
    cats = {node: _Cat(node, list(argument(node, 0, "tensors"))) for node in graph.nodes if _suits(node)}
    if not cats:
        return
    outermost = _nest(cats, Hazards(graph))
    reach, rewritten = outputs_reached(graph), []
    for cat in outermost:
        nested = cat.nested()
        writers = [(at, chain) for start, one in nested for at, chain in _writers(one, start)]
        in_place = sum(_width(chain.node) for _, chain in writers)
        # PyTorch copies the parts of channels-last volumes element by element.
        pays = 2 * in_place >= _width(cat.node) or len(examples.shape(cat.node)) == 5
        if cat.inner or (pays and _is_large(cat.node)):
            _rewrite(nested, writers)
            rewritten += [one for _, one in reversed(nested)]
    _relay(rewritten, reach)  # Last, because it replaces results that may be parts of a later `cat`.


def joins_channels(node: Node) -> bool:
    """Whether its backward pass hands each part a slice that a chain's kernels can read."""
    return node.target is concat.join or _is_channels_last_cat(node)


def _width(node: Node) -> int:
    return examples.shape(node)[1]


def _is_large(node: Node) -> bool:
    return examples.numel(node) * example_value(node).element_size() >= SMALLEST


def _is_channels_last_cat(node: Node) -> bool:
    if not (node.target in CATS and effects.is_fresh(node) and examples.is_floating(node)):
        return False
    sizes, parts, result = examples.shape(node), argument(node, 0, "tensors"), example_value(node)
    dim = argument(node, 1, "dim", node.kwargs.get("axis", 0))
    if len(sizes) not in (4, 5) or type(dim) is not int or dim % len(sizes) != 1 or not isinstance(parts, list | tuple):
        return False

    def is_alike(part: Node) -> bool:
        value = example_value(part)
        if not (examples.is_floating(part) and value.dim() == result.dim() and value.dtype == result.dtype):
            return False
        return type(value.shape[1]) is int and _width(part) % VECTOR == 0 and examples.has_channels_inside(part)

    # With a side of one pixel, or no element, strides do not tell the format.
    plain = min(sizes[2:]) > 1 and 0 < examples.numel(node) < examples.LARGEST
    return plain and examples.strides(node) == strides_of(sizes, True) and all(map(is_alike, parts))


def _suits(node: Node) -> bool:
    """Backward needs some parts as they are, so nothing may overwrite the result, or pass it on."""
    return _is_channels_last_cat(node) and all(map(effects.is_fresh, node.users))


def _nest(cats: dict[Node, _Cat], hazards: Hazards) -> list[_Cat]:
    """Returns those that lie in no other. A `cat` that repeats an earlier one's parts first takes its result."""
    outermost: dict[Node, _Cat] = {}
    latest: dict[Node, tuple[_Cat, list[Node]]] = {}
    for node, cat in cats.items():
        listed = cat.parts
        earlier, repeated = latest.get(listed[0], (cat, listed))
        latest[listed[0]] = cat, listed
        if not _is_large(node):
            outermost[node] = cat
            continue
        extends = len(repeated) < len(listed) and listed[: len(repeated)] == repeated
        if extends and _only_norms_read(earlier.node, node) and hazards.can_wait(earlier.node, node, repeated):
            cat.parts = [earlier.node, *listed[len(repeated) :]]
            node.args, node.kwargs = (cat.parts, 1), {}
        for part, count in collections.Counter(cat.parts).items():
            if part in outermost and count == 1 and _only_norms_read(part, node):
                cat.inner[part] = outermost.pop(part)
        outermost[node] = cat
    return list(outermost.values())


def _norm_of(value: Node, user: Node) -> Fusion | None:
    """`user`, if it is a chain that can read `value` as a slice. A convolution would copy it, in both directions."""
    chain = fusion_at(user)
    if chain is None or chain.why_not("sliced"):
        return None
    return chain if chain.operands.x is value and chain.operands.residual is not value else None


def _only_norms_read(value: Node, but: Node) -> bool:
    return all(user is but or _norm_of(value, user) for user in value.users)


def _writers(cat: _Cat, start: int) -> Iterator[tuple[int, Fusion]]:
    """The chains whose results can be written in place at no cost to another user, each with its first channel."""
    counts = collections.Counter(cat.parts)
    for index, (at, part) in enumerate(cat.placed(start)):
        split = _split_from(cat.parts, index)
        result, reader, items = (split.args[0], split, list(split.users)) if split else (part, cat.node, [part])
        chain = fusion_at(result)
        if not chain or chain.why_not("destination") or list(chain.node.users) != [reader]:
            continue
        pixels = (example_value(value).shape[2:] for value in (chain.operands.x, chain.node))
        if effects.may_be_equal(*pixels) and all(counts[item] == 1 for item in items):
            yield at, chain


def _split_from(parts: list[Node], index: int) -> Node | None:
    """The `chunk` or `split` of channels whose results are the parts from `index` on. They are slices anyway."""
    split: Any = parts[index].args[0] if parts[index].target is operator.getitem else None
    if not (isinstance(split, Node) and split.target in _SPLITS and split.args and argument(split, 2, "dim") == 1):
        return None
    count = len(example_value(split))
    taken = [part.target is operator.getitem and part.args for part in parts[index : index + count]]
    only_read = all(effects.is_fresh(user) for item in split.users for user in item.users)
    return split if only_read and taken == [(split, number) for number in range(count)] else None


def _rewrite(nested: list[tuple[int, _Cat]], writers: list[tuple[int, Fusion]]) -> None:
    root = nested[0][1].node
    graph, whole = root.graph, example_value(root).detach()
    likes = {cat.node: cat.parts[0] for _, cat in nested} | {chain.node: chain.operands.x for _, chain in writers}
    first = min(likes)
    with graph.inserting_before(first):
        memory = graph.call_function(concat.allocate, (likes[first], _width(root), whole.dtype))
    set_example_value(memory, whole)

    def place_for(node: Node, start: int) -> Node:
        with graph.inserting_before(node):
            place = graph.call_function(concat.place, (memory, start, _width(node)))
        set_example_value(place, whole.narrow(1, start, _width(node)))
        set_example_value(node, example_value(place).detach().requires_grad_(example_value(node).requires_grad))
        return place

    for start, chain in writers:
        chain.update(chain.spec, destination=place_for(chain.node, start))
        for split in (user for user in chain.node.users if user.target in _SPLITS):
            for view in (split, *split.users):
                examples.run_again(view)
    for start, cat in nested:
        widths, dense = tuple(map(_width, cat.parts)), tuple(part.target in PRODUCTS for part in cat.parts)
        destination = memory if cat.node is root else place_for(cat.node, start)
        cat.node.op, cat.node.target, cat.node.kwargs = "call_function", concat.join, {}
        cat.node.args = (destination, widths, dense, *cat.parts)


def _relay(inner_first: list[_Cat], reach: Reach) -> None:
    """Passes each inner result to the outer `cat` through a norm that reads it, and with it that norm's moments."""
    for outer in inner_first:
        for value in outer.inner:
            chains = (fusion_at(user) for user in sorted(value.users) if user < outer.node)
            chain = next(
                (one for one in chains if one and _can_relay(one) and reach[one.node] >= reach[outer.node]), None
            )
            if chain is None:
                continue
            chain.update(chain.spec._replace(passes_input=True))
            _, alias, moments = added_results(chain.node, value, value)
            like = example_value(value).detach()
            set_example_value(moments, like.new_empty((4, _width(value)), dtype=accumulator(like.dtype)))
            outer.node.replace_input_with(value, alias)
            for user in list(outer.node.users) if outer.parts[0] is value else ():
                if later := _norm_of(outer.node, user):
                    later.update(later.spec, moments=moments)


def _can_relay(chain: Fusion) -> bool:
    return not (chain.why_not(passes_input=True) or chain.operands.destination)
