"""Device time and wall time. Peers take turns, so that drift hits them all alike."""

import functools
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

Step = Callable[[], Any]

_EVICTION_BYTES = 256 << 20


def synchronize() -> None:
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()


class DeviceTimer:
    """Times CUDA graph replays, with L2 evicted before each. Create and time tensors inside `with timer.stream`."""

    def __init__(self) -> None:
        self.stream = torch.cuda.Stream()
        self._eviction = torch.empty(_EVICTION_BYTES, dtype=torch.uint8, device="cuda")
        # Graphs are replayed one at a time and their results are dropped, so they can share memory.
        self._pool = torch.cuda.graph_pool_handle()
        self._keeper: torch.cuda.CUDAGraph | None = None

    def _capture(self, step: Step) -> torch.cuda.CUDAGraph:
        step()
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(pool=self._pool)
        try:
            step()
        finally:
            graph.capture_end()
        self._keeper = graph  # A pool dies with its last graph.
        return graph

    def microseconds(self, steps: Mapping[str, Step], replays: int = 15) -> dict[str, float]:
        """The median time of each step."""
        graphs = {name: self._capture(step) for name, step in steps.items()}
        events: dict[str, list[tuple[Any, Any]]] = {name: [] for name in steps}
        for _ in range(replays + 1):
            for name, graph in graphs.items():
                start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
                self._eviction.zero_()
                start.record()
                graph.replay()
                end.record()
                events[name].append((start, end))
        synchronize()
        return {
            name: statistics.median(1e3 * a.elapsed_time(b) for a, b in pairs[1:]) for name, pairs in events.items()
        }

    def copy_bandwidth(self) -> float:
        """Bytes read and written a second by a kernel that copies. In a graph, `copy_` would use a slower engine."""
        source = torch.randn(1 << 28, device="cuda")
        target = torch.empty_like(source)
        return 2 * source.nbytes / self.microseconds({"": lambda: torch.neg(source, out=target)})[""] * 1e6


def seconds_each(step: Step, calls: int) -> float:
    step()
    synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        step()
    synchronize()
    return (time.perf_counter() - start) / calls


def in_turns(timers: Mapping[str, Callable[[int], float]], calls: int, rounds: int = 5) -> dict[str, list[float]]:
    """Each timer makes that many calls, in this process or in another, and returns the seconds for one."""
    times: dict[str, list[float]] = {name: [] for name in timers}
    for turn in range(rounds):
        for name, timer in list(timers.items())[:: -1 if turn % 2 else 1]:
            times[name].append(timer(calls))
    return times


def wall_seconds(steps: Mapping[str, Step], calls: int, rounds: int = 5) -> dict[str, list[float]]:
    return in_turns({name: functools.partial(seconds_each, step) for name, step in steps.items()}, calls, rounds)


def median_ratio(slow: list[float], fast: list[float]) -> float:
    return statistics.median(a / b for a, b in zip(slow, fast, strict=True))


def reserved_bytes(step: Step) -> int:
    """The memory that the allocator takes from the driver for `step`, with the gaps between its tensors."""
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    step()
    return torch.cuda.memory_reserved() - before


def peak_bytes(step: Step) -> int:
    """The most GPU memory that `step` holds at once, beyond what was held before."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return torch.cuda.max_memory_allocated() - before
