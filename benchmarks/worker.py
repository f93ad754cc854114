"""One peer of one case, in a process of its own. It steps when run.py tells it to."""

import collections
import contextlib
import functools
import gc
import importlib
import io
import json
import random
import re
import sys
import time
import warnings
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
import torch
from catalogue import CASES, CHECKED_STEPS

import normfuse
from normfuse.verification.steps import Change, perturb

NUDGED_RUNS = 2
SLOW_SECONDS = 0.1


class Run:
    """What a script is given: its device, its data, and `tick`, which it calls after every step."""

    def __init__(self, job, before_steps, after_step, nudge=0):
        """With `nudge`, it is eager with weights that are off by up to a rounding unit."""
        self.peer, self.tiny, self.folder = job["peer"], job["tiny"], Path.cwd()
        self.device, self.dtype = "cpu" if self.tiny else "cuda", getattr(torch, job["dtype"])
        self.steps, self.models, self.results = 0, [], None
        self.verified = None
        """A model, its arguments and the context of its calls, in the place of a script's results."""
        self._before_steps, self._after_step, self._nudge = before_steps, after_step, nudge
        self._values, self._initial = [], []
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(0)

    def size(self, full, tiny):
        return tiny if self.tiny else full

    def autocast(self):
        return torch.autocast(self.device, self.dtype, enabled=self.dtype != torch.float32)

    def randn(self, *shape):
        return torch.randn(shape, device=self.device)

    def labels(self, classes, *shape):
        return torch.randint(classes, shape, device=self.device)

    def images(self, batch=64, side=224):
        images = self.randn(self.size(batch, 4), 3, self.size(side, 64), self.size(side, 64))
        return images.contiguous(memory_format=torch.channels_last)

    def image_batches(self, batch=64):
        return [(x, self.labels(1000, len(x))) for x in (self.images(batch) for _ in range(4))]

    def prepare(self, model):
        """Moves the model to the device in channels-last, and goes on as `fuse` does."""
        return self.fuse(model.to(self.device, memory_format=torch.channels_last))

    def fuse(self, model):
        """Fuses the model, if that is this peer's part."""
        if self._nudge:
            unit = torch.finfo(torch.float16 if self.dtype == torch.float32 else self.dtype).eps  # Or TF32's.
            with torch.no_grad():
                perturb([Change(self._nudge, unit / 2)], [(weight, weight) for weight in model.parameters()])
        if not self.models:
            self._before_steps()
        return normfuse.fuse(self.watch(model)) if self.peer == "fuse" else self.watch(model)

    def watch(self, model):
        """The model's state is compared with eager's, and its status is reported."""
        self.models.append(model)
        self._initial.append(_sample_state(model))
        return model

    def tick(self, *losses):
        self.steps += 1
        if self.steps <= CHECKED_STEPS:
            self._values += [loss.detach().flatten().to(self.device, torch.float32, copy=True) for loss in losses]
        if self.steps == CHECKED_STEPS and self._values:
            states = list(zip(map(_sample_state, self.models), self._initial, strict=True))
            changes = {part: [now[part] - then[part] for now, then in states] for part in ("parameters", "buffers")}
            self.results = {part: torch.cat(v).cpu().numpy() for part, v in {"losses": self._values, **changes}.items()}
        self._after_step(self)


def _sample_state(model):
    parts = {"parameters": model.parameters(), "buffers": model.buffers()}
    nothing = next(model.parameters()).new_zeros(1, dtype=torch.float32)
    return {
        part: torch.cat([nothing, *(t.detach().flatten()[:4096].float() for t in tensors if t.is_floating_point())])
        for part, tensors in parts.items()
    }


class _FinishedError(Exception):
    """Ends a script, whose own loop has no end."""


class Worker:
    """`serve` is a generator that yields whenever the script is to take a step."""

    def __init__(self, job, connection):
        self.job, self.connection, self.case = job, connection, CASES[job["name"]]
        module = importlib.import_module(self.case.module)
        is_model = self.case.module == "zoo"
        self.script = functools.partial(module.loop, name=job["name"]) if is_model else getattr(module, job["name"])
        self.synchronize = (lambda: None) if job["tiny"] else torch.cuda.synchronize
        self.nudged, self.warnings, self.slow_steps = [], [], []
        self.run, self.held, self.reserved = None, 0, 0

    def main(self):
        warnings.showwarning = lambda message, *_, **__: self.warnings.append(str(message)[:400])
        if self.job["peer"] == "eager" and self.case.module != "zoo":
            self.nudged = [self.nudged_results(nudge) for nudge in range(1, 1 + NUDGED_RUNS)]
            gc.collect()
            self.reset_memory()
        server = self.serve()
        self.run = Run(self.job, lambda: self.connection.send("begins"), lambda run: next(server))
        next(server)
        self.script(self.run)

    def nudged_results(self, nudge):
        def stop(run):
            if run.results:
                raise _FinishedError

        run = Run(self.job, lambda: None, stop, nudge)
        with contextlib.suppress(_FinishedError):
            self.script(run)
        return run.results

    def reset_memory(self):
        if not self.job["tiny"]:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()

    def count_memory_anew(self):
        """The peak of live tensors leaves out the steps so far. That of reserved memory does not."""
        self.reserved = max(self.reserved, torch.cuda.max_memory_reserved())
        self.reset_memory()

    def serve(self):
        yield from self.steps(1)
        self.connection.send("ends")
        yield from self.steps(self.case.first - 1)
        self.held = torch.cuda.memory_allocated()
        self.count_memory_anew()
        self.connection.send("waits")
        while True:
            command, *arguments = self.connection.recv()
            answer = getattr(self, command)(*arguments)
            self.connection.send((yield from answer) if command in ("steps", "profile") else answer)

    def steps(self, count):
        """Seconds for each step."""
        self.synchronize()
        start = latest = time.perf_counter()
        for _ in range(count):
            yield
            before, latest = latest, time.perf_counter()
            self.slow_steps += [(self.run.steps, latest - before)] * (latest - before > SLOW_SECONDS)
        self.synchronize()
        return (time.perf_counter() - start) / max(count, 1)

    def profile(self):
        """Each kernel's count and milliseconds in one step, less any overlap. A profiler slows every later launch."""
        kind = "CPU" if self.job["tiny"] else "CUDA"
        with torch.profiler.profile(activities=[getattr(torch.profiler.ProfilerActivity, kind)]) as profiler:
            yield from self.steps(1)
        events = profiler.profiler.kineto_results.events()
        events = [event for event in events if event.device_type().name == kind and not event.is_user_annotation()]
        kernels, busy_until = collections.defaultdict(lambda: [0, 0.0]), 0
        for event in sorted(events, key=lambda event: event.start_ns()):
            kernels[event.name()][0] += 1
            kernels[event.name()][1] += max(event.end_ns() - max(event.start_ns(), busy_until), 0) / 1e6
            busy_until = max(busy_until, event.end_ns())
        return {"kernels_ms": sum(ms for _, ms in kernels.values()), "kernels": dict(kernels)}

    def report(self):
        found = {
            "gib": (torch.cuda.max_memory_allocated() - self.held) / 2**30,
            "reserved_gib": max(torch.cuda.max_memory_reserved(), self.reserved) / 2**30,
            "slow_steps": self.slow_steps[:24],
            "warnings": [text for text in dict.fromkeys(self.warnings) if "normfuse" in text],
        }
        if self.job["peer"] == "fuse":
            with contextlib.redirect_stdout(io.StringIO()):
                rows = [row for model in self.run.models for row in normfuse.status(model).regions]
            details = collections.Counter(re.sub(r"at /\S*/", "at ", f"{row.mode}: {row.detail}") for row in rows)
            found |= {"status": dict(details), "traces": sum(row.traces for row in rows)}
        return found

    def results(self):
        return [self.run.results, *self.nudged]

    def verify(self):
        model, arguments, context = self.run.verified
        with context():
            verdict = normfuse.verify(model, *arguments)
        found = {"equal": verdict.ok, "errors": verdict.errors, "verify_gib": (verdict.peak_bytes or 0) / 2**30}
        return found | ({} if verdict.ok else {"verdict": str(verdict)})


if __name__ == "__main__":
    job, descriptor = sys.argv[1:]
    del sys.argv[1:]  # Some libraries read the command line.
    Worker(json.loads(job), Connection(int(descriptor))).main()
