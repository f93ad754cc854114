"""One script in a process of its own. It steps when run.py tells it to."""

import contextlib
import fcntl
import gc
import importlib
import io
import sys
import time
import warnings
from multiprocessing.connection import Connection
from pathlib import Path

import torch
import torch._dynamo
from catalogue import CHECKED_STEPS, SCRIPTS

import normfuse


class Run:
    """What a script is given: its device, its data, and `tick`, which it calls after every step."""

    def __init__(self, mode, tiny, folder, after_step):
        """`mode` is eager, fused or perturbed. The last is eager with inputs that are off by one rounding unit."""
        self.mode, self.tiny, self.folder, self._after_step = mode, tiny, folder, after_step
        self.device = "cpu" if tiny else "cuda"
        self.dtype = torch.bfloat16
        self.steps, self.models, self.results = 0, [], None
        self._values, self._initial = [], []
        self._signs = torch.Generator(self.device).manual_seed(1)
        torch.manual_seed(0)

    def size(self, full, tiny):
        return tiny if self.tiny else full

    def autocast(self):
        return torch.autocast(self.device, self.dtype)

    def randn(self, *shape):
        values = torch.randn(shape, device=self.device)
        if self.mode == "perturbed":
            signs = torch.randn(shape, device=self.device, generator=self._signs).sign()
            values *= 1 + signs * torch.finfo(self.dtype).eps / 2
        return values

    def labels(self, classes, count):
        return torch.randint(classes, (count,), device=self.device)

    def images(self, batch=64, side=224):
        images = self.randn(self.size(batch, 4), 3, self.size(side, 64), self.size(side, 64))
        return images.contiguous(memory_format=torch.channels_last)

    def image_batches(self, batch=64):
        return [(x, self.labels(1000, len(x))) for x in (self.images(batch) for _ in range(4))]

    def prepare(self, model):
        """Moves the model to the device, channels-last, and fuses it in the fused run."""
        self.watch(model.to(self.device, memory_format=torch.channels_last))
        return normfuse.fuse(model) if self.mode == "fused" else model

    def watch(self, model):
        """The model's state is compared with eager's, and its status is reported."""
        self.models.append(model)
        self._initial.append(_sample_state(model))
        return model

    def tick(self, *losses):
        self.steps += 1
        if self.steps <= CHECKED_STEPS:
            self._values += [loss.detach().flatten().to(torch.float32, copy=True) for loss in losses]
        if self.steps == CHECKED_STEPS:
            states = list(zip(map(_sample_state, self.models), self._initial, strict=True))
            changes = {part: [now[part] - then[part] for now, then in states] for part in ("parameters", "buffers")}
            self.results = {part: torch.cat(v).cpu().numpy() for part, v in {"losses": self._values, **changes}.items()}
        self._after_step(self)


def _sample_state(model):
    parts = {"parameters": model.parameters(), "buffers": model.buffers()}
    return {
        part: torch.cat([t.detach().flatten()[:4096].float() for t in tensors if t.is_floating_point() and t.numel()])
        for part, tensors in parts.items()
    }


class _FinishedError(Exception):
    """Ends a script, whose own loop has no end."""


def perturbed_results(script, tiny, folder):
    def stop(run):
        if run.results:
            raise _FinishedError

    run = Run("perturbed", tiny, folder, stop)
    with contextlib.suppress(_FinishedError):
        script(run)
    return run.results


class Worker:
    """`serve` is a generator that yields whenever the script is to take a step."""

    def __init__(self, name, mode, tiny, folder, connection):
        self.name, self.mode, self.tiny, self.folder, self.connection = name, mode, tiny, folder, connection
        self.synchronize = (lambda: None) if tiny else torch.cuda.synchronize
        self.run, self.perturbed, self.warnings, self.traced_steps = None, None, [], set()

    def main(self, first):
        show = warnings.showwarning

        def note(message, *args, **kwargs):
            self.warnings.append(str(message)[:400])
            show(message, *args, **kwargs)

        warnings.showwarning = note
        torch._dynamo.on_compile_start(lambda _: self.traced_steps.add(self.run.steps + 1))
        entry = SCRIPTS[self.name]
        script = getattr(importlib.import_module(entry.module), self.name)
        with (self.folder / f"{entry.memory_slot}.lock").open("w") as slot:
            if self.mode == "eager":
                if entry.memory_slot:
                    fcntl.flock(slot, fcntl.LOCK_EX)
                self.perturbed = perturbed_results(script, self.tiny, self.folder)
                gc.collect()
            server = self.serve(first, slot)
            self.run = Run(self.mode, self.tiny, self.folder, lambda run: next(server))
            next(server)
            script(self.run)

    def serve(self, first, slot):
        seconds = []
        for _ in range(first):
            seconds.append((yield from self.steps(1)))
        if not self.tiny:
            torch.cuda.empty_cache()
        slot.close()
        self.connection.send(seconds)
        while True:
            command, *arguments = self.connection.recv()
            if command == "report":
                self.connection.send(self.report())
            else:
                self.connection.send((yield from getattr(self, command)(*arguments)))

    def steps(self, count):
        """Seconds for each step."""
        self.synchronize()
        start = time.perf_counter()
        for _ in range(count):
            yield
        self.synchronize()
        return (time.perf_counter() - start) / count

    def profile(self):
        """The device's time in one step. A profiler slows every later launch, so this comes last."""
        kind = "CPU" if self.tiny else "CUDA"
        with torch.profiler.profile(activities=[getattr(torch.profiler.ProfilerActivity, kind)]) as profile:
            yield from self.steps(1)
        spans = sorted(
            (event.start_ns(), event.duration_ns())
            for event in profile.profiler.kineto_results.events()
            if event.device_type() == getattr(torch.autograd.DeviceType, kind) and not event.is_user_annotation()
        )
        busy = end = 0
        for start, duration in spans:
            busy += max(0, start + duration - max(start, end))
            end = max(end, start + duration)
        return {"count": len(spans), "busy_ms": busy / 1e6, "sum_ms": sum(duration for _, duration in spans) / 1e6}

    def report(self):
        with contextlib.redirect_stdout(io.StringIO()):
            status = "\n".join(normfuse.status(model) for model in self.run.models)
        return {
            "status": status.replace(f"{Path(torch.__file__).parents[1]}/", ""),
            "warnings": list(dict.fromkeys(self.warnings)),
            "traced_steps": sorted(self.traced_steps),
            "results": self.run.results,
            "perturbed": self.perturbed,
        }


if __name__ == "__main__":
    name, mode, device, first, descriptor = sys.argv[1:]
    del sys.argv[1:]  # Some libraries read the command line.
    Worker(name, mode, device == "cpu", Path.cwd(), Connection(int(descriptor))).main(int(first))
