"""What `explain` returns."""

import collections
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

WIDTH = 100
INDUCTOR = "compiled by Inductor"
_MOST_NAMES = 3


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
    advice: str | None = None
    """That part of the reason which the user could change."""


@dataclass(frozen=True, repr=False)
class Report:
    """What `fuse` does with a model on given inputs. It prints as a summary, and then its entries by kind."""

    entries: tuple[Entry, ...]
    replay: tuple[str, ...] = ()
    """On a GPU, for each captured graph: whether it may be replayed as a CUDA graph, or why not."""
    note: str = ""
    """Where no kernel can run: that the entries say what would happen on a GPU."""
    summary: tuple[tuple[str, str], ...] = ()
    """A label and a text for each source of gain."""
    breaks: tuple[str, ...] = ()
    """Each graph break's cause and place."""

    @property
    def fused(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.route]

    @property
    def skipped(self) -> list[Entry]:
        return [entry for entry in self.entries if not entry.route]

    def __repr__(self) -> str:
        summary = self.summary or [("Norms", f"{len(self.fused)} of {len(self.entries)} chains fused")]
        lines = [line for label, text in summary for line in wrapped(f"{label:14}", text)]
        kinds = collections.defaultdict(list)
        for entry in self.entries:
            state = "eager" if entry.route is None else "Inductor" if entry.route == INDUCTOR else "fused"
            kinds[state, " + ".join(entry.ops), entry.advice if entry.route else entry.reason].append(entry.name)
        lines += [""] * bool(kinds)
        for (state, ops, advice), names in sorted(
            kinds.items(), key=lambda item: (item[0][0] == "eager", -len(item[1]))
        ):
            shown = ", ".join(name or "(model)" for name in names[:_MOST_NAMES]) + ", ..." * (len(names) > _MOST_NAMES)
            lines += wrapped(f"{len(names):4} {state:9}", "\n".join(filter(None, (f"{ops}: {shown}", advice))))
        return "\n".join([*lines, *["", self.note] * bool(self.note)])


def wrapped(label: str, text: str) -> list[str]:
    """The label, and beside it the text's lines within the page's width."""
    lines = [
        part for line in text.splitlines() for part in textwrap.wrap(line, WIDTH - len(label), break_on_hyphens=False)
    ]
    return [(" " * len(label) if index else label) + line for index, line in enumerate(lines)]


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
