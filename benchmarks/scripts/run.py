"""Times ordinary training scripts in eager and with `normfuse.fuse`, and compares their results.

Each script runs in two processes, eager and fused. All start side by side, take the steps that compile, and wait.
Then one script at a time has the machine: it warms up, and eager and fused take turns for five timed rounds.
"""

import argparse
import math
import multiprocessing
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from catalogue import CHECKED_STEPS, SCRIPTS, TRAINING_SCRIPTS

WORKER = Path(__file__).resolve().with_name("worker.py")
ROUNDS = 5
ROUND_SECONDS = 0.25
SCRIPT_SECONDS = 40
"""A script that has the machine for longer has hung."""
LAST_WARM_UP_STEPS = 4
"""Eager decides nothing by timing, so it takes its other warm-up steps while the fused runs compile."""
NOISE_FACTORS = {"losses": 4, "parameters": 2, "buffers": 2}
"""How many times eager's own noise a result may differ by. There are few losses, so their noise is known less well."""
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "YOLO_OFFLINE": "1", "HF_HUB_OFFLINE": "1", "NCCL_SOCKET_IFNAME": "lo"}


class ScriptError(Exception):
    """A script ended, or did not answer in time."""


class Process:
    def __init__(self, name, mode, first, tiny, folder):
        self.mode, self.first = mode, first
        self.stdout, self.stderr = (folder / f"{name}.{mode}.{stream}" for stream in ("out", "err"))
        self.connection, theirs = multiprocessing.Pipe()
        arguments = [name, mode, "cpu" if tiny else "cuda", str(first), str(theirs.fileno())]
        # The scripts run in a temporary folder, where a relative path would find nothing.
        paths = [os.path.abspath(path) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
        settings = tempfile.mkdtemp(dir=folder)  # Importing ultralytics writes a file.
        with theirs, self.stdout.open("w") as stdout, self.stderr.open("w") as stderr:
            self.process = subprocess.Popen(
                [sys.executable, "-u", "-X", "faulthandler", WORKER, *arguments],
                env={**ENVIRONMENT, "YOLO_CONFIG_DIR": settings, **os.environ, "PYTHONPATH": os.pathsep.join(paths)},
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                pass_fds=[theirs.fileno()],
            )

    def is_waiting(self):
        """Whether it has taken its first steps, or has ended."""
        return self.connection.poll()

    def receive(self, deadline):
        if not self.connection.poll(max(0, deadline - time.monotonic())):
            self.process.send_signal(signal.SIGABRT)  # It prints where it is.
            self.process.send_signal(signal.SIGCONT)
            time.sleep(0.2)
            raise self._error("did not answer in time")
        try:
            return self.connection.recv()
        except (EOFError, ConnectionError):
            raise self._error("ended") from None

    def ask(self, deadline, *command):
        try:
            self.connection.send(command)
        except ConnectionError:
            raise self._error("ended") from None
        return self.receive(deadline)

    def _error(self, what):
        log = self.stderr.read_text(errors="replace")
        _, hung, stacks = log.partition("Fatal Python error")
        return ScriptError(f"the {self.mode} run {what}:\n{hung + stacks[:3000] if hung else log[-3000:]}")


def start(name, tiny, folder):
    first, warm_up = SCRIPTS[name].first, warm_up_steps(name, tiny)
    firsts = {"eager": max(first, warm_up - LAST_WARM_UP_STEPS), "fused": first}
    return [Process(name, mode, steps, tiny, folder) for mode, steps in firsts.items()]


def stop(processes):
    for one in processes:
        one.process.kill()
    for one in processes:
        one.process.wait()


def warm_up_steps(name, tiny):
    return CHECKED_STEPS + 2 if tiny else SCRIPTS[name].warm_up


def compare(fused, eager, perturbed):
    """The distances of fused and of perturbed results from eager's, relative to the size of eager's."""
    errors = {}
    for part, expected in eager.items():
        size = float(np.linalg.norm(expected)) or 1.0
        error, noise = (float(np.linalg.norm(other[part] - expected)) / size for other in (fused, perturbed))
        errors[part] = {"fused": error, "noise": noise}
    equal = all(error["fused"] <= NOISE_FACTORS[part] * error["noise"] for part, error in errors.items())
    return {"equal": equal, "errors": errors}


def measure(name, pair, tiny, deadline, row):
    """Fills `row` as it goes, so that a failure keeps what came before it."""
    script, (eager, fused) = SCRIPTS[name], pair
    # These were taken beside the other scripts' first steps, and the very first includes building the model.
    row["first_steps_s"] = {one.mode: one.receive(deadline)[: script.first] for one in pair}
    deadline = deadline if tiny else min(deadline, time.monotonic() + SCRIPT_SECONDS)
    seconds = []
    for one in pair:  # Both take the same steps, so that each round has the same batches.
        one.ask(deadline, "steps", warm_up_steps(name, tiny) - one.first - 2)
        seconds.append(one.ask(deadline, "steps", 2))
    steps = 1 if tiny else script.period * math.ceil(ROUND_SECONDS / statistics.mean(seconds) / script.period)
    rounds = [[one.ask(deadline, "steps", steps) * 1e3 for one in pair] for _ in range(ROUNDS)]
    row["eager_ms"], row["fused_ms"] = map(statistics.median, zip(*rounds, strict=True))
    row |= {"speedup": statistics.median(a / b for a, b in rounds), "round_steps": steps, "rounds_ms": rounds}
    theirs, ours = eager.ask(deadline, "report"), fused.ask(deadline, "report")
    row |= compare(ours["results"], theirs["results"], theirs["perturbed"])
    row |= {"status": ours["status"], "traced_steps": ours["traced_steps"]}
    row |= {"warnings": ours["warnings"], "eager_warnings": theirs["warnings"]}
    if script.module == "detectors":  # The others have progress bars.
        row["stderr"] = fused.stderr.read_text(errors="replace")[-2000:]
    if script.profiled:
        row["kernels"] = fused.ask(deadline, "profile")


def describe(name, row):
    lines = [f"== {name}, done after {row['done_after_s']:.0f} s"]
    if "status" in row:
        status = row["status"].splitlines()
        lines += [" ".join(line.split())[:200] for line in status[:5] if not line.startswith("region ")]
        lines += [f"and {len(status) - 5} more regions"] * (len(status) > 5)
        errors = (f"{part} {error['fused']:.1e} ({error['noise']:.1e})" for part, error in row["errors"].items())
        first = " ".join(f"{seconds:.2f}" for seconds in row["first_steps_s"]["fused"])
        lines += [f"error (noise): {', '.join(errors)}", f"first steps: {first} s; traced in {row['traced_steps']}"]
        lines += [f"warning: {text[:200]}" for text in row["warnings"] if text not in row["eager_warnings"]]
    if row.get("stderr"):
        lines.append(f"stderr: {row['stderr'][-400:]}")
    if (kernels := row.get("kernels")) and kernels["count"]:
        ratio = row["fused_ms"] / kernels["busy_ms"]
        lines.append("kernels: busy {busy_ms:.2f} ms, sum {sum_ms:.2f} ms; step {:.2f}x busy".format(ratio, **kernels))
    return "\n".join([*lines, *filter(None, [row.get("failed")])])


def geometric_mean(rows):
    """Of the training scripts, if all were timed."""
    speedups = [rows.get(name, {}).get("speedup") for name in TRAINING_SCRIPTS]
    return statistics.geometric_mean(speedups) if all(speedups) else None


def table(rows):
    lines = [f"{'script':20}{'eager ms':>10}{'fused ms':>10}{'speed-up':>10}  results"]
    for name in filter(rows.get, SCRIPTS):
        row = rows[name]
        times = "{eager_ms:10.2f}{fused_ms:10.2f}{speedup:9.2f}x".format(**row) if "speedup" in row else " " * 30
        verdict = {True: "equal", False: "DIFFERENT", None: "FAILED"}[None if "failed" in row else row.get("equal")]
        lines.append(f"{name:20}{times}  {verdict}")
    if mean := geometric_mean(rows):
        lines.append(f"Geometric mean of the {len(TRAINING_SCRIPTS)} training scripts: {mean:.2f}x")
    return "\n".join(lines)


def in_turn(pairs, patience, deadline):
    """Yields each name when nothing else runs. After `patience`, scripts that still compile pause and come last."""
    left = dict(pairs)

    def waiting():
        return [name for name, pair in left.items() if all(one.is_waiting() for one in pair)]

    while len(waiting()) < len(left) and time.monotonic() < patience:
        time.sleep(0.1)
    while left:
        while not waiting() and time.monotonic() < deadline:
            time.sleep(0.1)
        name = (waiting() or list(left))[0]
        del left[name]
        busy = [one.process for pair in left.values() for one in pair if not one.is_waiting()]
        for process in busy:
            process.send_signal(signal.SIGSTOP)
        yield name
        for process in busy:
            process.send_signal(signal.SIGCONT)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(SCRIPTS)}; all by default")
    parser.add_argument("--json", type=Path, metavar="PATH", help="where to write the results, after each script")
    parser.add_argument("--deadline", type=float, default=600, metavar="SECONDS", help="for the whole run")
    parser.add_argument("--tiny", action="store_true", help="a dry run on the CPU, with small inputs")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in SCRIPTS]:
        parser.error(f"no script is named {', '.join(unknown)}")
    began, rows, pairs = time.monotonic(), {}, {}
    deadline = began + options.deadline
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory() as folder:
        try:
            for name in dict.fromkeys(options.names or SCRIPTS):
                pairs[name] = start(name, options.tiny, Path(folder))
            from normfuse.bench import report  # It loads PyTorch, which the scripts need not wait for.

            environment = report.environment("cpu" if options.tiny else "cuda")
            print(report.describe(environment), flush=True)
            for name in in_turn(pairs, began + options.deadline / 2, deadline):
                row = rows[name] = {}
                try:
                    measure(name, pairs[name], options.tiny, deadline, row)
                except ScriptError as error:
                    row["failed"] = str(error)
                stop(pairs[name])
                row["done_after_s"] = time.monotonic() - began
                if options.json:
                    result = {"environment": environment, "scripts": rows, "geometric_mean": geometric_mean(rows)}
                    report.write_json(options.json, result)
                print(describe(name, row), flush=True)
        finally:
            stop([one for pair in pairs.values() for one in pair])
            print(table(rows), flush=True)
    return int(any("failed" in row or not row["equal"] for row in rows.values()))


if __name__ == "__main__":
    sys.exit(main())
