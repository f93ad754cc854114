"""Compiles a graph's kernels side by side before its first call, which would compile them one after another."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate, map_arg

from normfuse.graph.ir import conv
from normfuse.graph.ir.fusion import fusion_at
from normfuse.graph.passes.layout.concat import joins_channels
from normfuse.ops.layout import concat
from normfuse.ops.layout.convert import convert
from normfuse.ops.layout.weights import weights
from normfuse.ops.small.broadcast import broadcast
from normfuse.ops.small.max_pool import max_pool
from normfuse.ops.small.upsample.upsample import upsample
from normfuse.runtime import cuda_graphs, launch, progress
from normfuse.runtime.compat.autograd import backward_of
from normfuse.runtime.compat.fx import example_value
from normfuse.runtime.compat.inductor import load_inductor
from normfuse.runtime.compat.modes import size_hint, size_with, symbols_in

SERVED_BATCHES = range(2, 17)
LARGEST_BLANK = 128 << 20
"""In bytes. A batch size that may never come must not cost much memory."""
_OTHERS_WITH_KERNELS = (
    broadcast.average, broadcast.mean, broadcast.scale, convert.convert, max_pool, weights.prepare, upsample,
)  # fmt: skip


@dataclasses.dataclass(frozen=True)
class _Like:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    is_parameter: bool

    def new(self) -> Tensor:
        tensor = torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device).zero_()
        return (torch.nn.Parameter(tensor) if self.is_parameter else tensor).requires_grad_(self.requires_grad)


def precompiler(graphs: list[Graph]) -> Callable[[], None]:
    """A function whose first call runs each distinct operator on blank tensors, with its launches only compiled."""
    nodes = [node for graph in graphs for node in graph.nodes if _launches_kernels(node)]
    calls = dict.fromkeys(_described(node, size_of) for size_of in _sizings(nodes) for node in nodes)
    has_pieces = any("piece" in node.meta for graph in graphs for node in graph.nodes)

    def precompile() -> None:
        if len(calls) > 1:
            pending = list(calls)
            calls.clear()
            progress.log.info("compiling the kernels of %d distinct operators", len(pending))
            # The caller's hooks, a checkpoint's above all, must not see these tensors.
            with (
                progress.timed(),
                launch.only_compiling(),
                torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda t: t),
            ):
                for call in pending:
                    with contextlib.suppress(RuntimeError, ValueError, TypeError):  # The real call will raise it.
                        _run_blank(*call)
                cuda_graphs.release_cache()
                if has_pieces:
                    load_inductor()  # It takes seconds, in which the kernels go on compiling.

    return precompile


def _sizings(nodes: list[Node]) -> list[Callable[[Any], int]]:
    """Other batch sizes take other kernels, and a server must not stop to compile those."""
    examples = [example for node in nodes if isinstance(example := example_value(node), Tensor)]
    symbols = {symbol for example in examples for size in example.shape for symbol in symbols_in(size)}
    batched = [example for example in examples if example.dim() and symbols_in(example.shape[0])]
    serves = len(symbols) == 1 and min((size_hint(one.shape[0]) for one in batched), default=0) in SERVED_BATCHES
    if not serves or any(example.requires_grad for example in batched):  # A weight's does, even under `no_grad`.
        return [size_hint]

    def fits(size_of: Callable[[Any], int]) -> bool:
        return all(math.prod(map(size_of, one.shape)) * one.element_size() <= LARGEST_BLANK for one in batched)

    return [size_hint, *filter(fits, (functools.partial(size_with, value=batch) for batch in SERVED_BATCHES))]


def _launches_kernels(node: Node) -> bool:
    fusion = fusion_at(node)
    ours = not fusion.spec.norm.synchronized if fusion else node.target in _OTHERS_WITH_KERNELS
    ours = ours or bool((call := conv.read(node)) and call.method != "library")
    return ours and launch.is_compiled(example_value(node))


def _described(node: Node, size_of: Callable[[Any], int]) -> tuple[Any, ...]:
    def like(argument: Node) -> Any:
        example = example_value(argument)
        if not isinstance(example, Tensor):
            return 0.5  # A momentum, eps or slope that varies. No kernel depends on its value.
        shape, strides = (tuple(map(size_of, sizes)) for sizes in (example.shape, example.stride()))
        is_parameter = isinstance(example, torch.nn.Parameter)
        return _Like(shape, strides, example.dtype, example.device, example.requires_grad, is_parameter)

    used = tuple(map(_gradient_width, node.users if "is unpacked" in node.meta else [node]))
    target = weights.rehearse if node.target is weights.prepare else node.target
    return target, map_arg(node.args, like), example_value(node).requires_grad, used


def _gradient_width(result: Node) -> int | None:
    """The channels of the tensor of which its gradient is a slice: zero for a dense one, and None for no gradient."""
    if not result.users:
        return None
    first, *others = result.users
    return example_value(first).shape[1] if not others and joins_channels(first) else 0


def _blank_gradient(like: Tensor, width: int) -> Tensor:
    if not width:
        return torch.zeros_like(like)
    return concat.allocate(like, width, like.dtype).zero_()[:, : like.shape[1]]


def _run_blank(
    target: Callable[..., Any], arguments: tuple, differentiable: bool, used: tuple[int | None, ...]
) -> None:
    with torch.set_grad_enabled(differentiable):
        result = target(*map_aggregate(arguments, lambda value: value.new() if isinstance(value, _Like) else value))
    outputs = result if isinstance(result, tuple) else (result,)
    # Only our own nodes, and on this thread: autograd's thread would launch, and would tune the library's kernels.
    if backward := backward_of(node := outputs[0].grad_fn):
        with torch.no_grad():
            pairs = [(out, width) for out, width in zip(outputs, used, strict=True) if out.grad_fn is node]
            grads = [None if width is None else _blank_gradient(out, width) for out, width in pairs]
            backward(*grads)
            for shortcut in filter(None, (backward_of(other) for other, _ in node.next_functions)):
                shortcut(grads[0])
