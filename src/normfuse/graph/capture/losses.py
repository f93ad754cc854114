"""Finds the large elementwise losses that a `forward` calls while it runs as plain Python, such as a detector's."""

import collections
import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.fx import Graph

from normfuse.graph.ir import effects
from normfuse.graph.replay import eligibility
from normfuse.runtime.compat import dynamo
from normfuse.runtime.compat.autograd import has_saved_tensor_hooks
from normfuse.runtime.compat.fx import example_value
from normfuse.runtime.compat.modes import is_traced, observed
from normfuse.runtime.compat.modules import is_initialized

FEWEST_BYTES = 8 << 20
"""Of an argument that needs a gradient. No piece on a smaller one repays its compilation."""
MOST_TRACES = 24
MOST_EACH = 4
"""Graphs for one function. They count against the limit of a torch.compile of that function too."""


class Losses:
    """One call's functions are searched. Later calls look only into those that lead to a loss."""

    def __init__(self) -> None:
        self._tried: dict[Any, bool] = {}
        """Whether each function that was traced has pieces."""
        self._latest: Any = None
        self._callers: set[dynamo.Place] = set()
        self._traces: collections.Counter[Any] = collections.Counter()

    def how_to_trace(self, place: dynamo.Place, variables: Mapping[str, Any], searches: bool) -> Any:
        function = place, type(variables.get("self"))
        may_trace = (
            self._tried.get(function, searches) and place[1] != "__init__" and self._traces[function] < MOST_EACH
        )
        if may_trace and self._traces.total() < MOST_TRACES and _suits(list(variables.values())):
            self._traces[function] += 1
            self._latest = function
            return dynamo.Trace(in_pieces=False)
        return dynamo.PASS if searches or place in self._callers else dynamo.PLAIN

    def was_traced(self, has_pieces: bool) -> Any:
        self._tried[self._latest] = has_pieces
        if not has_pieces:
            return dynamo.PASS
        frame = inspect.currentframe()
        while frame := frame and frame.f_back:
            self._callers.add((frame.f_code.co_filename, frame.f_code.co_name))
        return None


def must_run_as_written() -> bool:
    """A checkpoint inside the region recomputes where nothing is captured, and a transform needs each operator."""
    return has_saved_tensor_hooks() or is_traced() or observed()


def is_only_arithmetic(graph: Graph) -> bool:
    """A graph has no `except`, so no operator may raise for its values. And layers are better left to their regions."""
    for node in graph.nodes:
        is_parameter = node.op == "placeholder" and isinstance(example_value(node), nn.Parameter)
        if is_parameter or (effects.is_call(node) and node.all_input_nodes and not eligibility.is_safe(node)):
            return False
    return True


def _suits(arguments: list[Any]) -> bool:
    """A layer with parameters is no loss, and could take long to trace."""
    if not torch.is_grad_enabled() or must_run_as_written():
        return False
    tensors = [value for value in arguments if type(value) is torch.Tensor and value.layout == torch.strided]
    if not any(tensor.requires_grad and tensor.numel() * tensor.itemsize >= FEWEST_BYTES for tensor in tensors):
        return False
    modules = [value for value in arguments if isinstance(value, nn.Module)]
    return all(is_initialized(module) and next(module.parameters(), None) is None for module in modules)
