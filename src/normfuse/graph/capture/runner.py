"""Runs a region's `forward` through TorchDynamo, or as plain Python where it does not trace in one piece."""

import contextlib
import copy
import itertools
import threading
import types
import warnings
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.fx import GraphModule

from normfuse.graph.capture.losses import Losses, is_only_arithmetic, must_run_as_written
from normfuse.graph.capture.norms import calls_norms_itself, is_holder
from normfuse.graph.capture.precompile import precompiler
from normfuse.graph.ir.fusion import fusions, is_fused
from normfuse.graph.passes import pipeline
from normfuse.graph.passes.canonical.checkpoints import LeaveAlone
from normfuse.graph.replay import eligibility
from normfuse.graph.replay.policy import GPU_BOUND, REPLAYED, Replays
from normfuse.ops.chain.modules import capturable_forward
from normfuse.runtime import cuda_graphs, launch, progress
from normfuse.runtime.compat import dynamo, names
from normfuse.runtime.compat.autograd import has_saved_tensor_hooks
from normfuse.runtime.compat.fx import forward_of
from normfuse.runtime.python import without_collections

MOST_TRACES = 10
CALLS_A_TRACE = 256
"""A region is given up once it has been traced on more than `MOST_TRACES` calls, less one for each run of this many."""
_serial_numbers = itertools.count()
_lock = threading.Lock()


def _forward(model: nn.Module, args: tuple, kwargs: dict[str, Any]) -> Any:
    return model.forward(*args, **kwargs)


class _Call:
    """What one call of a region came across. It refers to the model only while it runs."""

    def __init__(self, model: nn.Module | None = None, refresh: Callable[[], None] | None = None) -> None:
        self.training = model is not None and model.training
        self.model, self.refresh = model, refresh
        self.traced = False
        self.progress: contextlib.ExitStack | None = None
        self.failure: Exception | None = None
        self.broken: set[dynamo.Place] = set()
        self.operators = 0
        """In the graphs of the frame that is being traced."""
        self.is_in_loss = False
        """Whether that frame may be a loss."""
        self.graphs: list[_Graph] = []
        self.losses: list[_Loss] = []


class _Graph:
    """What Dynamo calls. Its caches outlive the model, so this refers to the runner only weakly."""

    def __init__(self, runner: "weakref.ref[Runner]", module: GraphModule, inductor: bool | None) -> None:
        graphs = pipeline.rewrite(module, inductor=inductor)
        self.pieces = [node.meta["piece"] for graph in graphs for node in graph.nodes if "piece" in node.meta]
        self.operators = sum(is_fused(node) for graph in graphs for node in graph.nodes)
        self.communicates = any(fusion.spec.norm.synchronized for graph in graphs for fusion in fusions(graph))
        self.launches = False
        """Whether any of those has been seen to run a kernel."""
        self._runner, self._precompile, traits = runner, precompiler(graphs), eligibility.traits(module.graph)
        self.device, owner = traits.device, runner()
        self._run = owner.replays.wrap(forward_of(module), traits) if owner else forward_of(module)

    def __call__(self, *arguments: Any) -> Any:
        self._precompile()
        before, result = launch.count[0], self._run(*arguments)
        self.launches |= launch.count[0] != before
        if runner := self._runner():
            runner.latest.graphs.append(self)
        return result


class _Loss:
    """A graph that has only pieces to gain from. It is neither replayed nor timed."""

    def __init__(self, runner: "weakref.ref[Runner]", module: GraphModule, inductor: bool | None) -> None:
        self._runner, self._original = runner, forward_of(GraphModule(module, copy.deepcopy(module.graph)))
        graphs = pipeline.rewrite(module, inductor=inductor) if is_only_arithmetic(module.graph) else []
        self.pieces = [node.meta["piece"] for graph in graphs for node in graph.nodes if "piece" in node.meta]
        self.operators, self._run = len(self.pieces), forward_of(module)

    def __call__(self, *arguments: Any) -> Any:
        if must_run_as_written():
            return self._original(*arguments)
        if runner := self._runner():
            runner.latest.losses.append(self)
        return self._run(*arguments)


class Runner:
    """One region's graphs. Whatever it stops tracing, it goes on using the graphs that it has."""

    def __init__(self, compiler: Callable[..., Any] | None, inductor: bool | None) -> None:
        self.replays = Replays()
        self.closed: dict[bool, str] = {}
        """In training mode and in eval mode: why `forward` is no longer traced."""
        self.has_fused = False
        self.latest = _Call()
        self._compiler, self._inductor = compiler, inductor
        self._captured: Callable[..., Any] | None = None
        self._shapes: dict[Any, torch.Size] = {}
        self._traces = 0.0
        self._has_graphs = False
        self._broken: set[dynamo.Place] = set()
        """The functions on the way to a graph break. The module's other methods may still trace in one piece."""
        self._useless: set[dynamo.Place] = set()
        self._gave_up = False
        self._losses = Losses() if compiler is None and inductor is not False else None

    def run(self, model: nn.Module, args: tuple, kwargs: dict[str, Any], refresh: Callable[[], None]) -> Any:
        if model.training in self.closed and not self._has_graphs:
            self.latest.training, self.latest.traced = model.training, False
            return model.forward(*args, **kwargs)
        call = self.latest = _Call(model, refresh)
        self.replays.count_call()
        if has_saved_tensor_hooks():
            dynamo.keep_cache_order()
        try:
            result = (self._captured or self._capture())(model, args, kwargs)
        finally:
            if call.progress is not None:
                call.progress.close()
            failure, call.failure, call.model, call.refresh = call.failure, None, None, None
        # The input was good, so any failure was the trace's own.
        self._broken |= call.broken
        self._traces = self._traces + 1 if call.traced else max(self._traces - 1 / CALLS_A_TRACE, 0)
        if call.traced and self._traces > MOST_TRACES:
            self._give_up(model, "it keeps being traced anew; TORCH_LOGS=recompiles shows why")
        elif failure is not None and not dynamo.is_graph_break(failure, LeaveAlone):
            self._give_up(model, f"{dynamo.summary(failure)}; {names.versions()}")
        elif failure is not None:
            self.closed.setdefault(call.training, dynamo.summary(failure))
        elif call.traced and not (self._has_graphs or is_holder(model) or has_saved_tensor_hooks()):
            # Not under a checkpoint, which must recompute with the same graph.
            self.closed[call.training] = "it has nothing to fuse"
        self.has_fused = self.has_fused or any(graph.launches for graph in call.graphs)
        return result

    def describe(self) -> str:
        """What the latest call did."""
        graphs = [graph for graph in self.latest.graphs if graph.operators]
        count = sum(piece.reason is None for loss in self.latest.losses for piece in loss.pieces)
        losses = f", with {count} of its losses' pieces compiled by Inductor" * bool(count)
        if not graphs:
            reason = self.closed.get(self.latest.training, "none of its norms ran in a graph")
            return f"plain Python{losses}: {reason}"
        reasons = [piece.reason for graph in graphs for piece in graph.pieces]
        left = "".join(f"; {reasons.count(why)} left to eager: {why}" for why in dict.fromkeys(filter(None, reasons)))
        if not any(graph.launches for graph in graphs):
            return f"captured, but PyTorch ran every operator{left or '; normfuse.explain says why'}"
        outcomes = dict.fromkeys(one if one == REPLAYED else f"not replayed: {one}" for one in self.replays.latest)
        where = f" in {len(graphs)} graphs" * (len(graphs) > 1)
        fused = sum(graph.operators for graph in graphs) - len(reasons)
        compiled = f" and {reasons.count(None)} compiled by Inductor" * (None in reasons)
        return f"{fused} fused{compiled}{where}{losses}, {'; '.join(outcomes)}{left}"

    def unreplayed_on(self) -> cuda_graphs.Recorder | None:
        """The recorder of the latest call's device, if that call ran old graphs that eager might beat."""
        graphs, outcomes = self.latest.graphs, set(self.replays.latest)
        if self.latest.traced or not graphs or graphs[0].device is None or outcomes & {REPLAYED, GPU_BOUND}:
            return None
        # Ranks that chose differently would run their collectives in different orders.
        return None if any(graph.communicates for graph in graphs) else cuda_graphs.recorder(graphs[0].device)

    def _give_up(self, model: nn.Module, reason: str) -> None:
        self._gave_up, self.closed = True, dict.fromkeys((True, False), reason)
        message = f"normfuse: {type(model).__name__} is no longer traced, only its parts are: {reason}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)

    def _capture(self) -> Callable[..., Any]:
        # Dynamo keeps graphs on a code object, and what it learns of dynamic shapes under the code's name.
        name, runner, compiler = f"fused_forward_{next(_serial_numbers)}", weakref.ref(self), self._compiler
        inductor = self._inductor
        clone = types.FunctionType(
            _forward.__code__.replace(co_name=name), {"__name__": __name__, "__builtins__": __builtins__}, name
        )

        def backend(module: GraphModule, inputs: list[Any]) -> Callable[..., Any]:
            owner = runner()
            kind = _Loss if owner and owner.latest.is_in_loss else _Graph
            graph = None if compiler else kind(runner, module, inductor)
            if owner:
                owner.latest.operators += graph.operators if graph else 1
            return graph.__call__ if graph else compiler(module, inputs)  # type: ignore[misc]

        with _lock:
            self._captured = self._captured or dynamo.capture(clone, backend, weakref.proxy(self), capturable_forward)
        return self._captured

    def how_to_trace(self, place: dynamo.Place, variables: Mapping[str, Any], is_first: bool) -> Any:
        call, owner = self.latest, variables.get("self")
        model = variables["model"] if is_first else call.model
        if model is None or getattr(type(owner), "is_entry", False):  # A region inside decides for itself.
            return dynamo.PLAIN
        by_methods = bool(call.broken) or call.training in self.closed
        is_broken = by_methods and (is_first or place in self._broken or place in call.broken)
        # Replicas share `latest`, so one thread could take another's frame for its own.
        is_alone = threading.current_thread() is threading.main_thread()
        call.operators, call.is_in_loss = 0, by_methods and not is_first and owner is not model and is_alone
        if call.is_in_loss and self._losses and not self._gave_up:
            how = self._losses.how_to_trace(place, variables, searches=bool(call.broken) and torch.is_grad_enabled())
            return dynamo.PASS if is_broken and how is dynamo.PLAIN else how
        if is_broken:
            return dynamo.PASS
        if self._gave_up or place in self._useless:
            return dynamo.PLAIN
        # Around a norm's own neighbours, pieces keep whole chains. Anywhere else the children are the better regions.
        in_pieces = not by_methods and calls_norms_itself(model)
        if is_first and call.refresh is not None:
            call.refresh()
        # Losses, matchers and post-processing have no norm in sight, or turn out to have nothing to fuse.
        if not is_first and not (any(map(is_holder, variables.values())) if in_pieces else owner is model):
            return dynamo.PASS if in_pieces else dynamo.PLAIN
        if call.progress is None and call.model is not None:
            call.progress = contextlib.ExitStack()
            call.progress.enter_context(progress.compiling())
            # Tracing makes so many objects that the collector would take a sixth of its time.
            call.progress.enter_context(without_collections())
        return dynamo.Trace(in_pieces, self._resized(place, variables))

    def _resized(self, place: dynamo.Place, variables: Mapping[str, Any]) -> tuple[str, ...]:
        """The images whose size has changed. Dynamo would trace again for their height, and again for their width."""
        named: dict[str, Any] = {}
        for name, value in variables.items():
            items = enumerate(value) if type(value) is tuple else value.items() if type(value) is dict else ()
            named |= {f"L[{name!r}]": value} | {f"L[{name!r}][{key!r}]": item for key, item in items}
        sizes = {source: value.shape[2:] for source, value in named.items() if isinstance(value, torch.Tensor)}
        return tuple(source for source, size in sizes.items() if self._shapes.setdefault((place, source), size) != size)

    def was_traced(self, place: dynamo.Place, failure: Exception | None, is_first: bool) -> Any:
        """A frame that failed runs as plain Python, so bad input raises what it would have, and nothing runs twice."""
        call = self.latest
        if call.is_in_loss and self._losses:
            if failure is not None and not (dynamo.is_dynamos(failure) or isinstance(failure, LeaveAlone)):
                call.failure = failure
            how = self._losses.was_traced(failure is None and call.operators > 0)
            self._has_graphs = self._has_graphs or how is None
            return how
        call.traced, call.failure = True, call.failure or failure
        if failure is not None:
            call.broken |= {place} | dynamo.places(failure)
            return dynamo.PASS if dynamo.is_graph_break(failure, LeaveAlone) else dynamo.PLAIN
        if not (is_first or call.operators) and (call.broken or call.training in self.closed):
            self._useless.add(place)
            return dynamo.PLAIN
        self._has_graphs = self._has_graphs or bool(call.operators) or not is_first
        return None
