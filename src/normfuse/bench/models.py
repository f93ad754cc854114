"""`bench model`: checks a fused model, then times its training step beside eager PyTorch and torch.compile."""

import contextlib
import copy
import os
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn

import normfuse
from normfuse.bench import accuracy, timing
from normfuse.bench.errors import BenchError, users_code
from normfuse.bench.loading import Workload
from normfuse.bench.trainer import Trainer, floats
from normfuse.bench.variants import AS_WRITTEN, BEST_MODES, CHANNELS_LAST, Variant
from normfuse.runtime import cuda_graphs
from normfuse.runtime.python import first_line
from normfuse.verification.verdict import Verdict

_WARM_STEPS = 12
"""Enough for a recording, or for a trial against eager with a clear answer."""


@dataclass(frozen=True)
class Settings:
    batch: int
    dtype: torch.dtype
    device: str
    peers: tuple[str, ...]
    """Of "compile" and "backend", those to time beside eager PyTorch and `fuse`."""
    mode: str | None = None
    """torch.compile's. None is the best that runs."""
    training: bool = True
    layout: str | None = None
    """That of all peers, in which the workload already is. With None, torch.compile alone gets channels-last."""


def verified(workload: Workload, settings: Settings) -> Verdict:
    """An eager step comes first, so that the model's own exceptions are reported as such."""
    if any(map(nn.parameter.is_lazy, (*workload.model.parameters(), *workload.model.buffers()))):
        with users_code(workload.without_normfuse), torch.no_grad():
            workload.model(*workload.inputs(settings.batch))
    _new_step("eager", None, workload, settings)()
    model, inputs = workload.model.train(settings.training), workload.inputs(settings.batch)
    trainer = Trainer(model, inputs, settings.dtype, settings.device)
    with trainer.autocast(), torch.set_grad_enabled(settings.training):
        return normfuse.verify(model, *trainer.inputs)


def _held_bytes(device: str) -> int:
    recorder = cuda_graphs.recorder(torch.device(device, torch.cuda.current_device())) if device == "cuda" else None
    return recorder.held() if recorder else 0


class Started(NamedTuple):
    """A peer that has taken its first step."""

    variant: Variant
    step: Callable[[], list[Tensor]]
    outputs: list[Tensor]
    first_step_s: float


def _new_step(name: str, mode: str | None, workload: Workload, settings: Settings) -> Callable[[], list[Tensor]]:
    with users_code(f"copying {workload.name}"):
        model: Any = copy.deepcopy(workload.model).train(settings.training)
    if name == "normfuse":
        normfuse.fuse(model)
    elif name != "eager":
        model = torch.compile(model, backend="normfuse" if name == "backend" else "inductor", mode=mode)
    blame = workload.without_normfuse if name == "eager" else None
    trainer = Trainer(model, workload.inputs(settings.batch), settings.dtype, settings.device, blame)
    step = trainer.step if settings.training else trainer.infer

    def marked_step() -> list[Tensor]:
        torch.compiler.cudagraph_mark_step_begin()
        return step()

    return marked_step if mode else step


def _start(name: str, variant: Variant, workload: Workload, settings: Settings) -> Started:
    step = _new_step(name, variant.mode, workload, settings)
    torch.manual_seed(0)
    start = time.perf_counter()
    outputs = [out.clone() for out in step()]
    timing.synchronize()
    return Started(variant, step, outputs, time.perf_counter() - start)


def _start_compiled(name: str, layout: str, workload: Workload, settings: Settings, notes: list[str]) -> Started:
    from normfuse.runtime.compat.inductor import frozen_weights, skipped_cuda_graphs

    if freezes := name == "compile" and not settings.training:
        notes.append("compile: its weights are frozen, so it would not see a later change to them.")

    def start(mode: str) -> Started:
        skipped = skipped_cuda_graphs()
        with frozen_weights() if freezes else contextlib.nullcontext():
            started = _start(name, Variant(layout, mode), workload, settings)
        if started.variant.has_cuda_graphs:
            for _ in range(_WARM_STEPS):
                started.step()
            timing.synchronize()
            if skipped_cuda_graphs() > skipped:
                notes.append(f"{name}: Inductor left some or all of the model out of CUDA graphs.")
        return started

    if settings.mode:
        return start(settings.mode)
    best, fallback = BEST_MODES
    try:
        return start(best)
    except Exception as error:  # CUDA graphs fail in many ways. Any other fault comes again, and is raised then.
        notes.append(
            f"{name}: in the {fallback} mode, because {best} raised {type(error).__name__}: {first_line(error)}"
        )
    return start(fallback)


def _best_layout(workload: Workload, settings: Settings, notes: list[str]) -> tuple[str, Workload]:
    """Channels-last, unless the model has no use for it or cannot run in it, as with a `view` that flattens."""
    tensors = (*workload.model.parameters(), *floats(workload.inputs(settings.batch)))
    if not any(tensor.dim() in (4, 5) for tensor in tensors):
        return AS_WRITTEN, workload
    converted = workload.in_channels_last(settings.device)
    try:
        _new_step("eager", None, converted, settings)()
    except BenchError as error:
        notes.append(
            f"torch.compile gets the model as written, because the channels-last copy failed: {first_line(error)}"
        )
        return AS_WRITTEN, workload
    return CHANNELS_LAST, converted


def run(workload: Workload, settings: Settings, progress: Callable[[str], None]) -> dict[str, Any]:
    batch, dtype, device = settings.batch, settings.dtype, settings.device
    progress("verifying")
    checked = workload.comparable()
    if not (verdict := verified(checked, settings)):
        progress(str(verdict))
        raise BenchError(f"{checked.name} is not timed, because its results differ from eager's")
    errors = {part: accuracy.Errors(*pair) for part, pair in verdict.errors.items()}
    inputs, layout = workload.inputs(batch), settings.layout or AS_WRITTEN
    workloads = {layout: workload.with_inputs(inputs)}
    peers: dict[str, Started] = {}
    notes: list[str] = []
    with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=torch.backends.cudnn.allow_tf32):
        for name in ("eager", "normfuse"):
            progress(f"first step: {name}")
            peers[name] = _start(name, Variant(layout), workloads[layout], settings)
        if settings.peers and not settings.layout:
            layout, best = _best_layout(workloads[layout], settings, notes)
            workloads[layout] = best
        for name in settings.peers:
            progress(f"first step: {name}")
            peers[name] = _start_compiled(name, layout, workloads[layout], settings, notes)
        steps = {name: peer.step for name, peer in peers.items()}
        outputs = {name: peer.outputs for name, peer in peers.items() if name != "compile"}
        if checked is not workload:
            for name in outputs:
                variant = peers[name].variant
                outputs[name] = _new_step(name, variant.mode, workloads[variant.layout].comparable(), settings)()
        # The backend is not verified, nor is cuDNN's search. Two right results differ by both their errors.
        difference = max(
            accuracy.relative_error(outputs[name], outputs["eager"]) for name in {"normfuse", "backend"} & set(outputs)
        )
        if not difference <= 4 * errors["outputs"].stock + accuracy.kink_floor(dtype):
            raise BenchError(f"{workload.name}: the outputs differ from eager's by {difference:.2g} of their norm")
        for tensors in (*outputs.values(), *(peer.outputs for peer in peers.values())):
            tensors.clear()
        progress("timing five interleaved rounds")
        memory: dict[str, dict[str, int | None]] = {name: {"peak_bytes": None} for name in steps}
        held = {}
        for name, step in steps.items():
            if device == "cuda" and not peers[name].variant.has_cuda_graphs:
                with mock.patch.dict(os.environ, NORMFUSE_REPLAY="0"):  # A replay allocates next to nothing.
                    memory[name] = {
                        "peak_bytes": timing.peak_bytes(step),
                        "reserved_bytes": timing.reserved_bytes(step),
                    }
            before = _held_bytes(device)
            for _ in range(_WARM_STEPS):
                step()
            held[name] = _held_bytes(device) - before
        estimate = max(timing.wall_seconds(steps, calls=1, rounds=1).values())[0]
        rounds = timing.wall_seconds(steps, calls=min(max(round(0.3 / estimate), 1), 200))
    mode = peers[settings.peers[0]].variant.mode if settings.peers else settings.mode
    return {
        "model": workload.name,
        "checked": checked.name,
        "batch": batch if workload.batched else None,
        "input_shapes": [list(value.shape) for value in inputs if isinstance(value, Tensor)],
        "dtype": str(dtype).removeprefix("torch."),
        "training": settings.training,
        "channels_last": settings.layout == CHANNELS_LAST,
        "mode": None if mode == "default" else mode,
        "notes": notes,
        "replay_bytes": held["normfuse"],
        "errors_against": verdict.against,
        "errors": {part: error._asdict() for part, error in errors.items()},
        "output_difference": difference,
        "peers": {
            name: {
                "step_ms": 1e3 * statistics.median(times),
                "speedup": timing.median_ratio(rounds["eager"], times),
                "rounds_ms": [1e3 * seconds for seconds in times],
                "first_step_s": peers[name].first_step_s,
                **peers[name].variant._asdict(),
                **memory[name],
            }
            for name, times in rounds.items()
        },
    }
