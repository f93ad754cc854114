"""Runs a model's `forward` through TorchDynamo and a backend."""

import itertools
import threading
import types
import warnings
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.fx import GraphModule

from normfuse.graph import passes
from normfuse.graph.capture.precompile import precompiler
from normfuse.graph.passes.checkpoints import LeaveAlone
from normfuse.graph.replay import eligibility
from normfuse.graph.replay.policy import Replays
from normfuse.ops.chain.modules import capturable_forward
from normfuse.runtime.compat.dynamo import capture
from normfuse.runtime.compat.modules import call_unfused, has_hooks

RECOMPILES_IN_A_ROW = 10
_serial_numbers = itertools.count()
_lock = threading.Lock()


def _forward(model: nn.Module, args: tuple, kwargs: dict[str, Any]) -> Any:
    return model.forward(*args, **kwargs)


def _fusing(replays: "weakref.ref[Replays]") -> Callable[..., Any]:
    def backend(module: GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        precompile, owner = precompiler(passes.rewrite(module)), replays()
        run = owner.wrap(module.forward, eligibility.traits(module.graph)) if owner else module.forward

        def call(*arguments: Any) -> Any:
            precompile()
            return run(*arguments)

        return call

    return backend


class Runner:
    """One model's captured graphs. It holds no reference to the model, so replicas share it."""

    def __init__(self, backend: Callable[..., Any] | None = None) -> None:
        self.replays = Replays()
        self.failures: list[Exception] = []
        """Why frames ran unfused, in the last call that traced any."""
        self.gave_up = False
        self._backend = backend or _fusing(weakref.ref(self.replays))
        self._captured: Callable[..., Any] | None = None
        self._traced = False
        self._streak = 0

    def call(self, model: nn.Module, args: tuple, kwargs: dict[str, Any]) -> Any:
        """`model(*args, **kwargs)`. The model's own hooks stay outside Dynamo."""
        if not has_hooks(model):
            return self._run(model, args, kwargs)
        # The hook machinery looks `forward` up first of all, so a stand-in need not outlast that look-up.
        stand_in = _StandIn(self, model)
        vars(model)["forward"] = stand_in
        try:
            return call_unfused(model, args, kwargs)
        finally:
            stand_in.leave()

    def _run(self, model: nn.Module, args: tuple, kwargs: dict[str, Any]) -> Any:
        captured = self._captured or self._capture()
        self._traced = False
        self.replays.count_call()
        try:
            result = captured(model, args, kwargs)
        except Exception:
            if self._traced and not self.failures:
                self._captured = None  # Dynamo may have given the frame up for good over one bad input.
            raise
        self._streak = self._streak + 1 if self._traced else 0
        if self._traced:
            self._review(model)
        return result

    def _capture(self) -> Callable[..., Any]:
        # Dynamo keeps graphs on a code object, and what it learns of dynamic shapes under the code's name.
        name = f"fused_forward_{next(_serial_numbers)}"
        clone = types.FunctionType(
            _forward.__code__.replace(co_name=name), {"__name__": __name__, "__builtins__": __builtins__}, name
        )
        with _lock:
            captured = self._captured = self._captured or capture(
                clone, self._backend, self._observe, capturable_forward
            )
        return captured

    def _observe(self, error: Exception | None) -> bool:
        if not self._traced:
            self._traced, self.failures = True, []
        if error is not None:
            self.failures.append(error.with_traceback(None))
        return isinstance(error, LeaveAlone)

    def _review(self, model: nn.Module) -> None:
        for failure in self.failures:
            if not isinstance(failure, LeaveAlone):  # The input was good, so the fault is in the capture.
                message = f"normfuse: part of {type(model).__name__} could not be captured and runs unfused: {failure}"
                warnings.warn(message, RuntimeWarning, stacklevel=2)
        if self._streak > RECOMPILES_IN_A_ROW:
            self.gave_up = True
            self.replays.drop()
            warnings.warn(
                f"normfuse: {type(model).__name__} was traced anew on {self._streak} calls in a row, and runs unfused "
                "from now on. TORCH_LOGS=recompiles shows what keeps changing.",
                RuntimeWarning,
                stacklevel=2,
            )


class _StandIn:
    """Takes the place of `model.forward` until it is called."""

    def __init__(self, runner: Runner, model: nn.Module) -> None:
        self.runner, self.model = runner, model
        own = vars(model).get("forward")
        self.own: Any = own.own if isinstance(own, _StandIn) else own  # Another thread's.

    def leave(self) -> None:
        attributes = vars(self.model)
        if isinstance(attributes.get("forward"), _StandIn):
            if self.own is None:
                attributes.pop("forward", None)
            else:
                attributes["forward"] = self.own

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.leave()
        return self.runner._run(self.model, args, kwargs)
