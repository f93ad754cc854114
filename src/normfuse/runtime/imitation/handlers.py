"""Reads from bytecode what becomes of an exception, and what a branch is for. The instructions are Dynamo's."""

import enum
from collections.abc import Mapping, Sequence
from typing import Any

_ALWAYS_JUMP = {"JUMP_FORWARD", "JUMP_ABSOLUTE", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"}
_IMPLICIT = (["COPY", "POP_EXCEPT"], ["CALL_INTRINSIC_1", "RERAISE"])
"""How the handlers begin that Python puts around another handler, and around a generator."""


class Handling(enum.IntEnum):
    NONE = 0
    CLEANS_UP = 1
    """Code runs, and an exception goes on: a `finally`, or an `except` that raises."""
    CATCHES = 2


def handling(first: Any, instructions: Sequence[Any], places: Mapping[Any, int]) -> Handling:
    """Of the one handler that begins with the instruction `first`. That of a `with` is judged by its context."""
    start = places[first]
    opening = [one.opname for one in instructions[start : start + 2]]
    if "WITH_EXCEPT_START" in opening or opening in _IMPLICIT:
        return Handling.NONE
    seen, waiting = set(), [start]
    while waiting:
        if (place := waiting.pop()) in seen:
            continue
        seen.add(place)
        one = instructions[place]
        if one.opname.startswith(("RETURN", "YIELD")):
            return Handling.CATCHES
        waiting += [] if one.target is None else [places[one.target]]
        waiting += [] if one.opname in (*_ALWAYS_JUMP, "RERAISE", "RAISE_VARARGS") else [place + 1]
    return Handling.CLEANS_UP


def is_in_set_up(current: Any, instructions: Sequence[Any], places: Mapping[Any, int]) -> bool:
    """Whether a branch around this instruction goes on to store an attribute, as `if self.grid is None:` does."""
    place = places.get(current, 0)
    ends = [places[one.target] for one in instructions[:place] if "JUMP" in one.opname and "_IF_" in one.opname]
    return any(one.opname == "STORE_ATTR" for one in instructions[place : max(ends, default=0)])
