"""A carrier is a tensor of a subclass that only carries metadata, as MONAI's do.

A region runs on the plain tensor, and the subclass sees it as one function. Before a graph first does that, one call
runs in eager, to show that the subclass leaves each operator as it is and gives each result the same metadata.
That may depend on the metadata and on shapes, so each later call shows the subclass each distinct call again.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.overrides import TorchFunctionMode

from normfuse.graph.ir import effects
from normfuse.runtime.backend import PLAIN_TENSORS
from normfuse.runtime.compat.tensors import tree_leaves, tree_map_only

_SETTINGS = (bool, int, float, str)
_HARMLESS = {
    *("__torch_function__", "__new__", "__init__", "__repr__", "__str__", "__format__", "__deepcopy__", "__array__"),
    *("__reduce_ex__", "__setstate__", "__array_wrap__", "__init_subclass__"),
}
_READS_NO_VALUES = {
    *("__get__", "__len__", "size", "dim", "ndimension", "numel", "stride", "is_contiguous", "is_floating_point"),
    *("as_subclass", "detach"),
}


class Unproven(Exception):
    """A graph is about to run on a carrier that has not been shown to be one. Nothing of the call has run yet."""


class Example:
    """One of the model's calls, on tensors with no data."""

    def __init__(self, function: Any, args: tuple, kwargs: dict[str, Any], result: Any, kind: type) -> None:
        self._function = function
        self._args, self._kwargs, self._result = tree_map_only(Tensor, _blank, (args, kwargs, result))
        self._arguments = _identities(self._args, self._kwargs)
        pairs = zip(tree_leaves((args, kwargs)), tree_leaves((self._args, self._kwargs)), strict=True)
        self._carried = {id(blank) for given, blank in pairs if type(given) is kind}

    def is_left_alone_by(self, carrier: Tensor) -> bool:
        args = tuple(self._dressed(value, carrier) for value in self._args)
        kwargs = {name: self._dressed(value, carrier) for name, value in self._kwargs.items()}
        try:
            with _Inside(self._function, self._arguments, lambda *_, **__: self._result) as inside:
                found = carrier.__torch_function__(self._function, (type(carrier),), args, kwargs)
        except (RuntimeError, IndexError, ValueError):  # It works on the values. The eager call will show how.
            return False
        return not inside.changed(found)

    def _dressed(self, value: Any, carrier: Tensor) -> Any:
        if id(value) in self._carried:
            value = Tensor.as_subclass(value, type(carrier))
            vars(value).update(vars(carrier))
        elif type(value) in (list, tuple):
            value = type(value)(self._dressed(part, carrier) for part in value)
        return value


class Carrier:
    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.plain = tensor, _as_plain(tensor)
        example = self.wrapped(blank := self.plain.detach())
        self.leaves_results = _identity(example) == _identity(blank)
        settings = ((name, value if type(value) in _SETTINGS else type(value)) for name, value in vars(tensor).items())
        self.key = type(tensor), type(example), *settings
        """All on which the subclass's doings are likely to depend. Each key is shown in eager anew."""

    def own_names(self) -> frozenset[str]:
        """The attributes that the plain tensor lacks, or has otherwise."""
        return frozenset({"__class__", "__dict__", *vars(self.tensor), *_class_names(type(self.tensor))})

    def unwrapped(self, value: Any) -> Any:
        return self.plain if value is self.tensor else value

    def wrapped(self, result: Tensor) -> Tensor:
        if result is self.plain:
            return self.tensor
        return self.tensor.__torch_function__(region, (type(self.tensor),), (self.tensor, lambda: result), {})

    def observe(self, call: Callable[[], Any]) -> tuple[Any, list[Example] | str]:
        """The result of a call in eager, and either its examples or why it shows that this is no carrier."""
        watcher = _Outside(type(self.tensor), self.wrapped(self.plain.detach()))
        with watcher:
            result = call()
        examples = list(watcher.examples.values())
        return result, f"{type(self.tensor).__name__} {watcher.fault}" if watcher.fault else examples

    def leaves_alone(self, examples: list[Example]) -> bool:
        """Whether, with this tensor's metadata, the subclass still changes none of these calls. No operator runs."""
        return all(example.is_left_alone_by(self.tensor) for example in examples)


def region(_: Tensor, result: Callable[[], Tensor]) -> Tensor:
    """What a subclass sees. It may cache each function that it meets, so this is no closure."""
    return result()


def find(values: Sequence[Any]) -> Carrier | str | None:
    """The carrier among a call's arguments, or why their subclasses must see plain Python."""
    found = [value for value in values if type(value) not in PLAIN_TENSORS and isinstance(value, Tensor)]
    if not found or not torch.overrides.has_torch_function(found):
        return None
    if len(found) > 1:
        return "several of its arguments are tensors of a subclass"
    names = {name for name in _class_names(type(found[0])) if name.startswith("__")}
    own = sorted(name for name in names - _HARMLESS if callable(getattr(Tensor, name, None)))
    if own:
        return f"{type(found[0]).__name__} has its own {own[0]}"
    carrier = Carrier(found[0])
    return carrier if carrier.leaves_results else f"{type(found[0]).__name__} changes what functions return"


def _class_names(kind: type) -> set[str]:
    return {name for part in kind.__mro__ if part not in Tensor.__mro__ for name in vars(part)}


def _as_plain(tensor: Tensor) -> Tensor:
    return Tensor.as_subclass(tensor, Tensor)


def sources(graph: Graph) -> list[frozenset[int]]:
    """For each output that is a tensor, the positions of the tensors among the inputs that it is computed from."""
    found: dict[Node, frozenset[int]] = {}
    for position, node in enumerate(graph.nodes):
        is_number = not effects.is_tensor(node) and not effects.has_memory(node)
        inherited = frozenset().union(*(found[other] for other in node.all_input_nodes))
        found[node] = frozenset() if is_number else frozenset([position]) if node.op == "placeholder" else inherited
    outputs: Any = graph.output_node().args[0]
    return [found[node] if effects.is_tensor(node) else frozenset() for node in outputs]


class _Outside(TorchFunctionMode):
    """Sees what the model calls."""

    def __init__(self, kind: Any, example: Tensor) -> None:
        """`example` is like what the region would return."""
        super().__init__()
        self._kind, self._example = kind, example
        self.fault: str | None = None
        self.examples: dict[Any, Example] = {}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "a function")
        if self.fault or not any(type(value) is self._kind for value in tree_leaves((args, kwargs))):
            return function(*args, **kwargs)
        with _Inside(function, _identities(args, kwargs)) as inside:
            result = self._kind.__torch_function__(function, types, args, kwargs)
        found = tree_leaves(result)
        if inside.changed(result):
            self.fault = f"changes what {name} does, or reads its values"
        elif name != "__get__" and not all(self._is_like_the_input(t) for t in found if isinstance(t, Tensor)):
            self.fault = f"gives the result of {name} another type or other metadata"
        elif not isinstance(result, torch.autograd.graph.Node):  # An example must not keep the call's graph alive.
            key = function, *kwargs, *map(_outline, tree_leaves((args, kwargs)))
            if key not in self.examples:
                self.examples[key] = Example(function, args, kwargs, result, self._kind)
        return result

    def _is_like_the_input(self, tensor: Tensor) -> bool:
        return type(tensor) is type(self._example) and _are_equal(vars(tensor), vars(self._example))


class _Inside(TorchFunctionMode):
    """Sees what the subclass calls in its place."""

    def __init__(self, function: Any, arguments: list[Any], stand_in: Any = None) -> None:
        """`arguments` are identities. `stand_in` runs in the place of the model's own call."""
        super().__init__()
        self._stand_in = stand_in or function
        self._function, self._arguments = function, arguments
        self.results: list[Any] | None = None
        self.meddles = False
        """Whether it wrote to a tensor, or read one of the model's: on other values it might then do anything."""

    def changed(self, result: Any) -> bool:
        return self.meddles or _identities(result) != self.results

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        is_first = self.results is None and function == self._function
        is_it = is_first and _identities(args, kwargs) == self._arguments
        result = (self._stand_in if is_it else function)(*args, **kwargs)
        if is_it:
            self.results, self._kept = _identities(result), result
        elif name not in _READS_NO_VALUES:
            writes = name.endswith("_") != name.endswith("__") or name.startswith(("__i", "__setitem"))
            given = [_identity(value) for value in tree_leaves((args, kwargs)) if isinstance(value, Tensor)]
            self.meddles |= writes or any(one in self._arguments or one in (self.results or ()) for one in given)
        return result


def _blank(tensor: Tensor) -> Tensor:
    with torch.inference_mode(False):
        return torch.zeros((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape)


def _outline(value: Any) -> Any:
    return (type(value), (plain := _as_plain(value)).shape, plain.dtype) if isinstance(value, Tensor) else repr(value)


def _identities(*values: Any) -> list[Any]:
    """Of the leaves. Each call of a region runs this hundreds of times, which `tree_leaves` is too slow for."""
    found = []
    for value in values:
        if isinstance(value, list | tuple | dict):
            found += _identities(*(value.values() if isinstance(value, dict) else value))
        else:
            found.append(_identity(value))
    return found


def _identity(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value if isinstance(value, int | float | str | torch.dtype | torch.device) else id(value)
    plain = _as_plain(value)
    return (plain.data_ptr(), plain.shape, plain.stride(), plain.dtype) if plain.layout == torch.strided else id(value)


def _are_equal(one: Any, other: Any) -> bool:
    if one is other or type(one) is not type(other):
        return one is other
    if isinstance(one, Mapping):
        return one.keys() == other.keys() and all(_are_equal(value, other[key]) for key, value in one.items())
    if isinstance(one, list | tuple):
        return len(one) == len(other) and all(map(_are_equal, one, other))
    if isinstance(one, Tensor):
        return one.device == other.device and torch.equal(_as_plain(one), _as_plain(other))
    return np.array_equal(one, other) if isinstance(one, np.ndarray) else (one == other) is True
