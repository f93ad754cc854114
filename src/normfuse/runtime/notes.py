"""How each batch norm ran, for `explain`. Only at run time are the tensors, and so the route, known."""

from contextvars import ContextVar
from typing import NamedTuple


class Note(NamedTuple):
    route: str | None
    """None if PyTorch ran it."""
    reason: str | None
    product: str | None = None
    """The kind of product that the kernels took in, if any."""


listener: ContextVar[list[Note] | None] = ContextVar("listener", default=None)
"""While this is a list, each batch norm appends its note."""
