"""How each peer of `bench model` runs: in which layout, and in which of torch.compile's modes."""

from typing import Any, NamedTuple

AS_WRITTEN, CHANNELS_LAST = "as written", "channels-last"
BEST_MODES = ("reduce-overhead", "default")
"""Unless a mode is asked for, torch.compile gets the first of these that runs."""


class Variant(NamedTuple):
    layout: str
    mode: str | None = None
    """None for a peer that torch.compile has no part in."""

    @property
    def has_cuda_graphs(self) -> bool:
        return self.mode in ("reduce-overhead", "max-autotune")

    def __str__(self) -> str:
        return f"{self.layout}, {self.mode} mode" if self.mode else self.layout


def stored(result: dict[str, Any], name: str) -> Variant:
    """The variant of a peer in a result. Older results have one layout and one mode for all peers."""
    peer = result["peers"][name]
    if "layout" in peer:
        return Variant(peer["layout"], peer["mode"])
    mode = (result.get("mode") or "default") if name in ("compile", "backend") else None
    return Variant(CHANNELS_LAST if result["channels_last"] else AS_WRITTEN, mode)
