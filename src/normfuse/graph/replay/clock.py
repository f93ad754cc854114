"""What the timing of a model's calls says."""

from collections.abc import Sequence
from typing import Any

CPU_SHARE = 0.6
"""If the CPU issues a forward pass in less of its time than this, the step is GPU-bound."""


def is_cpu_bound(stopwatches: Sequence[Any]) -> bool:
    """By the fastest of each, so that one slow call does not decide."""
    return min(watch.cpu_seconds for watch in stopwatches) >= CPU_SHARE * min(w.gpu_seconds() for w in stopwatches)
