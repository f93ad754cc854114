"""One cache of Dynamo's graphs for a `forward`. Equal blocks of a model share it."""

import itertools
import threading
import types
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.fx import GraphModule

from normfuse.graph.capture.graphs import FusedGraph
from normfuse.graph.capture.policy import Policy
from normfuse.graph.options import Options
from normfuse.ops.chain.modules import capturable_forward
from normfuse.runtime.compat import dynamo

_serial_numbers = itertools.count()
_lock = threading.Lock()


def _forward(model: nn.Module, args: tuple, kwargs: dict[str, Any]) -> Any:
    return model.forward(*args, **kwargs)


class Tracer:
    def __init__(self, policy: Policy, options: Options, compiler: Callable[..., Any] | None) -> None:
        self.policy, self._options, self._compiler = policy, options, compiler
        self._captured: dynamo.Captured | None = None

    @property
    def captured(self) -> dynamo.Captured:
        """`forward`, as a function of the model, its arguments and its keywords."""
        return self._captured or self._capture()

    def _capture(self) -> dynamo.Captured:
        # Dynamo keeps graphs on a code object, and what it learns of dynamic shapes under the code's name.
        name, compiler = f"fused_forward_{next(_serial_numbers)}", self._compiler
        options, policy = self._options, weakref.proxy(self.policy)  # Dynamo's caches outlive the model.
        clone = types.FunctionType(
            _forward.__code__.replace(co_name=name), {"__name__": __name__, "__builtins__": __builtins__}, name
        )

        def compile_graph(module: GraphModule, inputs: list[Any]) -> Callable[..., Any]:
            graph = None if compiler else FusedGraph(module, options, policy.carried is not None)
            policy.latest.operators += graph.operators + graph.is_replayable if graph else 1
            return graph.__call__ if graph else compiler(module, inputs)  # type: ignore[misc]

        with _lock:
            self._captured = self._captured or dynamo.capture(clone, compile_graph, policy, capturable_forward)
        return self._captured
