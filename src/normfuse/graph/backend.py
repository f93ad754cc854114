"""`torch.compile(model, backend="normfuse")`. An entry point gives it that name."""

from typing import Any

import torch
from torch.fx import GraphModule

from normfuse.graph.precompile import Precompiler
from normfuse.graph.rewrite import rewrite
from normfuse.runtime import compiler, torch_private


def compile_graph(
    graph: GraphModule, inputs: list[Any], mode: str | None = None, options: dict[str, Any] | None = None, **unused: Any
) -> Any:
    """normfuse's pass, then Inductor for the rest. Where no kernel would run, Inductor gets the graph as it is."""
    precompiler = Precompiler()
    if any(map(compiler.wants_kernels, {value.device for value in inputs if isinstance(value, torch.Tensor)})):
        rewrite(graph, precompiler.note, compiled=True)
    return precompiler.before(torch_private.compile_with_inductor(graph, inputs, mode, options))
