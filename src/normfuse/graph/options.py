"""How a region is captured, rewritten and replayed."""

from collections.abc import Callable
from typing import Any, NamedTuple

from normfuse.ops.chain.dispatch import chain_op
from normfuse.ops.chain.spec import ChainSpec

CHOICES = ("inductor", "replay", "layout")
"""The options that `fuse` takes. With None, normfuse decides by what pays."""


class Options(NamedTuple):
    inductor: bool | None = False
    """Whether Inductor gets the pieces that are left."""
    replay: bool | None = None
    layout: bool | None = None
    """Whether activations become channels-last."""
    compiled: bool = False
    """Whether a compiler takes the graph next. Otherwise it must run as it is."""
    make: Callable[[ChainSpec], Any] = chain_op
    """Gives the operator for a spec."""
    imagines_gpu: bool = False
    """Whether a graph on the CPU is rewritten as it would be on a GPU."""
    steps_aside: bool = True
    """Whether a region is timed against eager, and leaves its calls to eager if that is faster."""

    @property
    def choices(self) -> dict[str, bool]:
        return {name: value for name in CHOICES if (value := getattr(self, name)) is not None}
