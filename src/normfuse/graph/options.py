"""How a captured graph is rewritten."""

from collections.abc import Callable
from typing import Any, NamedTuple

from normfuse.ops.chain.dispatch import chain_op
from normfuse.ops.chain.spec import ChainSpec


class Options(NamedTuple):
    inductor: bool | None = False
    """Whether Inductor gets the pieces that are left. With None it gets those that are worth it."""
    compiled: bool = False
    """Whether a compiler takes the graph next. Otherwise it must run as it is."""
    make: Callable[[ChainSpec], Any] = chain_op
    """Gives the operator for a spec."""
