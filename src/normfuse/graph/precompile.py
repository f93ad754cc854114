"""Compiles a graph's kernels side by side before its first call, which would compile them one after another."""

import contextlib
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node

from normfuse.graph.rewrite import NORMS
from normfuse.ops import broadcast
from normfuse.runtime import launch, torch_private
from normfuse.runtime.torch_private import example_value, size_hint

_OPERATORS = (*NORMS, broadcast.average, broadcast.scale)


class _Like(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    is_parameter: bool

    def new(self) -> Tensor:
        tensor = torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device).zero_()
        return (
            torch.nn.Parameter(tensor, self.requires_grad)
            if self.is_parameter
            else tensor.requires_grad_(self.requires_grad)
        )


class Precompiler:
    """Calls each distinct fused operator on blank tensors, forward and backward, with its launches only compiled."""

    def __init__(self) -> None:
        self._calls: dict[tuple[Any, ...], None] = {}

    def note(self, graph: Graph) -> None:
        for node in graph.nodes:
            if node.target in _OPERATORS and not node.kwargs and launch.is_compiled(example_value(node)):
                with contextlib.suppress(AttributeError):  # An argument is a symbolic number.
                    used = tuple(bool(user.users) for user in node.users if user.target is operator.getitem)
                    self._calls[node.target, _described(node.args), example_value(node).requires_grad, used] = None

    def before(self, run: Callable[..., Any]) -> Callable[..., Any]:
        calls = self._calls

        def first_precompiled(*arguments: Any) -> Any:
            if calls:
                pending = list(calls)
                calls.clear()
                # The caller's hooks, a checkpoint's above all, must not see these tensors.
                with launch.only_compiling(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda t: t):
                    for call in pending:
                        with contextlib.suppress(RuntimeError, ValueError, TypeError):  # The real call will say it.
                            _rehearse(*call)
            return run(*arguments)

        return first_precompiled if len(calls) > 1 else run


def _described(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple(map(_described, value))
    if not isinstance(value, Node):
        return value
    example = example_value(value)
    shape, strides = (tuple(map(size_hint, sizes)) for sizes in (example.shape, example.stride()))
    is_parameter = isinstance(example, torch.nn.Parameter)
    return _Like(shape, strides, example.dtype, example.device, example.requires_grad, is_parameter)


def _made(value: Any) -> Any:
    return value.new() if isinstance(value, _Like) else tuple(map(_made, value)) if isinstance(value, tuple) else value


def _rehearse(target: Callable[..., Any], arguments: tuple, differentiable: bool, used: tuple[bool, ...]) -> None:
    with torch.set_grad_enabled(differentiable):
        result = target(*_made(arguments))
    outputs = result if isinstance(result, tuple) else (result,)
    # Only our own nodes, and on this thread: autograd's thread would launch, and would tune the library's kernels.
    if backward := torch_private.backward_of(node := outputs[0].grad_fn):
        with torch.no_grad():
            grads = [
                torch.zeros_like(out) if given else None
                for out, given in zip(outputs, used if len(outputs) > 1 else [True], strict=True)
            ]
            backward(*grads)
            for shortcut in filter(None, (torch_private.backward_of(other) for other, _ in node.next_functions)):
                shortcut(grads[0])
