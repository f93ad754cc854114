"""`verify`: its attempts, and its conclusion."""

import dataclasses
from collections.abc import Callable
from typing import Any

from torch import nn

from normfuse.graph import status
from normfuse.graph.capture import install
from normfuse.graph.status import RegionStatus
from normfuse.ops.chain.modules import is_across_ranks
from normfuse.ops.shared.registered import dtype_name
from normfuse.runtime.backend import PLAIN_TENSORS
from normfuse.runtime.switches import is_disabled
from normfuse.verification import culprit, fused
from normfuse.verification.comparison import Comparison
from normfuse.verification.meter import Meter
from normfuse.verification.reference import Reference
from normfuse.verification.steps import Call, Change
from normfuse.verification.verdict import Verdict

ATTEMPTS = 3
"""Rounding can fail one by chance, so a tensor differs only if it does in each. Each has slightly other weights."""
_LATER = Change(0, 1 / 8, only_shrinks=True)


def verify(model: nn.Module | Callable[..., Any], /, *args: Any, **kwargs: Any) -> Verdict:
    """Compares the fused call `model(*args, **kwargs)` with eager's, and on a GPU times both.

    The model need not be fused, and may be a method such as a training step. It runs under the caller's autocast and
    gradient mode. The model, its gradients and the random number generators are left as they were.
    """
    call = Call(model, args, kwargs)
    _check(call.model)
    meter = Meter(call.device) if call.device.type == "cuda" else None
    reference, suspects, timing = Reference(call), None, None
    for attempt in range(ATTEMPTS):
        nudges = [reference.nudge(attempt)] * bool(attempt)
        points = [fused.Point(changes, reference.yardstick(changes)) for changes in (nudges, [_LATER, *nudges])]
        with fused.fused_steps(call, fused.Variant()) as steps:
            found = [_cleared(one, suspects) for one in fused.check(call.model, steps, *points)]
            regions = install.regions(call.model)
            rows, suspects = status.current(regions), {(one.part, one.name) for one in found if one.problem}
            if meter and not suspects:
                runners = [region.runner for region in regions.values() if region.runner]
                timing = meter.measure(steps.step, sum(runner.replays.held() for runner in runners))
            del regions, steps
        if not suspects or any(one.is_certain for one in found):
            break
    against = dtype_name(reference.dtype) if reference.dtype else "eager"
    notes = _notes(reference, rows, len(points[0].yardstick.unsettled))
    if not any(one.part == "outputs" for one in found):
        notes = ("The call returned no tensor, so no output was compared.", *notes)
    verdict = Verdict(tuple(found), against, any(row.replayed for row in rows), fused=timing, notes=notes)
    if suspects:
        verdict = _with_culprit(verdict, call, points, rows)
    elif meter:
        with reference.steps() as steps:
            steps.run([])
            verdict = dataclasses.replace(verdict, eager=meter.measure(steps.step))
    return dataclasses.replace(verdict, peak_bytes=meter.highest() if meter else None)


def _check(model: nn.Module) -> None:
    if is_disabled():
        raise ValueError("verify was called inside normfuse.disabled(), where nothing is fused")
    for name, parameter in model.named_parameters():
        if type(parameter) not in PLAIN_TENSORS and hasattr(parameter, "device_mesh"):
            raise ValueError(f"{name} is sharded, but verify needs whole parameters: call it before sharding the model")
    if any(map(is_across_ranks, model.modules())):
        raise ValueError(
            "model has a SyncBatchNorm, whose ranks would wait for each other: call verify before converting the norms"
        )


def _cleared(comparison: Comparison, suspects: set[tuple[str, str]] | None) -> Comparison:
    """It has no problem if it had none in an earlier attempt."""
    stands = suspects is None or comparison.is_certain or (comparison.part, comparison.name) in suspects
    return comparison if stands else dataclasses.replace(comparison, problem=None)


def _notes(reference: Reference, rows: list[RegionStatus], unsettled: int) -> tuple[str, ...]:
    notes = []
    if not any(row.state == "fused" or row.replayed for row in rows):
        why = rows[0].detail.removeprefix("eager: ") if rows else "no region ran"
        notes.append(f"Nothing was fused, so eager was compared with itself: {why}.")
    if reference.dtype is None:
        notes.append(f"The reference is eager, since {reference.why_eager}. Its error is how far rounding moves it.")
    if unsettled:
        notes.append(f"{unsettled} tensors were left out: their shapes or infinities differ between eager's own runs.")
    return tuple(notes)


def _with_culprit(verdict: Verdict, call: Call, points: list[fused.Point], rows: list[RegionStatus]) -> Verdict:
    suspects = {(one.part, one.name) for one in verdict.differences}

    def differs(variant: fused.Variant) -> bool:
        with fused.fused_steps(call, variant) as steps:
            return any(
                one.problem and (one.part, one.name) in suspects for one in fused.check(call.model, steps, *points)
            )

    in_use = ["replay"] * verdict.replayed + ["inductor"] * any("Inductor" in row.detail for row in rows) + ["layout"]
    option, (module, cures) = culprit.option(differs, in_use), culprit.module(call.model, differs)
    notes = [f"The difference goes away with fuse(model, {option}=False)."] * bool(option)
    if module:
        others = (
            f"The difference goes away with fuse(model, skip=[{module!r}])." if cures else "Other modules differ too."
        )
        notes.append(f"It shows with {module} fused alone. {others}" if not cures else others)
    notes = notes or ["It goes with no single option or module, but only with the model's own forward."]
    return dataclasses.replace(verdict, option=option, module=module or None, notes=(*notes, *verdict.notes))
