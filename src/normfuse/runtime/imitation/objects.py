"""What a trace relied on about single objects, and Dynamo's guards miss. A source is the expression that reads one."""

import collections
from typing import Any

from normfuse.runtime.imitation import rules

_MODULE_SLOTS = ("_modules", "_parameters", "_buffers", "_hooks")
_TWO_NAMES = "a write to an object whose `__dict__` has another name"


def spelled_types(value: Any) -> Any:
    return tuple(map(spelled_types, value)) if type(value) is tuple else type(value).__name__


class Objects:
    """`read` and `write` return why the trace cannot go on, if it cannot."""

    def __init__(self) -> None:
        self.checks: list[str] = []
        """Expressions that must be true at each call."""
        self.identified: set[str] = set()
        """The sources of objects that were compared, searched for or used as keys."""
        self._read: dict[type, dict[str, int]] = collections.defaultdict(dict)
        self._written: set[type] = set()
        self._written_dicts: set[int] = set()

    def read(self, source: str, value: Any, by_user: bool) -> str | None:
        kind = type(value)
        if by_user and kind is tuple:  # Dynamo compares it with `==`, for which 1 is 1.0.
            self.checks.append(f"spelled_types({source}) == {spelled_types(value)!r}")
        if by_user and kind is float and value == 0:
            self.checks.append(f"str({source}) != {str(-value)!r}")
        if kind in rules.IMMUTABLE or source.endswith(_MODULE_SLOTS):
            return None
        self._read[kind][source] = id(value)
        if issubclass(kind, collections.OrderedDict) and len(value) > 1:  # Dynamo's guard misses `move_to_end`.
            if not all(type(key) in (str, int) for key in value):
                return "an OrderedDict whose keys are neither strings nor integers"
            self.checks.append(f"list({source}) == {list(value)!r}")
        return _TWO_NAMES if id(value) in self._written_dicts and not source.endswith("__dict__") else None

    def write(self, kind: type, value: Any) -> str | None:
        self._written.add(kind)
        if not hasattr(value, "__dict__"):
            return None
        self._written_dicts.add(space := id(vars(value)))
        names = [source for source, one in self._read[dict].items() if one == space]
        return None if all(name.endswith("__dict__") for name in names) else _TWO_NAMES

    def reflect(self, source: str, value: Any, name: str) -> None:
        """The code reads one of `rules.REFLECTION`."""
        if name.endswith("name__") and isinstance(spelled := getattr(value, name, None), str):
            self.checks.append(f"{source}.{name} == {spelled!r}")
        elif type(getattr(value, "__dict__", None)) is dict:
            self.checks.append(f"list({source}.__dict__) == {list(vars(value))!r}")

    def expressions(self) -> list[str]:
        """Also that objects are still distinct, where the trace wrote to one of their type or told them apart."""
        found = list(self.checks)
        for kind, read in self._read.items():
            names = {one: name for name, one in read.items() if kind in self._written or name in self.identified}
            found += [f"len(set(map(id, [{', '.join(names.values())}]))) == {len(names)}"] * (len(names) > 1)
        return list(dict.fromkeys(found))
