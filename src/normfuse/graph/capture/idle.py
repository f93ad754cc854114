"""Warns once if a fused model has trained for some steps with nothing fused."""

import warnings
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from normfuse.runtime import backend
from normfuse.runtime.compat import names

STEPS = 10
USE_BACKEND = 'to combine the two, use torch.compile(model, backend="normfuse") without fuse'
UNDER_COMPILE = f"Under torch.compile, fuse does nothing: {USE_BACKEND}"


class IdleWarning:
    """It counts the gradients of two parameters, since a script may never call the model itself."""

    def __init__(self, model: nn.Module, regions: Callable[[nn.Module], dict[str, Any]]) -> None:
        self._model, self._regions = weakref.ref(model), regions
        trained = [p for p in model.parameters() if p.requires_grad and p.is_leaf and not nn.parameter.is_lazy(p)]
        self._steps = {id(parameter): 0 for parameter in trained[:1] + trained[-1:]}
        watched = {id(parameter): parameter for parameter in trained if id(parameter) in self._steps}
        self._handles = [parameter.register_post_accumulate_grad_hook(self._count) for parameter in watched.values()]

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    def _count(self, parameter: Tensor) -> None:
        steps = self._steps[id(parameter)] = self._steps.get(id(parameter), 0) + 1
        if steps < STEPS or (model := self._model()) is None:
            return
        self.remove()
        runners = [region.runner for region in self._regions(model).values() if region.runner]
        may_be_fused = any(runner.has_fused or runner.was_busy for runner in runners)
        if not may_be_fused and not names.why_unsupported() and backend.why_not(parameter.device) is None:
            name = type(model).__name__
            message = f"normfuse: nothing in {name} has been fused in {STEPS} steps; normfuse.status(model) says why"
            if not any(region.calls for region in self._regions(model).values()):
                message += f". {UNDER_COMPILE}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    _count.only_counts = True  # type: ignore[attr-defined]
