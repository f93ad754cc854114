"""Finds the large elementwise losses that a `forward` calls while it runs as plain Python, such as a detector's."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from normfuse.runtime.compat import dynamo
from normfuse.runtime.compat.autograd import has_saved_tensor_hooks

FEWEST_BYTES = 8 << 20
"""Of an argument that needs a gradient. No piece on a smaller one repays its compilation."""
MOST_TRACES = 16


class Losses:
    """One call's functions are searched. Later calls look only into those that lead to a loss."""

    def __init__(self) -> None:
        self._tried: dict[Any, bool] = {}
        """Whether each function that was traced has pieces."""
        self._latest: Any = None
        self._callers: set[dynamo.Place] = set()
        self._traces = 0

    def how_to_trace(self, place: dynamo.Place, variables: Mapping[str, Any], searches: bool) -> Any:
        function = place, type(variables.get("self"))
        if self._tried.get(function, searches) and self._traces < MOST_TRACES and _suits(list(variables.values())):
            self._traces, self._latest = self._traces + 1, function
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


def _suits(arguments: list[Any]) -> bool:
    """A layer with parameters is no loss, and could take long to trace."""
    if not torch.is_grad_enabled() or has_saved_tensor_hooks():
        return False
    tensors = [value for value in arguments if type(value) is torch.Tensor and value.layout == torch.strided]
    if not any(tensor.requires_grad and tensor.numel() * tensor.itemsize >= FEWEST_BYTES for tensor in tensors):
        return False
    return not any(isinstance(value, nn.Module) and any(True for _ in value.parameters()) for value in arguments)
