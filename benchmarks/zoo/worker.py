"""Measures one model in a process of its own: `fuse` and eager as written, or torch.compile in channels-last.

It reports by lines of JSON, and waits for a line on its standard input before it times anything.
"""

import collections
import contextlib
import copy
import json
import os
import statistics
import sys
import time
from typing import Any

import torch
from catalogue import SUBJECTS
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

import normfuse

WARM_STEPS, ROUNDS, STEPS = 6, 3, 3
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_synchronize = torch.get_device_module(DEVICE).synchronize


class Trainer:
    """Steps of SGD at a rate of zero, with one fixed random gradient for each output."""

    def __init__(self, model: nn.Module, arguments: tuple[Any, ...], dtype: torch.dtype) -> None:
        self.model, self._arguments, self._dtype = model, arguments, dtype
        self._parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._optimizer = torch.optim.SGD(self._parameters, 0.0, momentum=0.9, fused=True)
        self._grads: list[Tensor] = []
        self.is_compiled = False

    def differentiate(self) -> list[Tensor]:
        if self.is_compiled:  # The call would load Inductor, which the others may not need.
            torch.compiler.cudagraph_mark_step_begin()
        with torch.autocast(DEVICE, self._dtype, enabled=self._dtype != torch.float32):
            outputs = [v for v in tree_leaves(self.model(*self._arguments)) if torch.is_tensor(v) and v.requires_grad]
        if not self._grads:
            generator = torch.Generator(DEVICE).manual_seed(1)
            draws = (torch.randn(out.shape, device=DEVICE, generator=generator) for out in outputs)
            self._grads = [draw / draw.numel() ** 0.5 for draw in draws]
        torch.autograd.backward(outputs, [grad.to(out.dtype) for grad, out in zip(self._grads, outputs, strict=True)])
        return outputs

    def step(self) -> None:
        self.differentiate()
        self._optimizer.step()
        self._optimizer.zero_grad()

    def results(self) -> list[Tensor]:
        """A sample of the outputs, and one of the gradients."""
        groups = self.differentiate(), [p.grad for p in self._parameters if p.grad is not None]
        samples = [torch.cat([v.detach().flatten()[:: v.numel() // 50000 + 1].float() for v in g]) for g in groups]
        self._optimizer.zero_grad()
        return samples

    def time(self) -> dict[str, float]:
        torch.cuda.empty_cache()
        if DEVICE == "cuda":
            torch.cuda.reset_peak_memory_stats()
        held, rounds = torch.cuda.memory_allocated(), []
        for _ in range(WARM_STEPS):
            self.step()
        for _ in range(ROUNDS):
            _synchronize()
            start = time.perf_counter()
            for _ in range(STEPS):
                self.step()
            _synchronize()
            rounds.append(1e3 * (time.perf_counter() - start) / STEPS)
        return {
            "ms": round(statistics.median(rounds), 2),
            "gib": round((torch.cuda.max_memory_allocated() - held) / 2**30, 2),
        }

    def profile(self) -> dict[str, Any]:
        """How long the GPU is busy in one step, and each kernel's count and milliseconds, less any overlap."""
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
            self.step()
            _synchronize()
        events = [e for e in profiler.profiler.kineto_results.events() if e.device_type().name == "CUDA"]
        kernels, busy_until = collections.defaultdict(lambda: [0, 0.0]), 0
        for event in sorted(events, key=lambda event: event.start_ns()):
            kernels[event.name()][0] += 1
            kernels[event.name()][1] += max(event.end_ns() - max(event.start_ns(), busy_until), 0) / 1e6
            busy_until = max(busy_until, event.end_ns())
        return {"kernels_ms": round(sum(ms for _, ms in kernels.values()), 2), "kernels": kernels}


def channels_last(value: Tensor) -> Tensor:
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    return value.contiguous(memory_format=formats.get(value.dim(), torch.contiguous_format))


def main(job: dict[str, Any], report: Any) -> None:
    subject, peer, dtype = SUBJECTS[job["model"]], job["peer"], getattr(torch, job["dtype"])
    torch.manual_seed(0)
    stock = subject.build().to(DEVICE).train()
    for module in stock.modules():
        if isinstance(module, nn.Dropout | nn.Dropout2d):  # So that the peers' results can be compared.
            module.p = 0.0
    shape = subject.shape if DEVICE == "cuda" else (2, subject.shape[1], *[64] * (len(subject.shape) - 2))
    arguments, model = subject.arguments(torch.randn(shape, device=DEVICE)), copy.deepcopy(stock)
    converts = peer == "compile" or job["channels_last"]
    given = tree_map(channels_last, arguments) if converts else arguments
    trainer = Trainer(model._apply(channels_last) if converts else model, given, dtype)
    _synchronize()

    report({"first_step": "begins"})
    trainer.is_compiled = peer == "compile"
    trainer.model = normfuse.fuse(model) if peer == "fuse" else torch.compile(model, mode=subject.mode)
    trainer.step()
    _synchronize()
    report({"first_step": "ends"})
    if job["first_step_only"]:
        return
    torch.cuda.empty_cache()
    report({"ready": True})
    sys.stdin.readline()

    found = {peer: trainer.time()}
    if peer == "fuse":
        ours, eager = trainer.results(), Trainer(stock, arguments, dtype)
        found["eager"] = eager.time()
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=dtype != torch.float32):
            exact = Trainer(stock, arguments, torch.float32).results()
        for name, results in (("fuse", ours), ("eager", eager.results())):
            found[name]["errors"] = [
                float(f"{(a - b).norm() / b.norm():.2g}") for a, b in zip(results, exact, strict=True)
            ]
    if job["profile"]:  # Last, because a profiler slows every later launch.
        found[peer] |= trainer.profile()
    report(
        {"found": found, "gpu": torch.cuda.get_device_name() if DEVICE == "cuda" else "CPU", "torch": torch.__version__}
    )


if __name__ == "__main__":
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # What the libraries print must not mix with the reports.
    with contextlib.closing(replies):
        main(json.loads(sys.argv[1]), lambda message: print(json.dumps(message), file=replies, flush=True))
