"""When timing may decide how a model runs, and what it says."""

from collections.abc import Sequence
from typing import Any

import torch

CPU_SHARE = 0.6
"""If the CPU issues a forward pass in less of its time than this, the step is GPU-bound."""


def may_use_clock() -> bool:
    """False where the user wants the same bits in every run."""
    return not (torch.are_deterministic_algorithms_enabled() or torch.backends.cudnn.deterministic)


def is_cpu_bound(stopwatches: Sequence[Any]) -> bool:
    """By the fastest of each, so that one slow call does not decide."""
    return min(watch.cpu_seconds for watch in stopwatches) >= CPU_SHARE * min(w.gpu_seconds() for w in stopwatches)
