"""`status`: what a fused model's latest calls did."""

from dataclasses import dataclass

from torch import nn

from normfuse.graph.capture.idle import UNDER_COMPILE
from normfuse.graph.capture.install import regions
from normfuse.graph.capture.region import Record, Region
from normfuse.graph.report import table
from normfuse.runtime.switches import is_skipped


@dataclass(frozen=True)
class RegionStatus:
    """One region's calls in one mode."""

    name: str
    """Of its module, as in `named_modules()`."""
    mode: str
    """Either "training" or "evaluation"."""
    calls: int
    traces: int
    compile_seconds: float
    state: str
    """Of the latest call: "fused", "eager", or "plain Python" if it left its parts to be regions."""
    replayed: bool
    detail: str
    """For people. Its wording may change."""


class Status(str):
    """What `status` printed. An interactive prompt does not show it again."""

    regions: tuple[RegionStatus, ...] = ()

    def __repr__(self) -> str:
        return ""


def status(model: nn.Module) -> Status:
    """Prints what each region's latest call did, in training and in evaluation: fused, replayed, or why not."""
    rows = current(found := regions(model))
    if rows:
        cells = [
            (row.name or "(model)", str(row.calls), row.mode, str(row.traces), f"{row.compile_seconds:.1f}", row.detail)
            for row in rows
        ]
        text = "\n".join(table([("region", "calls", "mode", "traces", "compile s", "latest call"), *cells]))
    elif found:
        text = f"No part of the model has been called, outside transforms.\n{UNDER_COMPILE}."
    else:
        text = "The whole model is skipped." if is_skipped(model) else "The model is not fused."
    print(text)
    result = Status(text)
    result.regions = tuple(rows)
    return result


def current(found: dict[str, Region]) -> list[RegionStatus]:
    """Without the parts that a region around them has run since, as one whole."""
    from normfuse.graph.replay.policy import REPLAYED

    rows = []
    for name, region in found.items():
        parts = name.split(".") if name else []
        around = [found[outer] for count in range(len(parts)) if (outer := ".".join(parts[:count])) in found]
        for training, record in region.records.items():
            later = [one.records[training] for one in around if one.records[training].began > record.began]
            if record.latest is not None and all(_state(one) == "plain Python" for one in later):
                replayed = REPLAYED in getattr(record.latest, "outcomes", ())
                counts = record.calls, record.traces, record.compile_seconds
                mode = "training" if training else "evaluation"
                rows.append(RegionStatus(name, mode, *counts, _state(record), replayed, str(record)))
    return rows


def _state(record: Record) -> str:
    return "eager" if isinstance(record.latest, str) else getattr(record.latest, "state", "plain Python")
