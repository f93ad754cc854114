"""`torch.compile(model, backend="normfuse")`. An entry point gives it that name."""

from typing import Any

import torch
from torch.fx import GraphModule

from normfuse.graph.precompile import Precompiler
from normfuse.graph.replay import eligibility
from normfuse.graph.replay.policy import Replays
from normfuse.graph.rewrite import rewrite
from normfuse.runtime import compiler, torch_private


def compile_graph(
    graph: GraphModule, inputs: list[Any], mode: str | None = None, options: dict[str, Any] | None = None, **unused: Any
) -> Any:
    """normfuse's pass, then Inductor for the rest. Where no kernel would run, Inductor gets the graph as it is."""
    settings = torch_private.inductor_settings(mode, options)
    if not any(map(compiler.wants_kernels, {value.device for value in inputs if isinstance(value, torch.Tensor)})):
        return torch_private.compile_with_inductor(graph, inputs, settings)
    precompiler, replays = Precompiler(), Replays()
    rewrite(graph, precompiler.note, compiled=True)
    traits = eligibility.traits(graph.graph)
    if traits.obstacle or torch_private.has_say_on_cuda_graphs(settings):
        return precompiler.before(torch_private.compile_with_inductor(graph, inputs, settings))
    with torch_private.keeping_saved_tensors():
        run = replays.wrap(torch_private.compile_with_inductor(graph, inputs, settings), traits)

    def counted(*arguments: Any) -> Any:
        replays.count_call()
        return run(*arguments)

    return precompiler.before(counted)
