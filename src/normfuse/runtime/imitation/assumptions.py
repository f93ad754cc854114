"""What a trace relied on, and Dynamo's own guards may not check: classes, functions' code, and cached results."""

import operator
import weakref
from collections.abc import Callable
from typing import Any

from normfuse.runtime.compat.guards import class_dict, versions

_IMMUTABLE_TYPE = 1 << 8
_ABSENT = object()


class Assumptions:
    """They are gathered while a frame is traced."""

    def __init__(self) -> None:
        self.names: set[str] = set()
        """Of all the attributes that the traced code may have read."""
        self.classes: set[type] = set()
        self.functions: set[Any] = set()
        self.builtins: dict[tuple[int, str], dict[str, Any]] = {}
        """The globals in which a name was not found, by their id and that name."""
        self.calls: list[tuple[Callable[..., Any], tuple, dict[str, Any], Any]] = []
        """Cached functions with no effects, each with its arguments and its result."""


class Check:
    """Whether they still hold. Every call of a graph asks, so the long loops run in C."""

    def __init__(self, assumed: Assumptions) -> None:
        bases = {base for kind in assumed.classes for base in kind.__mro__ if not base.__flags__ & _IMMUTABLE_TYPE}
        self._read, self._classes = assumed.names, list(map(class_dict, bases))
        self._dicts = [*self._classes, *{id(space): space for space in assumed.builtins.values()}.values()]
        self._versions, self._sizes = versions(self._dicts), list(map(len, self._classes))
        self._present = self._attributes()
        entries = [(space, name) for space, names in zip(self._classes, self._present, strict=True) for name in names]
        entries += [(space, name) for (_, name), space in assumed.builtins.items()]
        self._spaces, self._names = [space for space, _ in entries], [name for _, name in entries]
        self._absent = [_ABSENT] * len(entries)
        self._values = list(self._current())
        # A closure may hold the model, and Dynamo's caches outlive that.
        self._code = [(weakref.ref(function), function.__code__) for function in assumed.functions]
        self._calls = assumed.calls

    def _attributes(self) -> list[set[str]]:
        def matters(name: str, value: Any) -> bool:
            return name in self._read or (name.startswith("__") and callable(value))

        return [{name for name, value in space.items() if matters(name, value)} for space in self._classes]

    def _current(self) -> Any:
        return map(dict.get, self._spaces, self._names, self._absent)

    def _has_same_entries(self) -> bool:
        if (sizes := list(map(len, self._classes))) != self._sizes:
            if self._attributes() != self._present:
                return False
            self._sizes = sizes
        return all(map(operator.is_, self._current(), self._values))

    def __call__(self) -> bool:
        if (now := versions(self._dicts)) != self._versions:
            if not self._has_same_entries():
                return False
            self._versions = now
        for reference, code in self._code:
            if (function := reference()) is not None and function.__code__ is not code:
                return False
        return not self._calls or all(call(*args, **kwargs) is result for call, args, kwargs, result in self._calls)
