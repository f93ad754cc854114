"""Finds what stands next to a fused batch norm and that PyTorch runs slowly: a stem, a bias, a broadcast."""

from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from normfuse.graph import effects
from normfuse.graph.match_product import can_wait, read_product
from normfuse.ops.product import stem
from normfuse.runtime.torch_private import example_value, is_plain

_MEAN, _MUL = effects.targets("mean"), effects.targets("mul")
_BIASED = {stem.convolve} | effects.targets(
    "linear conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d"
)


def match_stem(node: Node) -> tuple[Any, ...] | None:
    """The arguments of `stem.convolve`, for a convolution that it might speed up."""
    found = read_product(node) if node.target is F.conv2d else None
    if found is None or len(node.users) != 1:
        return None
    stride, padding, dilation, groups = (set(v) if isinstance(v, tuple) else {v} for v in found.geometry)
    x, padded = example_value(found.x), padding.pop()
    if (stride, dilation, groups, padding) != ({2}, {1}, {1}, set()) or type(padded) is not int or x.requires_grad:
        return None
    if x.dim() != 4 or not statically_known_true(x.shape[1] <= 4) or example_value(node).element_size() != 2:
        return None
    return found.x, found.matrix, found.offset, padded


def match_offset(node: Node, norm: Node) -> Node | None:
    """The bias that `node` adds to each channel, if only the batch norm `norm` sees the sum."""
    if node.op != "call_function" or node.target not in _BIASED or len(node.args) < 3:
        return None
    if list(node.users) != [norm] or norm.args.count(node) > 1 or not all(map(effects.is_tensor, node.args[:3])):
        return None
    x, weight, offset = map(example_value, node.args[:3])  # type: ignore[arg-type]
    if x.dim() != weight.dim() or not effects.may_be_equal(offset.shape, example_value(node).shape[1:2]):
        return None
    plain = all(map(is_plain, (x, weight, offset)))
    return node.args[2] if plain and can_wait(node, norm, node.args[2:3]) else None  # type: ignore[return-value]


def is_channels_last(node: Node) -> bool:
    value = example_value(node)
    return isinstance(value, torch.Tensor) and value.dim() == 4 and statically_known_true(value.stride(1) == 1)


def match_average(node: Node, images: Node) -> str | None:
    """The `kind` of `broadcast.average`, if `node` takes the mean of `images` over their pixels."""

    def pool(input: Any, output_size: Any) -> str | None:
        return "pool" if output_size in (1, (1, 1), [1, 1]) else None

    def mean(input: Any, dim: Any = None, keepdim: Any = False, **others: Any) -> str | None:
        over_pixels = isinstance(dim, tuple | list) and sorted(one % 4 for one in dim) == [2, 3]
        return None if others or not over_pixels else "kept" if keepdim else "flat"

    if node.all_input_nodes != [images] or not effects.is_call(node):
        return None
    read: Any = pool if node.target is F.adaptive_avg_pool2d else mean if node.target in _MEAN else None
    return read and read(*node.args, **node.kwargs)


def match_factor(node: Node, images: Node) -> Node | None:
    """What `node` multiplies `images` by, if that is the same for all of an image's pixels."""
    if not effects.is_call(node) or node.target not in _MUL or len(node.args) != 2 or node.kwargs:
        return None
    factor: Any = node.args[node.args[0] is images]
    if not effects.is_tensor(factor) or not is_channels_last(node) or not effects.same_shape(node, images):
        return None
    value = example_value(factor)
    flat = value.dim() == 4 and all(statically_known_true(size == 1) for size in value.shape[2:])
    return factor if flat and factor is not images and value.dtype == example_value(images).dtype else None
