"""Times training steps of whole models: eager and `fuse` as written, and torch.compile at its best.

    python benchmarks/zoo/run.py [MODEL[:DTYPE] ...] --output results.json

Workers compile side by side. While one is timed, the others are stopped. It needs Linux, and for all the models timm,
torchvision, diffusers, monai, segmentation-models-pytorch and ultralytics.
"""

import argparse
import contextlib
import json
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

DTYPES = ("bfloat16", "float16", "float32")


class Machine:
    """Shares the cores among the workers, and gives the whole machine to one at a time."""

    def __init__(self, jobs: int, pinned: bool) -> None:
        cores = sorted(os.sched_getaffinity(0))
        self.threads = max(len(cores) // jobs, 1 if pinned else 2)
        self._slots: queue.Queue[list[int]] = queue.Queue()
        for slot in range(jobs):
            self._slots.put((cores * jobs)[slot * self.threads :][: self.threads] if pinned else cores)
        self._lock, self._workers, self._stopped = threading.Lock(), set(), 0.0

    def clock(self) -> float:
        """It stands still while the workers are stopped."""
        with self._lock:
            return time.perf_counter() - self._stopped

    @contextlib.contextmanager
    def worker(self, job: dict[str, Any], environment: dict[str, str], log: Any) -> Iterator[subprocess.Popen]:
        cores, command = self._slots.get(), [sys.executable, Path(__file__).with_name("worker.py"), json.dumps(job)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
        with self._lock:
            process = subprocess.Popen(command, env=environment, text=True, start_new_session=True, **pipes)
            os.sched_setaffinity(process.pid, cores)
            self._workers.add(process)
        try:
            yield process
        finally:
            with self._lock:
                self._workers.remove(process)
                _signal([process], signal.SIGKILL)
            process.wait()
            self._slots.put(cores)

    @contextlib.contextmanager
    def alone(self, process: subprocess.Popen) -> Iterator[None]:
        with self._lock:
            start = time.perf_counter()
            _signal(self._workers - {process}, signal.SIGSTOP)
            for thread in os.listdir(f"/proc/{process.pid}/task"):
                with contextlib.suppress(ProcessLookupError):
                    os.sched_setaffinity(int(thread), os.sched_getaffinity(0))
            try:
                yield
            finally:
                _signal([process], signal.SIGKILL)  # So that its memory is free for the next.
                process.wait()
                _signal(self._workers, signal.SIGCONT)
                self._stopped += time.perf_counter() - start

    def kill_all(self) -> None:
        _signal(list(self._workers), signal.SIGKILL)


def _signal(processes: Any, number: int) -> None:
    for process in processes:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, number)


def measure(machine: Machine, job: dict[str, Any], caches: Path) -> dict[str, Any]:
    """What one worker found, for each of its peers."""
    environment = os.environ | {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": str(machine.threads)}
    environment |= {"TORCHINDUCTOR_CACHE_DIR": str(caches), "TRITON_CACHE_DIR": str(caches / "triton")}
    row: dict[str, Any] = {"model": job["model"], "dtype": job["dtype"], job["peer"]: {}}
    with tempfile.TemporaryFile("w+") as log, machine.worker(job, environment, log) as process:
        for message in map(json.loads, process.stdout):
            if message.get("first_step") == "begins":
                start = machine.clock()
            elif message.get("first_step") == "ends":
                row[job["peer"]]["first_step_s"] = round(machine.clock() - start, 1)
            elif "ready" in message:
                with machine.alone(process):
                    print(file=process.stdin, flush=True)
                    reply = json.loads(process.stdout.readline() or "{}")
                row |= {peer: row.get(peer, {}) | found for peer, found in reply.pop("found", {}).items()} | reply
                break
        if ("first_step_s" if job["first_step_only"] else "ms") not in row[job["peer"]]:
            log.seek(0)
            row[job["peer"]]["failure"] = log.read()[-3000:]
    return row


def run_peer(
    machine: Machine, options: argparse.Namespace, case: tuple[str, str], peer: str, caches: Path
) -> dict[str, Any]:
    job = {"model": case[0], "dtype": case[1], "peer": peer, "first_step_only": False}
    job |= {name: getattr(options, name) for name in ("channels_last", "profile")}
    caches /= "-".join((*case, peer))
    row = measure(machine, job, caches)
    if options.first_steps:
        warm = measure(machine, job | {"first_step_only": True}, caches)
        row[peer]["warm_first_step_s"] = warm[peer].get("first_step_s")
    for name in {"eager", peer} & row.keys():
        print(*case, name, {key: value for key, value in row[name].items() if key != "kernels"}, flush=True)
    return row


def main() -> None:
    from catalogue import ROWS, SUBJECTS

    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("models", nargs="*", metavar="MODEL[:DTYPE]", help=f"default: {' '.join(ROWS)}")
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument(
        "--dtype", choices=DTYPES, default="bfloat16", help="the autocast dtype, where a model names none"
    )
    parser.add_argument("--peers", nargs="+", choices=["compile", "fuse"], default=["compile", "fuse"])
    parser.add_argument("--jobs", type=int, default=4, help="workers at a time; each may take 15 GiB of the GPU")
    parser.add_argument("--first-steps", action="store_true", help="pin the workers, and time a warm first step too")
    parser.add_argument("--channels-last", action="store_true", help="convert the model by hand before fuse too")
    parser.add_argument("--profile", action="store_true", help="add each kernel's time")
    options = parser.parse_args()
    rows = {
        (name, dtype or options.dtype): {} for name, _, dtype in (row.partition(":") for row in options.models or ROWS)
    }
    if unknown := [":".join(case) for case in rows if case[0] not in SUBJECTS or case[1] not in DTYPES]:
        parser.error(f"unknown models or dtypes: {', '.join(unknown)}")
    machine = Machine(options.jobs, options.first_steps)
    with tempfile.TemporaryDirectory() as caches, ThreadPoolExecutor(options.jobs) as pool:
        try:
            jobs = [
                (case, peer) for peer in options.peers for case in rows if peer == "fuse" or SUBJECTS[case[0]].compiles
            ]
            for row in pool.map(lambda job: run_peer(machine, options, *job, Path(caches)), jobs):
                rows[row["model"], row["dtype"]] |= row
                options.output.write_text(
                    json.dumps({"cores_each": machine.threads, "rows": list(rows.values())}, indent=1)
                )
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            machine.kill_all()


if __name__ == "__main__":
    main()
