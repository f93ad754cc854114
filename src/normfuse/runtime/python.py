"""Small helpers for Python itself."""

import contextlib
import gc
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


@contextlib.contextmanager
def without_collections() -> Iterator[None]:
    """Pauses the garbage collector."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def closure(starts: Iterable[T], neighbours: Callable[[T], Iterable[T]]) -> set[T]:
    """These, their neighbours, and so on."""
    found: set[T] = set()
    waiting = list(starts)
    while waiting:
        if (item := waiting.pop()) not in found:
            found.add(item)
            waiting += neighbours(item)
    return found


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]
