"""`bench model`: checks a fused model, then times its training step beside eager PyTorch and torch.compile."""

import contextlib
import copy
import functools
import os
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

import normfuse
from normfuse.bench import BenchError, accuracy, timing, users_code
from normfuse.bench.loading import Workload
from normfuse.runtime import cuda_graphs
from normfuse.runtime.compat.modules import is_batch_norm

_CHECK_BATCH, _LARGE_CHECK_BATCH = 8, 4
"""The second is for the large inputs of detection, segmentation and video."""
_WARM_STEPS = 4
"""CUDA graphs are recorded in the first few steps."""


@dataclass(frozen=True)
class Settings:
    batch: int
    dtype: torch.dtype
    device: str
    peers: tuple[str, ...]
    """Of "compile" and "backend", those to time beside eager PyTorch and `fuse`."""
    mode: str | None = None
    """torch.compile's."""
    training: bool = True


def _floats(value: Any) -> Iterator[Tensor]:
    """The floating-point tensors in a nest of outputs."""
    if isinstance(value, Tensor) and value.is_floating_point():
        yield value
    elif isinstance(value, Mapping | tuple | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _floats(item)


class Trainer:
    """Steps of SGD on a loss that is linear in the outputs, with the same random coefficients for every peer.

    `blame` names a model that runs without normfuse, so that its exceptions are the user's.
    """

    def __init__(
        self, model: nn.Module, inputs: list[Any], dtype: torch.dtype, device: str, blame: str | None = None
    ) -> None:
        self.model, self.dtype, self.device = model, dtype, device
        self._running: Callable[[], Any] = functools.partial(users_code, blame) if blame else contextlib.nullcontext
        parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.inputs = inputs if parameters else copy.deepcopy(inputs)
        self.leaves: list[Tensor] = [*parameters] or [value.requires_grad_() for value in _floats(self.inputs)]
        if not self.leaves:
            raise BenchError("the model has nothing to differentiate: no parameter and no floating-point input")
        # So small a rate that no model diverges, while the optimizer still does all its work.
        self.optimizer = torch.optim.SGD(parameters, lr=1e-7, momentum=0.9, fused=True) if parameters else None
        self._coefficients: list[Tensor] = []

    def _forward(self) -> Iterator[Tensor]:
        with torch.autocast(self.device, self.dtype, enabled=self.dtype.itemsize == 2), self._running():
            return _floats(self.model(*self.inputs))

    def forward_and_backward(self) -> list[Tensor]:
        for leaf in self.leaves:
            leaf.grad = None
        outputs = [out for out in self._forward() if out.requires_grad]
        if not self._coefficients:
            generator = torch.Generator().manual_seed(0)
            self._coefficients = [(torch.randn(out.shape, generator=generator) / 256).to(out) for out in outputs]
        with self._running():
            torch.autograd.backward(outputs, self._coefficients)
        return outputs

    def step(self) -> list[Tensor]:
        outputs = self.forward_and_backward()
        if self.optimizer:
            self.optimizer.step()
        return [out.detach() for out in outputs]

    def infer(self) -> list[Tensor]:
        with torch.no_grad():
            return list(self._forward())


def check(workload: Workload, dtype: torch.dtype, device: str) -> dict[str, accuracy.Errors]:
    """The errors of one step's outputs, gradients and buffers against a float64 copy of the stock model."""
    inputs = workload.inputs(_LARGE_CHECK_BATCH if workload.task else _CHECK_BATCH)

    def run(fused: bool, dtype: torch.dtype) -> dict[str, list[Tensor]]:
        with users_code(f"copying {workload.name}"):
            model, given = copy.deepcopy(workload.model), copy.deepcopy(inputs)
        for module in model.modules():  # Dropout draws other masks in float64.
            module.training = module.training and (is_batch_norm(module) or module is model)
        if dtype == torch.float64:
            for tensor in _floats(given):
                tensor.data = tensor.data.double()
            model.double()
        torch.manual_seed(0)
        blame = None if fused else workload.without_normfuse
        trainer = Trainer(normfuse.fuse(model) if fused else model, given, dtype, device, blame)
        outputs = [out.detach() for out in trainer.forward_and_backward()]
        gradients = [leaf.grad for leaf in trainer.leaves if leaf.grad is not None]
        return {"outputs": outputs, "gradients": gradients, "buffers": list(model.buffers())}

    stock, exact, ours = run(False, dtype), run(False, torch.float64), run(True, dtype)
    errors = {
        part: accuracy.Errors(*(accuracy.relative_error(found[part], exact[part]) for found in (ours, stock)))
        for part in exact
    }
    for part in errors:
        accuracy.require(f"{workload.name}, {part}", errors[part], dtype)
    return errors


def _held_bytes(device: str) -> int:
    recorder = cuda_graphs.recorder(torch.device(device, torch.cuda.current_device())) if device == "cuda" else None
    return recorder.held() if recorder else 0


def run(workload: Workload, settings: Settings, progress: Callable[[str], None]) -> dict[str, Any]:
    batch, dtype, device = settings.batch, settings.dtype, settings.device
    progress("checking against float64")
    checked = workload.comparable()
    errors = check(checked, dtype, device)
    peers: dict[str, Callable[[Any], Any]] = {"eager": lambda model: model, "normfuse": normfuse.fuse}
    for name in settings.peers:
        backend = "normfuse" if name == "backend" else "inductor"
        peers[name] = functools.partial(torch.compile, backend=backend, mode=settings.mode)

    def new_step(peer: str, of: Workload, inputs: list[Any]) -> Callable[[], list[Tensor]]:
        model = peers[peer](copy.deepcopy(of.model).train(settings.training))
        trainer = Trainer(model, inputs, dtype, device, of.without_normfuse if peer == "eager" else None)
        return trainer.step if settings.training else trainer.infer

    inputs, steps, first, outputs = workload.inputs(batch), {}, {}, {}
    with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=torch.backends.cudnn.allow_tf32):
        for name in peers:
            progress(f"first step: {name}")
            steps[name] = new_step(name, workload, inputs)
            torch.manual_seed(0)
            start = time.perf_counter()
            outputs[name] = [out.clone() for out in steps[name]()]
            timing.synchronize()
            first[name] = time.perf_counter() - start
        if checked is not workload:
            outputs = {name: new_step(name, checked, inputs[:1])() for name in peers if name != "compile"}
        # The timed batch may take other routes than the checked one. Two right results differ by both their errors.
        difference = max(
            accuracy.relative_error(outputs[name], outputs["eager"]) for name in {"normfuse", "backend"} & set(outputs)
        )
        if not difference <= 4 * errors["outputs"].stock + accuracy.kink_floor(dtype):
            raise BenchError(f"{workload.name}: the outputs differ from eager's by {difference:.2g} of their norm")
        outputs.clear()
        progress("timing five interleaved rounds")
        memory: dict[str, dict[str, int | None]] = {name: {"peak_bytes": None} for name in steps}
        held = {}
        for name, step in steps.items():
            if device == "cuda" and (name in ("eager", "normfuse") or settings.mode is None):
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
    return {
        "model": workload.name,
        "checked": checked.name,
        "batch": batch if workload.batched else None,
        "input_shapes": [list(value.shape) for value in inputs if isinstance(value, Tensor)],
        "dtype": str(dtype).removeprefix("torch."),
        "training": settings.training,
        "mode": settings.mode,
        "replay_bytes": held["normfuse"],
        "errors": {part: error._asdict() for part, error in errors.items()},
        "output_difference": difference,
        "peers": {
            name: {
                "step_ms": 1e3 * statistics.median(times),
                "speedup": timing.median_ratio(rounds["eager"], times),
                "rounds_ms": [1e3 * seconds for seconds in times],
                "first_step_s": first[name],
                **memory[name],
            }
            for name, times in rounds.items()
        },
    }
