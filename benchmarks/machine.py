"""Shares a machine among workers that compile side by side, and gives all of it to those that are timed."""

import contextlib
import json
import multiprocessing
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

WORKER = Path(__file__).resolve().with_name("worker.py")
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "YOLO_OFFLINE": "1", "HF_HUB_OFFLINE": "1", "NCCL_SOCKET_IFNAME": "lo"}
ENVIRONMENT["CUDNN_CONV_WSCAP_DBG"] = "2048"  # MiB. Otherwise the search of `cudnn.benchmark` takes all free memory.
ANSWER_SECONDS = 120
"""A worker that has the machine, and takes longer than this, has hung."""


class WorkerError(Exception):
    """It ended, or did not answer in time."""


class Worker:
    def __init__(self, job: dict[str, Any], environment: dict[str, str], cores: list[int], folder: Path) -> None:
        own = Path(tempfile.mkdtemp(dir=folder))  # Libraries write files where they run.
        self._peer, self._log = job["peer"], own / "log"
        self._connection, theirs = multiprocessing.Pipe()
        paths = [os.path.abspath(path) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
        settings = {"YOLO_CONFIG_DIR": str(own), "PYTHONPATH": os.pathsep.join(paths)}
        with theirs, self._log.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-u", "-X", "faulthandler", WORKER, json.dumps(job), str(theirs.fileno())],
                env=ENVIRONMENT | os.environ | settings | environment, cwd=own, start_new_session=True,
                stdin=subprocess.DEVNULL, stdout=log, stderr=log, pass_fds=[theirs.fileno()],
            )  # fmt: skip
        os.sched_setaffinity(self.process.pid, cores)

    def receive(self, seconds: float | None = None) -> Any:
        try:
            if not self._connection.poll(seconds):
                self.process.send_signal(signal.SIGABRT)  # It prints where it is.
            return self._connection.recv()
        except (EOFError, ConnectionError):
            raise WorkerError(f"{self._peer} ended:\n{self._log.read_text(errors='replace')[-3000:]}") from None

    def ask(self, *command: Any, seconds: float | None = ANSWER_SECONDS) -> Any:
        with contextlib.suppress(ConnectionError):
            self._connection.send(command)
        return self.receive(seconds)


class Machine:
    def __init__(self, jobs: int, pinned: bool, folder: Path) -> None:
        """With `pinned`, each of the `jobs` has cores of its own."""
        self._cores, self._folder = sorted(os.sched_getaffinity(0)), folder
        self.share = max(len(self._cores) // jobs, 1)
        self._slots: queue.Queue[list[int]] = queue.Queue()
        for slot in range(jobs):
            self._slots.put((self._cores * jobs)[slot * self.share :][: self.share] if pinned else self._cores)
        self._lock, self._workers, self._stopped = threading.Lock(), set[Worker](), 0.0

    def clock(self) -> float:
        """It stands still while the workers are stopped."""
        with self._lock:
            return time.perf_counter() - self._stopped

    @contextlib.contextmanager
    def slot(self) -> Iterator[list[int]]:
        cores = self._slots.get()
        try:
            yield cores
        finally:
            self._slots.put(cores)

    @contextlib.contextmanager
    def worker(self, job: dict[str, Any], environment: dict[str, str], cores: list[int]) -> Iterator[Worker]:
        with self._lock:
            self._workers.add(worker := Worker(job, environment, cores, self._folder))
        try:
            yield worker
        finally:
            end([worker])
            with self._lock:
                self._workers.remove(worker)

    @contextlib.contextmanager
    def alone(self, workers: Iterable[Worker]) -> Iterator[None]:
        with self._lock:
            start = time.perf_counter()
            _signal(self._workers - set(workers), signal.SIGSTOP)
            try:
                for thread in (one for worker in workers for one in os.listdir(f"/proc/{worker.process.pid}/task")):
                    with contextlib.suppress(ProcessLookupError):
                        os.sched_setaffinity(int(thread), self._cores)
                yield
            finally:
                _signal(self._workers, signal.SIGCONT)
                self._stopped += time.perf_counter() - start

    def end_all(self) -> None:
        end(list(self._workers))


def end(workers: list[Worker]) -> None:
    _signal(workers, signal.SIGKILL)
    for worker in workers:
        worker.process.wait()


def _signal(workers: Iterable[Worker], number: int) -> None:
    for worker in workers:
        if worker.process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(worker.process.pid, number)
