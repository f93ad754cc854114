"""Runs a sweep: compiles every variant in parallel processes, then times each in this one."""

import contextlib
import json
import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Iterator

import torch

from normfuse.bench.timing import DeviceTimer
from normfuse.runtime.launch import only_compiling

Variants = Callable[[int, int], Iterator[tuple[dict, Callable[[], object]]]]
"""`variants(part, parts)` yields a description and a step for each variant of its part."""


def _compile(variants: Variants, part: int, parts: int, runs: bool) -> None:
    with contextlib.nullcontext() if runs else only_compiling():
        for _, step in variants(part, parts):
            step()
            torch.cuda.empty_cache()
    torch.cuda.synchronize()


def _time(timer: DeviceTimer, variants: Variants) -> None:
    with torch.cuda.stream(timer.stream):
        for description, step in variants(0, 1):
            print(json.dumps(description | {"us": round(timer.microseconds({"": step}, 7)[""], 1)}), flush=True)


def sweep(variants: Variants, library: Variants | None = None) -> None:
    """Writes a line of JSON for each variant to standard output. A library's are timed while the others compile."""
    start, parts = time.time(), min(os.cpu_count() or 1, 16)
    context = multiprocessing.get_context("fork")
    workers = [context.Process(target=_compile, args=(variants, part, parts, not library)) for part in range(parts)]
    for worker in workers:
        worker.start()
    timer = DeviceTimer()
    if library:
        _time(timer, library)
    for worker in workers:
        worker.join()
    print(f"compiled in {time.time() - start:.0f} s", file=sys.stderr)
    _time(timer, variants)
    print(f"done in {time.time() - start:.0f} s on {torch.cuda.get_device_name()}", file=sys.stderr)
