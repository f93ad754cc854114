"""The rewritten graphs that Dynamo calls, and what `status` says of those that a call ran."""

import threading
from collections.abc import Callable
from typing import Any

from torch.fx import GraphModule

from normfuse.graph.capture import carriers
from normfuse.graph.capture.precompile import precompiler
from normfuse.graph.ir.fusion import is_fused
from normfuse.graph.options import Options
from normfuse.graph.passes import pipeline
from normfuse.graph.replay import eligibility
from normfuse.graph.replay.policy import REPLAYED, why_never
from normfuse.runtime import cuda_graphs, launch
from normfuse.runtime.compat.fx import forward_of


class _Current(threading.local):
    ran: Any = None
    """Of the innermost region that this thread is in."""


current = _Current()


class FusedGraph:
    """What Dynamo calls. Its caches outlive the model, so this refers to no region."""

    def __init__(self, module: GraphModule, options: Options, for_carriers: bool) -> None:
        self._sources = carriers.sources(module.graph) if for_carriers else None
        self.examples: list[carriers.Example] | None = None
        """Of the call in eager that showed its carrier to be one."""
        graphs = pipeline.rewrite(module, options)
        self.pieces = [node.meta["piece"] for graph in graphs for node in graph.nodes if "piece" in node.meta]
        self.operators = sum(is_fused(node) for graph in graphs for node in graph.nodes)
        self.launches = False
        """Whether any of those has been seen to run a kernel."""
        self.run, self._precompile = forward_of(module), precompiler(graphs)
        traits = self.traits = eligibility.traits(module.graph)
        may_be = traits.state and not traits.obstacle and not why_never(options.replay)
        self.is_replayable = bool(may_be and cuda_graphs.recorder(traits.device))

    def __call__(self, *arguments: Any) -> Any:
        if self._sources is not None and (self.examples is None or not current.ran.carrier.leaves_alone(self.examples)):
            raise carriers.Unproven(self)
        self._precompile()
        before, ran = launch.count[0], current.ran
        results = ran.replayed_form(self)(*arguments)
        self.launches |= launch.count[0] != before
        ran.graphs.append(self)
        if self._sources is None:
            return results
        carrier = ran.carrier
        places = {place for place, argument in enumerate(arguments) if argument is carrier.plain}
        pairs = zip(results, self._sources, strict=True)
        return tuple(carrier.wrapped(result) if places & sources else result for result, sources in pairs)


class Ran:
    """The graphs of one call."""

    def __init__(self, replayed_form: Callable[[FusedGraph], Callable[..., Any]] | None = None) -> None:
        self.replayed_form = replayed_form
        self.carrier: carriers.Carrier | None = None
        self.graphs: list[FusedGraph] = []
        self.outcomes: list[str] = []
        """For each graph: `REPLAYED`, or why not."""
        self.why_not_traced: str | None = None
        self.traces = 0

    @property
    def state(self) -> str:
        if REPLAYED in self.outcomes or any(graph.launches and graph.operators for graph in self.graphs):
            return "fused"
        return "eager" if any(graph.operators for graph in self.graphs) else "plain Python"

    def __str__(self) -> str:
        graphs = [graph for graph in self.graphs if graph.operators or graph.is_replayable]
        if not graphs:
            return f"plain Python: {self.why_not_traced or 'none of its norms ran in a graph'}"
        reasons = [piece.reason for graph in graphs for piece in graph.pieces]
        left = "".join(f"; {reasons.count(why)} left to eager: {why}" for why in dict.fromkeys(filter(None, reasons)))
        if not any(graph.launches or graph.is_replayable for graph in graphs):
            return f"captured, but PyTorch ran every operator{left or '; normfuse.explain says why'}"
        outcomes = dict.fromkeys(one if one == REPLAYED else f"not replayed: {one}" for one in self.outcomes)
        where = f" in {len(graphs)} graphs" * (len(graphs) > 1)
        fused = sum(graph.operators for graph in graphs) - len(reasons)
        compiled = f" and {reasons.count(None)} compiled by Inductor" * (None in reasons)
        return f"{fused} fused{compiled}{where}, {'; '.join(outcomes)}{left}"
