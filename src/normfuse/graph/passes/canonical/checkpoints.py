"""Activation checkpointing in a captured graph."""

from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.utils.checkpoint import checkpoint

from normfuse.runtime import cuda_graphs
from normfuse.runtime.compat.fx import (
    example_value,
    forward_of,
    has_checkpoint_context,
    is_buffer,
    is_checkpoint,
    is_higher_order,
)


class LeaveAlone(Exception):
    """This graph would not behave as the code it was captured from. The message says why."""


def bodies(module: GraphModule, compiled: bool) -> list[Any]:
    """The checkpointed parts. Dynamo's operator only marks them for a compiler, so with none it is replaced."""
    found: list[Any] = []
    for node in module.graph.nodes:
        if is_checkpoint(node.target):
            attribute, *values = node.args
            found.append(module.get_submodule(attribute.target))
            if not compiled:
                if has_checkpoint_context(found[-1]):
                    raise LeaveAlone("its caller uses checkpoint with a context_fn")
                node.target, node.args = checkpointed, (attribute, tuple(map(_is_state, values)), *values)
                node.meta["recomputes"] = found[-1].graph
                node.meta.pop("example_value", None)  # With no value it is a barrier, as the operator was.
        elif not compiled and is_higher_order(node.target):
            raise LeaveAlone(f"its caller uses {node.target}, whose captured form may differ from the original")
    return found


def _is_state(value: Any) -> bool:
    if not isinstance(value, Node) or value.op != "placeholder":
        return False
    return isinstance(example_value(value), torch.nn.Parameter) or is_buffer(value)


def checkpointed(body: GraphModule, closed: tuple[bool, ...], *values: Any, **options: Any) -> Any:
    """`checkpoint`, with parameters and buffers passed by closure as they are in a module, and so not saved."""
    state = [value if is_state else None for value, is_state in zip(values, closed, strict=True)]

    forward = forward_of(body)
    if cuda_graphs.current_capture():  # Only a part that draws no numbers is recorded.
        options["preserve_rng_state"] = False

    def run(*inputs: Any) -> Any:
        rest = iter(inputs)
        return forward(*(value if is_state else next(rest) for value, is_state in zip(state, closed, strict=True)))

    return checkpoint(run, *(value for value, is_state in zip(values, closed, strict=True) if not is_state), **options)
