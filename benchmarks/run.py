"""Times the zoo's models and whole training scripts: in eager, with `fuse`, and for the zoo with torch.compile.

    python benchmarks/run.py zoo --json zoo.json
    python benchmarks/run.py resnet50:float16 dcgan

Each peer has a process of its own. They compile side by side, and then take turns while all others are stopped. It
needs Linux, and the libraries that the cases name.
"""

import argparse
import contextlib
import functools
import math
import signal
import statistics
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

import torch
from catalogue import CASES, CHECKED_STEPS, GROUPS
from machine import Machine, Worker, WorkerError, end
from rich.console import Console

from normfuse.bench import report, timing
from normfuse.verification.comparison import Key, Yardstick, relative

DTYPES = ("bfloat16", "float16", "float32")
PEERS = ("eager", "fuse", "compile")
ROUND_SECONDS = 0.25


def time_peers(workers: dict[str, Worker], job: dict[str, Any], row: dict[str, Any]) -> None:
    """A script's peers take the same steps, so that each round has the same batches.

    The zoo has one batch, and each peer's rounds last as long. A few steps would mostly show the start on an idle GPU.
    """
    case, steps = CASES[job["name"]], {}
    for peer, worker in workers.items():
        worker.ask("steps", (CHECKED_STEPS + 2 if job["tiny"] else case.warm_up) - case.first - 2)
        worker.ask("count_memory_anew")  # `fuse` may have timed a few steps in eager.
        seconds = worker.ask("steps", 2)
        steps[peer] = 1 if job["tiny"] else case.period * math.ceil(ROUND_SECONDS / seconds / case.period)
    is_zoo = case.module == "zoo"

    def one_round(peer: str, fewest: int) -> float:
        return workers[peer].ask("steps", steps[peer] if is_zoo else fewest)

    timers = {peer: functools.partial(one_round, peer) for peer in workers}
    rounds = timing.in_turns(timers, min(steps.values()), 3 if is_zoo else 5)
    for peer, times in rounds.items():
        row[peer] |= {"ms": 1e3 * statistics.median(times), "rounds_ms": [1e3 * one for one in times]}
        row[peer] |= {"speedup": timing.median_ratio(rounds["eager"], times)} if "eager" in rounds else {}
        row[peer] |= workers[peer].ask("report")
        row[peer] |= workers[peer].ask("profile") if job["profile"] else {}


def compare(fused: dict[str, Any], eager: dict[str, Any], *nudged: dict[str, Any]) -> dict[str, Any]:
    """A script's losses, and the changes of its parameters and buffers, by `verify`'s comparison."""
    ours, reference, *others = (
        {Key(part, part): torch.from_numpy(values) for part, values in run.items()} for run in (fused, eager, *nudged)
    )
    yardstick = Yardstick(reference, torch.finfo(torch.float32).eps)
    for other in others:
        yardstick.add_eager(other)
    found = yardstick.compare(ours)
    equal = not yardstick.unsettled and not any(one.problem for one in found)
    return {"equal": equal, "errors": {one.part: relative([one]) for one in found}}


def first_steps(machine: Machine, worker: Worker) -> float:
    """Waits for the steps that compile. Returns the seconds of the first."""
    times = []
    for _ in ("begins", "ends"):
        worker.receive()
        times.append(machine.clock())
    worker.receive()
    return times[1] - times[0]


def measure(machine: Machine, options: argparse.Namespace, folder: Path, text: str) -> dict[str, Any]:
    name, _, dtype = text.partition(":")
    job = {"name": name, "dtype": dtype or "bfloat16", "tiny": options.tiny, "profile": options.profile}
    peers = [peer for peer in options.peers if peer != "compile" or CASES[name].compiles]
    row: dict[str, Any] = {"model": name, **({"dtype": job["dtype"]} if CASES[name].module == "zoo" else {})}

    def start(peer: str, cores: list[int]) -> Any:
        environment = {"TORCHINDUCTOR_COMPILE_THREADS": str(max(machine.share, 2))}
        if options.first_steps:
            caches = folder / f"{name}-{dtype}-{peer}"
            environment |= {"TORCHINDUCTOR_CACHE_DIR": str(caches), "TRITON_CACHE_DIR": str(caches / "triton")}
        return machine.worker(job | {"peer": peer}, environment, cores)

    try:
        with machine.slot() as cores:
            with contextlib.ExitStack() as stack, ThreadPoolExecutor() as pool:
                workers, waits = {}, {}
                for peer in peers:
                    workers[peer] = stack.enter_context(start(peer, cores))
                    waits[peer] = pool.submit(first_steps, machine, workers[peer])
                    if options.first_steps:  # Each has the cores to itself.
                        waits[peer].result()
                row |= {peer: {"first_step_s": wait.result()} for peer, wait in waits.items()}
                with machine.alone(workers.values()):
                    time_peers(workers, job, row)
                if CASES[name].module != "zoo" and {"eager", "fuse"} <= workers.keys():
                    row |= compare(*workers["fuse"].ask("results"), *workers["eager"].ask("results", seconds=None))
                end([worker for peer, worker in workers.items() if peer != "fuse"])
                if CASES[name].module == "zoo" and "fuse" in workers and options.verify:
                    began = machine.clock()
                    row |= workers["fuse"].ask("verify", seconds=None) | {"verify_s": machine.clock() - began}
            for peer in set(peers) - {"eager"} if options.first_steps else ():
                with start(peer, cores) as worker:
                    row[peer]["warm_first_step_s"] = first_steps(machine, worker)
    except WorkerError as error:
        row["failed"] = str(error)
    return row


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="+", metavar="NAME[:DTYPE]", help=f"any of {', '.join([*GROUPS, *CASES])}")
    parser.add_argument("--json", type=Path, metavar="PATH", help="where to write the results, after each case")
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS)
    parser.add_argument("--jobs", type=int, default=4, help="cases at a time; each may take 25 GiB of the GPU")
    parser.add_argument("--first-steps", action="store_true", help="time them with empty caches, and then full ones")
    parser.add_argument("--no-verify", dest="verify", action="store_false", help="do not verify the zoo's models")
    parser.add_argument("--profile", action="store_true", help="add each kernel's time")
    parser.add_argument("--tiny", action="store_true", help="a dry run on the CPU, with small inputs")
    options = parser.parse_args()
    names = list(dict.fromkeys(name for given in options.names for name in GROUPS.get(given, [given])))
    known = {*CASES, *(f"{name}:{dtype}" for name, case in CASES.items() if case.module == "zoo" for dtype in DTYPES)}
    if unknown := [name for name in names if name not in known]:
        parser.error(f"unknown cases or dtypes: {', '.join(unknown)}")
    if not (options.tiny or torch.cuda.is_available()):
        parser.error("there is no CUDA GPU here; --tiny is a dry run")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    result, rows = {"environment": report.environment("cpu" if options.tiny else "cuda"), "rows": []}, {}
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(options.jobs) as pool:
        machine = Machine(options.jobs, options.first_steps, Path(folder))
        try:
            futures = {pool.submit(measure, machine, options, Path(folder), name): name for name in names}
            for future in as_completed(futures):
                row = rows[futures[future]] = future.result()
                print(f"{futures[future]}: {row.get('failed') or row.get('verdict') or 'done'}", flush=True)
                result |= {"cores_each": machine.share, "rows": [rows[name] for name in names if name in rows]}
                if options.json:
                    report.write_json(options.json, result)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            machine.end_all()
            for part in (report.describe(result["environment"]), *report.suite_tables(result)):
                Console(width=160, markup=False, highlight=False).print(part)
    return int(any("failed" in row or row.get("equal") is False for row in rows.values()))


if __name__ == "__main__":
    sys.exit(main())
