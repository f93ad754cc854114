"""`torch.compile(model, backend="normfuse")`. An entry point gives it that name."""

from typing import Any

import torch
from torch.fx import GraphModule

from normfuse.graph.capture.precompile import precompiler
from normfuse.graph.options import Options
from normfuse.graph.passes.pieces import mistakes
from normfuse.graph.passes.pipeline import rewrite
from normfuse.graph.replay import eligibility
from normfuse.graph.replay.policy import Replays
from normfuse.runtime import tracing
from normfuse.runtime.compat import names
from normfuse.runtime.compat.inductor import (
    compile_keeping_saved_tensors,
    compile_with_inductor,
    has_say_on_cuda_graphs,
    inductor_settings,
)


def compile_graph(
    graph: GraphModule, inputs: list[Any], mode: str | None = None, options: dict[str, Any] | None = None, **unused: Any
) -> Any:
    """normfuse's passes, then Inductor for the rest. Where no kernel would run, Inductor gets the graph as it is."""
    if names.why_unsupported():
        return graph.forward
    settings = inductor_settings(mode, options)
    mistakes.hide_mistakes(graph.graph)
    graph.recompile()
    if not any(map(tracing.wants_kernels, {value.device for value in inputs if isinstance(value, torch.Tensor)})):
        return compile_with_inductor(graph, inputs, settings)
    precompile, replays = precompiler(rewrite(graph, Options(compiled=True))), Replays("torch.compile")
    traits = eligibility.traits(graph.graph, compiled=True)
    if traits.obstacle or has_say_on_cuda_graphs(settings):
        run = compile_with_inductor(graph, inputs, settings)
    else:
        run = replays.wrap(compile_keeping_saved_tensors(graph, inputs, settings), traits)

    def call(*arguments: Any) -> Any:
        precompile()
        replays.count_call()
        return run(*arguments)

    return call
