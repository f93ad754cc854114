"""`bench ops`: checks each case, then times it beside eager PyTorch, torch.compile, cuDNN's fused graph and Liger."""

import contextlib
import functools
import multiprocessing
import os
import statistics
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from typing import Any

import torch
from torch import Tensor

from normfuse.bench import accuracy, cudnn_peer, liger_peer, timing
from normfuse.bench.cases import OPERATORS, Case

_WALL_TIME_BYTES = 1 << 20
"""Below this size a call is CPU-bound, so wall time is reported too."""


@functools.cache
def _peers(case: Case, with_compile: bool) -> dict[str, Callable[..., Tensor]]:
    operator = OPERATORS[case.operator]
    peers = {"normfuse": operator.ours, "eager": operator.stock}
    if with_compile:
        torch.compiler.config.recompile_limit = 256
        peers["compile"] = torch.compile(lambda *inputs: operator.stock(*inputs), dynamic=False, fullgraph=True)
    if cudnn_peer.covers(case):
        peers["cudnn"] = cudnn_peer.batch_norm_relu
    if liger_peer.covers(case):
        peers["liger"] = liger_peer.function(case)
    return peers


def _data(case: Case) -> tuple[list[Tensor], Tensor]:
    torch.manual_seed(0)
    inputs = OPERATORS[case.operator].inputs(case, "cuda")
    with torch.no_grad():
        return inputs, torch.randn_like(OPERATORS[case.operator].stock(*inputs))


def _steps(case: Case, with_compile: bool) -> tuple[dict[str, timing.Step], dict[str, timing.Step]]:
    """For each peer: forward and backward, and the forward alone under no_grad."""
    inputs, grad = _data(case)
    needs_grad = [tensor for tensor in inputs if tensor.requires_grad]
    peers = _peers(case, with_compile)
    return (
        {name: lambda f=f: torch.autograd.grad(f(*inputs), needs_grad, grad) for name, f in peers.items()},  # type: ignore[misc]
        {name: functools.partial(torch.no_grad()(f), *inputs) for name, f in peers.items()},
    )


def _warm(case: Case, with_compile: bool) -> None:
    for steps in _steps(case, with_compile):
        for name in steps.keys() - {"eager"}:
            steps[name]()
    del steps
    torch.cuda.empty_cache()


def _check(case: Case) -> accuracy.Errors:
    operator = OPERATORS[case.operator]
    torch.manual_seed(0)
    worst = {}
    for name, peer in _peers(case, False).items():
        if name != "eager":  # A peer that is wrong would not be worth timing either.
            errors = accuracy.compare(peer, operator.stock, operator.inputs(case, "cuda"), "cuda")
            for one in errors:
                accuracy.require(f"{case.name}, {name}", one, case.dtype)
            worst[name] = max(errors)
    return worst["normfuse"]


def _time(case: Case, with_compile: bool) -> dict[str, Any]:
    timer = timing.DeviceTimer()
    with torch.cuda.stream(timer.stream):
        both, forward = _steps(case, with_compile)
        row: dict[str, Any] = {"peak_bytes": {name: timing.peak_bytes(step) for name, step in both.items()}}
        if case.tensor_bytes < _WALL_TIME_BYTES:
            rounds = timing.wall_seconds(both, calls=50, rounds=15)
            row["wall_us"] = {name: 1e6 * statistics.median(times) for name, times in rounds.items()}
            row["wall_speedup"] = timing.median_ratio(rounds["eager"], rounds["normfuse"])
        return row | {"device_us": timer.microseconds(both), "forward_us": timer.microseconds(forward)}


def _measure(case: Case, with_compile: bool) -> dict[str, Any]:
    row = {"case": case.name, "tensor_bytes": case.tensor_bytes, "error": _check(case)._asdict()}
    row |= dict(zip(("forward_floor_bytes", "floor_bytes"), case.floor_bytes, strict=True))
    torch.cuda.empty_cache()
    row |= _time(case, with_compile)
    torch.cuda.empty_cache()
    return row


def _copy_bandwidth() -> float:
    timer = timing.DeviceTimer()
    with torch.cuda.stream(timer.stream):
        return timer.copy_bandwidth()


def _start_worker() -> None:
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    torch.set_num_threads(1)


@contextlib.contextmanager
def _workers(count: int) -> Iterator[list[ProcessPoolExecutor]]:
    workers = [ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start_worker) for _ in range(count)]
    try:
        yield workers
    finally:
        for worker in workers:
            worker.shutdown(wait=False, cancel_futures=True)


def default_jobs() -> int:
    return max(min(os.cpu_count() or 1, torch.cuda.mem_get_info()[0] // (5 << 30), 16), 1)


def run(cases: Sequence[Case], with_compile: bool, jobs: int, progress: Callable[[str], None]) -> dict[str, Any]:
    """Worker processes compile side by side. Then they take turns, each timing all peers of the cases it compiled."""
    with _workers(min(jobs, len(cases))) as workers:
        owners = {case: workers[index % len(workers)] for index, case in enumerate(cases)}
        warming = [worker.submit(_warm, case, with_compile) for case, worker in owners.items()]
        for done, future in enumerate(as_completed(warming), 1):
            future.result()
            progress(f"compiled {done} of {len(cases)} cases")
        rows = []
        for done, (case, worker) in enumerate(owners.items(), 1):
            progress(f"checking and timing {done} of {len(cases)}: {case.name}")
            rows.append(worker.submit(_measure, case, with_compile).result())
        return {"copy_bytes_per_second": workers[0].submit(_copy_bandwidth).result(), "cases": rows}
