"""A step's time and memory on a GPU."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from normfuse.verification.verdict import Timing

ROUNDS, ROUND_SECONDS = 5, 0.1


class Meter:
    """It resets PyTorch's count of the peak, and so keeps the highest that it has seen."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._start, self._highest = device, torch.cuda.memory_allocated(device), 0
        torch.cuda.reset_peak_memory_stats(device)

    def highest(self) -> int:
        self._highest = max(self._highest, torch.cuda.max_memory_allocated(self._device) - self._start)
        return self._highest

    def measure(self, step: Callable[[], Any], held: int = 0) -> Timing:
        """`held` are the bytes that the step's CUDA graphs keep, which the allocator does not count."""
        self.highest()
        torch.cuda.reset_peak_memory_stats(self._device)
        before = torch.cuda.memory_allocated(self._device)
        calls = min(max(round(ROUND_SECONDS / self._seconds(step, 2)), 2), 50)
        seconds = statistics.median(self._seconds(step, calls) for _ in range(ROUNDS))
        return Timing(1e3 * seconds, torch.cuda.max_memory_allocated(self._device) - before + held)

    def _seconds(self, step: Callable[[], Any], calls: int) -> float:
        torch.cuda.synchronize(self._device)
        start = time.perf_counter()
        for _ in range(calls):
            step()
        torch.cuda.synchronize(self._device)
        return (time.perf_counter() - start) / calls
