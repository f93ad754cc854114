"""Runs a call fused, from its first trace to its first replay, and compares two of those runs with eager."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import nn

from normfuse.graph import status
from normfuse.graph.capture import install, skips
from normfuse.graph.capture.region import Region
from normfuse.runtime.switches import is_skipped
from normfuse.verification.comparison import Comparison, Yardstick
from normfuse.verification.steps import Call, Change, Steps

MOST_CALLS = 8


class Point(NamedTuple):
    """Weights and inputs, and what eager gives for them."""

    changes: Sequence[Change]
    yardstick: Yardstick


class Variant(NamedTuple):
    """How the model is fused, where that is not as the user has it."""

    only: nn.Module | None = None
    skipped: nn.Module | None = None
    switched_off: str | None = None


@contextlib.contextmanager
def fused_steps(call: Call, variant: Variant) -> Iterator[Steps]:
    changes: Any = {"steps_aside": False} | ({variant.switched_off: False} if variant.switched_off else {})

    def prepare(model: nn.Module) -> None:
        if variant.skipped is not None:
            skips.mark(model, {*filter(is_skipped, model.modules()), *variant.skipped.modules()})
        install.cover_anew(model, lambda options: Region(options._replace(**changes)), variant.only)

    with call.steps(prepare) as steps:
        yield steps


def check(model: nn.Module, steps: Steps, first: Point, later: Point) -> list[Comparison]:
    """For each tensor, the first call's comparison, unless only the later call's has a problem.

    The later call has other weights and inputs than any before it, so that what is stale shows.
    """
    from normfuse.graph.replay.kinds import WARMING_UP

    found = {(one.part, one.name): one for one in first.yardstick.compare(steps.run(first.changes))}
    for _ in range(MOST_CALLS - 2):
        if not any(WARMING_UP in row.detail for row in status.current(install.regions(model))):
            break
        steps.run(first.changes)
    for one in later.yardstick.compare(steps.run(later.changes)):
        if one.problem and not getattr(found.get((one.part, one.name)), "problem", None):
            found[one.part, one.name] = dataclasses.replace(one, problem=f"in a later call, {one.problem}")
    return list(found.values())
