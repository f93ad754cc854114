"""Reads the layouts of a graph's example values, and gives new nodes theirs. Nothing here adds a guard."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from normfuse.graph.ir import effects
from normfuse.ops.layout.convert.convert import convert
from normfuse.ops.layout.form import strides_of
from normfuse.runtime.backend import FLOATS
from normfuse.runtime.compat.fx import example_value, is_plain, set_example_value
from normfuse.runtime.compat.modes import size_hint

LARGEST = 1 << 30
"""Some of PyTorch's channels-last kernels refuse 2^31 elements."""


def shape(node: Node) -> tuple[int, ...]:
    return tuple(map(size_hint, example_value(node).shape))


def strides(node: Node) -> tuple[int, ...]:
    return tuple(map(size_hint, example_value(node).stride()))


def numel(node: Node) -> int:
    return math.prod(shape(node))


def is_floating(value: Any) -> bool:
    return effects.is_tensor(value) and is_plain(example_value(value)) and example_value(value).dtype in FLOATS


def is_in_order(value: Any) -> bool:
    """Whether this is a batch of signals, images or volumes that lies in memory in the order of its dimensions."""
    if not (is_floating(value) and 3 <= len(shape(value)) <= 5 and 0 < numel(value) < LARGEST):
        return False
    steps = [step for size, step in zip(shape(value), strides(value), strict=True) if size > 1]
    return 0 not in steps and steps == sorted(steps, reverse=True)


def is_contiguous(value: Any) -> bool:
    """Down to the strides of dimensions of size 1."""
    return is_in_order(value) and strides(value) == strides_of(shape(value), False)


def has_channels_inside(node: Node) -> bool:
    """Whether an operator might take this tensor for channels-last."""
    if not effects.is_tensor(node) or example_value(node).layout != torch.strided or len(shape(node)) not in (4, 5):
        return False
    steps = strides(node)
    return 0 < steps[1] <= min(filter(None, steps[2:]), default=0) and steps[1] < max(steps[2:])


def has_two_layouts(sizes: Sequence[int]) -> bool:
    return sizes[1] > 1 and math.prod(sizes[2:]) > 1


def restyle(node: Node, like: Tensor, channels_last: bool | None, dtype: Any = None, sizes: Any = None) -> None:
    """Gives `node` an example value like `like`. With `channels_last` None it keeps the strides."""
    sizes = like.shape if sizes is None else sizes
    steps = like.stride() if channels_last is None else strides_of(sizes, channels_last)
    value = like.detach().new_empty_strided(sizes, steps, dtype=dtype or like.dtype)
    set_example_value(node, value.requires_grad_(like.requires_grad))


def run_again(node: Node) -> None:
    """Computes a view's example value from its base's new one."""
    arguments: Any = map_arg(node.args, example_value)
    function: Any = getattr(Tensor, node.target) if isinstance(node.target, str) else node.target
    set_example_value(node, function(*arguments, **map_arg(node.kwargs, example_value)))  # type: ignore[arg-type]


def converted(source: Node, before: Node, channels_last: bool, dtype: Any = None, channels: int | None = None) -> Node:
    """With no `dtype` it keeps the one that it is given at run time."""
    like = example_value(source)
    with source.graph.inserting_before(before):
        node = source.graph.call_function(convert, (source, channels_last, dtype, channels))
    restyle(node, like, channels_last, dtype, channels and (like.shape[0], channels, *like.shape[2:]))
    return node
