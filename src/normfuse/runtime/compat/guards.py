"""Splits Dynamo's guards in two: those that hold while a model's dicts are unchanged, and the rest.

Dynamo visits a node for each attribute of each module at each call. A dict's version says in one step that it still
holds the same objects.
"""

import collections
import gc
import itertools
import re
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn
from torch._C._dynamo.guards import DictGuardManager, dict_version

from normfuse.runtime.compat.tensors import tensor_guard

_OF_IDENTITY = {"TYPE_MATCH", "ID_MATCH", "NOT_NONE"}
_OF_LENGTH = {*_OF_IDENTITY, "DICT_LENGTH", "LENGTH_CHECK"}
_OF_KEYS = {*_OF_LENGTH, "DICT_CONTAINS"}
_OF_CONSTANTS = {*_OF_LENGTH, "EQUALS_MATCH", "NONE_MATCH", "TRUE_MATCH", "FALSE_MATCH"}
_OF_TENSORS = {"TYPE_MATCH", "TENSOR_MATCH", "DIMENSION_DYNAMIC_MARKING_GUARD"}
"""A mark only asks for a graph with other symbols. The graph that there is stays right."""
_CONSTANTS = (type(None), bool, int, float, str)
_TENSORS = (Tensor, nn.Parameter)
_ITEM = re.compile(r"DictGetItemGuardAccessor\('([\w-]+)'\)")
_attributes = vars(nn.Module)["__dict__"].__get__
"""As `vars`, which goes through a module's slower attribute lookup."""


def versions(dicts: Iterable[dict[str, Any]]) -> list[int]:
    """Each change gives a dict a version that no dict has had, except from Python 3.12 on an empty dict's `update`.

    `zip` saves a tuple for each call.
    """
    return list(itertools.starmap(dict_version, zip(dicts, strict=True)))


def class_dict(kind: type) -> dict[str, Any]:
    """The dict of which `vars` gives a view. It must only be read."""
    [space] = gc.get_referents(vars(kind))
    return space


def _is_constant(value: Any) -> bool:
    return type(value) in _CONSTANTS or (type(value) is tuple and all(map(_is_constant, value)))


def _has_only(node: Any, kinds: set[str]) -> bool:
    return all(type(guard).__name__ in kinds for guard in node.get_leaf_guards())


def _children(node: Any) -> list[tuple[str, Any]]:
    """Each with the way in which it is reached."""
    return [(way.repr(), child) for way, child in zip(node.get_accessors(), node.get_child_managers(), strict=True)]


class _Places:
    """Items of dicts. To hold the items themselves would keep a replaced buffer's memory."""

    def __init__(self) -> None:
        self.dicts: list[dict[str, Any]] = []
        self.keys: list[str] = []

    def add(self, space: dict[str, Any], key: str) -> None:
        self.dicts.append(space)
        self.keys.append(key)

    def items(self) -> Any:
        return map(dict.get, self.dicts, self.keys)


class Snapshot:
    """What the guards under one module read. It holds no module, and no module's `__dict__`."""

    def __init__(self, root: Any, model: nn.Module, source: str, on_death: Callable[[Any], None]) -> None:
        """`root` has all the guards, and `source` is the model's name there. `on_death` is told if a part dies."""
        self._dicts: list[dict[str, Any]] = []
        self._empty: list[Any] = []
        self._modules, self._tensors = _Places(), _Places()
        self._seen: set[int] = set()
        self._covered: dict[int, Any] = {}
        """The nodes that it stands for, with all below them."""
        root = root.clone_manager(bool)  # Another thread's check may reorder the original's nodes.
        for _, node in _children(root):
            if node.get_source() == source:
                self._module(node, model)
        self.rest = root.clone_manager(lambda node: id(node) not in self._covered)
        """The guards that it does not stand for. They refer to the original, which must outlive them."""
        self._covered, self._seen = {}, set()
        modules = [model, *self._modules.items()]
        self._references = [weakref.ref(module, on_death) for module in modules]
        self._types, self._versions = list(map(type, modules)), versions(self._dicts)
        self._own_versions = versions(map(_attributes, modules))
        tensors = list(self._tensors.items())
        self._suits = tensor_guard(tensors) if tensors else None
        """It also checks the dispatcher's modes, which `rest` takes from the original's latest check."""

    def holds(self, model: nn.Module) -> bool:
        """No two dicts ever have one version, so this also tells another model from its own."""
        if versions(self._dicts) != self._versions or any(self._empty):
            return False
        modules = [model, *self._modules.items()]
        return (
            list(map(type, modules)) == self._types
            and versions(map(_attributes, modules)) == self._own_versions
            and self._suits is not None
            and self._suits(*self._tensors.items())
        )

    def _cover(self, node: Any, kinds: set[str], below: list[bool]) -> bool:
        if is_covered := all(below) and _has_only(node, kinds):
            self._covered[id(node)] = node
        return is_covered

    def _module(self, node: Any, module: nn.Module) -> bool:
        below = [
            way == "GetGenericDictGuardAccessor" and self._dict(child, _attributes(module), is_held=False)
            for way, child in _children(node)
        ]
        return self._cover(node, _OF_IDENTITY, below)

    def _dict(self, node: Any, space: dict[str, Any], is_held: bool) -> bool:
        below = []
        for way, child in _children(node):
            item = _ITEM.fullmatch(way)
            below.append(item is not None and item[1] in space and self._item(child, space, item[1], is_held))
        if isinstance(node, DictGuardManager):  # It goes by the keys' order.
            keys = list(space)
            for index, (of_key, of_value) in node.get_key_value_managers().items():
                if index >= len(keys) or type(keys[index]) is not str:
                    return False
                below.append(of_key is None or self._constant(of_key))
                below.append(of_value is None or self._item(of_value, space, keys[index], is_held))
        return self._cover(node, _OF_KEYS, below)

    def _item(self, node: Any, space: dict[str, Any], key: str, is_held: bool) -> bool:
        if _is_constant(value := space[key]):
            return self._constant(node)
        is_ordered = isinstance(node, DictGuardManager)
        is_leaf = not (is_ordered or node.get_child_managers())
        if type(value) is dict:
            if not value:
                self._empty.append(value)
            elif is_ordered or not _has_only(node, _OF_IDENTITY) or not (is_leaf or self._has_only_new_tensors(value)):
                self._dicts.append(value)
            return self._dict(node, value, is_held=True)
        if type(value) is collections.OrderedDict and not value and is_leaf:  # Its order has no version.
            self._empty.append(value)
            return self._cover(node, _OF_LENGTH, [])
        if is_held and issubclass(type(value), nn.Module):
            self._note(self._modules, space, key)
            return self._module(node, value)
        if is_held and type(value) in _TENSORS and is_leaf and self._cover(node, _OF_TENSORS, []):
            self._note(self._tensors, space, key)
            return True
        return False

    def _has_only_new_tensors(self, space: dict[str, Any]) -> bool:
        """Each is then looked up and checked at each call, so the dict's version would add nothing."""
        new = {id(value) for value in space.values() if type(value) in _TENSORS} - self._seen
        return len(new) == len(space)

    def _constant(self, node: Any) -> bool:
        below = [way.startswith("TupleGetItemGuardAccessor") and self._constant(one) for way, one in _children(node)]
        return self._cover(node, _OF_CONSTANTS, below)

    def _note(self, places: _Places, space: dict[str, Any], key: str) -> None:
        if id(space[key]) not in self._seen:
            self._seen.add(id(space[key]))
            places.add(space, key)
