"""A piece is a few of PyTorch's operators that Inductor compiles together, forward and backward."""

import collections
import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from normfuse.ops.pieces.check import Differs
from normfuse.ops.pieces.plan import Plan
from normfuse.ops.pieces.split import Unsuitable
from normfuse.runtime import backend, cuda_graphs, launch, progress
from normfuse.runtime.compat.autograd import has_saved_tensor_hooks
from normfuse.runtime.compat.names import versions
from normfuse.runtime.plans import PlanCache, signature
from normfuse.runtime.python import first_line

MOST_PLANS = 6
"""For one piece in a graph. Each is for fixed shapes and modes."""
PATIENCE = 3
"""Where a graph serves many shapes, a piece is compiled for those that come this often."""
_MOST_COUNTED = 64
_NOT_DUE = "it has not been called often enough with these shapes"

_plans: PlanCache[Plan | str] = PlanCache()
"""Equal pieces share their plans, also between graphs."""
_lock = threading.RLock()
_failures: list[str] = []


class Piece:
    def __init__(self, body: Callable[..., Any], text: str, exposed: frozenset[int], is_static: bool) -> None:
        """
        Args:
            body: takes tensors and integers, and returns a tuple of new tensors.
            text: the same for two bodies only if they compute the same.
            exposed: the places, among its arguments and then its results, of those that may be overwritten later.
            is_static: whether its graph serves one set of shapes.
        """
        self.__name__ = "piece"
        self.reason: str | None = None
        """Why the latest call ran in eager."""
        self.body, self._text, self._exposed = body, text, exposed
        self._patience = 1 if is_static else PATIENCE
        self._own: dict[tuple, Plan | str] = {}
        self._calls: collections.Counter[tuple] = collections.Counter()

    def __call__(self, *arguments: Any) -> tuple[Tensor, ...]:
        plan = self._find(arguments)
        self.reason = plan if isinstance(plan, str) else None
        return self.body(*arguments) if isinstance(plan, str) else plan(arguments)

    def _find(self, arguments: tuple) -> Plan | str:
        if backend.is_deterministic():
            return "Inductor chooses kernels by timing, so its bits may differ from run to run"
        kind = next(value for value in arguments if isinstance(value, Tensor)).device.type
        autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        key = (autocast, torch.is_grad_enabled(), *[signature(v) if isinstance(v, Tensor) else v for v in arguments])
        return self._own.get(key) or self._make(key, arguments)

    def _make(self, key: tuple, arguments: tuple) -> Plan | str:
        if not _are_plain(arguments):
            return "it takes something other than plain tensors and integers"
        shared = (self._text, self._exposed, key)
        # A thread that compiles holds the lock, and may be waiting for this capture to end.
        if cuda_graphs.current_capture() or launch.listener.get():
            return _plans.get(shared) or _NOT_DUE
        with _lock:
            if len(self._own) >= MOST_PLANS:
                return f"it has been compiled for {MOST_PLANS} other shapes and modes"
            plan = _plans.get(shared)
            if plan is None and not self._is_due(key):
                return _NOT_DUE
            plan = self._own[key] = plan or _plans.remember(shared, self._compile(arguments))
        return plan

    def _is_due(self, key: tuple) -> bool:
        if len(self._calls) > _MOST_COUNTED:
            self._calls.clear()
        self._calls[key] += 1
        # A checkpoint must recompute in the way that it computed.
        return self._calls[key] >= self._patience or has_saved_tensor_hooks()

    def _compile(self, arguments: tuple) -> Plan | str:
        try:
            shapes = [tuple(value.shape) for value in arguments if isinstance(value, Tensor)]
            progress.log.info("compiling a piece with Inductor, for %s", shapes)
            with progress.compiling(), progress.timed():
                return Plan(self.body, arguments, self._exposed)
        except Unsuitable as reason:
            progress.log.info("the piece runs in eager: %s", reason)
            return str(reason)
        except Differs as difference:
            return _report(f"Inductor's code differs from eager: {difference} ({versions()})")
        except (ImportError, AttributeError) as error:
            return _report(f"Inductor has changed: {first_line(error)} ({versions()})")
        except Exception as error:  # Inductor, Triton and the C compiler each raise their own types.
            return _report(f"Inductor failed with {type(error).__name__}: {first_line(error)}")


def _are_plain(arguments: tuple) -> bool:
    return all(type(value) is int or type(value) in backend.PLAIN_TENSORS for value in arguments)


def _report(reason: str) -> str:
    progress.log.info("the piece runs in eager: %s", reason)
    _failures.append(reason)
    if len(_failures) == 1:
        warnings.warn(f"normfuse: some operators run in eager, because {reason}", RuntimeWarning, 2)
    return reason
