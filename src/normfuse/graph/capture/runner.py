"""Runs a region's `forward` through TorchDynamo, or as plain Python where it does not trace in one piece."""

import itertools
import threading
import types
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.fx import GraphModule

from normfuse.graph.capture.graphs import FusedGraph, Ran
from normfuse.graph.capture.policy import Policy
from normfuse.graph.options import Options
from normfuse.graph.passes import pipeline
from normfuse.graph.replay.kinds import WARMING_UP
from normfuse.graph.replay.policy import REPLAYED, Replays
from normfuse.ops.chain.modules import capturable_forward
from normfuse.runtime import backend, cuda_graphs
from normfuse.runtime.compat import dynamo
from normfuse.runtime.compat.autograd import has_saved_tensor_hooks

_serial_numbers = itertools.count()
_lock = threading.Lock()


def _forward(model: nn.Module, args: tuple, kwargs: dict[str, Any]) -> Any:
    return model.forward(*args, **kwargs)


class Runner:
    def __init__(self, name: str, options: Options, compiler: Callable[..., Any] | None) -> None:
        self.policy, self.replays, self.ran = Policy(name), Replays(name, options.replay), Ran()
        backend.skipped_passes(pipeline.OPTIONAL)  # Inside Dynamo, a wrong name would only end the trace.
        self.has_fused = False
        self._options, self._compiler = options, compiler
        self._captured: Callable[..., Any] | None = None

    def run(self, model: nn.Module, args: tuple, kwargs: dict[str, Any], refresh: Callable[[], None]) -> Any:
        ran = self.ran = Ran()
        if (call := self.policy.begin(model, refresh)) is None:
            ran.why_not_traced = self.policy.closed.get(model.training)
            return model.forward(*args, **kwargs)
        self.replays.count_call()
        if has_saved_tensor_hooks():
            dynamo.keep_cache_order()
        try:
            result = (self._captured or self._capture())(model, args, kwargs)
        finally:
            failure = call.end()
        self.policy.judge(model, call, failure)
        ran.outcomes, ran.why_not_traced = self.replays.latest, self.policy.closed.get(call.training)
        self.has_fused = self.has_fused or REPLAYED in ran.outcomes or any(graph.launches for graph in ran.graphs)
        return result

    def unreplayed_on(self) -> cuda_graphs.Recorder | None:
        """The recorder of the latest call's device, if that call ran old graphs that eager might beat."""
        graphs, outcomes = self.ran.graphs, set(self.replays.latest)
        if self.policy.latest.traces or not graphs or graphs[0].device is None or REPLAYED in outcomes:
            return None
        # Ranks that chose differently would run their collectives in different orders.
        return None if any(graph.communicates for graph in graphs) else cuda_graphs.recorder(graphs[0].device)

    def prospects(self) -> tuple[bool, bool]:
        """Whether calls like the latest may yet be replayed, and whether it was."""
        return WARMING_UP in self.ran.outcomes, REPLAYED in self.ran.outcomes

    def _capture(self) -> Callable[..., Any]:
        # Dynamo keeps graphs on a code object, and what it learns of dynamic shapes under the code's name.
        name, runner, compiler = f"fused_forward_{next(_serial_numbers)}", weakref.ref(self), self._compiler
        options, policy = self._options, weakref.proxy(self.policy)
        clone = types.FunctionType(
            _forward.__code__.replace(co_name=name), {"__name__": __name__, "__builtins__": __builtins__}, name
        )

        def compile_graph(module: GraphModule, inputs: list[Any]) -> Callable[..., Any]:
            graph = None if compiler else FusedGraph(runner, module, options)
            if runner():
                policy.latest.operators += graph.operators + graph.is_replayable if graph else 1
            return graph.__call__ if graph else compiler(module, inputs)  # type: ignore[misc]

        with _lock:
            self._captured = self._captured or dynamo.capture(clone, compile_graph, policy, capturable_forward)
        return self._captured
