"""What `explain` returns."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Entry:
    """One chain of a model. Routes and reasons are for people, and their wording may change."""

    name: str
    """The norm's name in the model."""
    ops: tuple[str, ...]
    """The operators of the chain, in order."""
    route: str | None
    """How the kernels run it, or None if PyTorch does."""
    reason: str | None
    """Why it is not fused, or why the chain ends early."""


@dataclass(frozen=True, repr=False)
class Report:
    """What `fuse` does with a model on given inputs. It prints as a table."""

    entries: tuple[Entry, ...]
    replay: tuple[str, ...] = ()
    """On a GPU, for each captured graph: whether it may be replayed as a CUDA graph, or why not."""
    note: str = ""
    """Where no kernel can run: that the entries say what would happen on a GPU."""

    @property
    def fused(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.route]

    @property
    def skipped(self) -> list[Entry]:
        return [entry for entry in self.entries if not entry.route]

    def __repr__(self) -> str:
        rows = [("name", "ops", "route", "reason")]
        rows += [(e.name, " + ".join(e.ops), e.route or "not fused", e.reason or "") for e in self.entries]
        total = f"{len(self.fused)} of {len(self.entries)} chains fused"
        return "\n".join([*table(rows), *self.replay, *filter(None, [self.note]), total])


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
