"""Operators that Inductor would leave to slow kernels of PyTorch's, in forms that it compiles."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

aten = torch.ops.aten


def bilinear_backward(
    grad: Tensor, output_size: Sequence[int], input_size: Sequence[int], align_corners: bool, *scales: float | None
) -> Tensor:
    """Each pixel gathers from those that it fed, rows first. PyTorch's kernel scatters with atomic adds."""
    result = grad.to(torch.promote_types(grad.dtype, torch.float32))
    for dim, scale in zip((2, 3), (*scales, None, None), strict=False):
        result = _gather(
            result, dim, input_size[dim], _step(input_size[dim], grad.shape[dim], align_corners, scale), align_corners
        )
    return result.to(grad.dtype)


def _step(inputs: int, outputs: int, align_corners: bool, scale: float | None) -> float:
    """The distance between two outputs, in inputs."""
    if align_corners:
        return (inputs - 1) / (outputs - 1) if outputs > 1 else 0.0
    return 1 / scale if scale else inputs / outputs


def _gather(grad: Tensor, dim: int, inputs: int, step: float, align_corners: bool) -> Tensor:
    outputs, shift = grad.shape[dim], 0.0 if align_corners else 0.5
    # An input feeds the outputs that lie less than one input away from it.
    width = min(math.ceil(2 / step) + 2, outputs) if step else outputs
    pixel = torch.arange(inputs, device=grad.device).unsqueeze(1)
    first = ((pixel.to(grad.dtype) - 1 + shift) / (step or 1) - shift).floor().long().clamp(0, outputs - width)
    fed = first + torch.arange(width, device=grad.device)
    source = (step * (fed.to(grad.dtype) + shift) - shift).clamp(0, inputs - 1)
    weight = (1 - (source - pixel).abs()).view(inputs, width, *[1] * (3 - dim))
    return torch.where(weight > 0, aten.index(grad, [None] * dim + [fed]) * weight, 0).sum(dim + 1)


def global_max_pool(x: Tensor, output_size: Sequence[int]) -> Any:
    if math.prod(output_size) > 1:
        return NotImplemented
    return tuple(result[..., None, None] for result in x.flatten(-2).max(-1))


def global_max_pool_backward(grad: Tensor, x: Tensor, indices: Tensor) -> Any:
    if math.prod(grad.shape[-2:]) > 1:
        return NotImplemented
    places = torch.arange(math.prod(x.shape[-2:]), device=grad.device).view(x.shape[-2:])
    return torch.where(places == indices, grad, 0)


DECOMPOSITIONS: dict[Any, Any] = {
    aten.upsample_bilinear2d_backward.default: bilinear_backward,
    aten.adaptive_max_pool2d.default: global_max_pool,
    aten.adaptive_max_pool2d_backward.default: global_max_pool_backward,
}


def is_irregular(node: Node) -> bool:
    """Whether it upsamples by a factor that is not whole, in a way for which Inductor may read other pixels."""
    if "upsample_" not in str(node.target) or "backward" in str(node.target):
        return False
    source: Any = node.args[0]
    sizes = list(zip(node.meta["val"].shape[2:], source.meta["val"].shape[2:], strict=True))
    scales: Any = node.args[2:]
    if "bilinear" in str(node.target):  # PyTorch copies a side that keeps its size, whatever the factor.
        return any(new == old and scale not in (None, 1) for (new, old), scale in zip(sizes, scales[1:], strict=False))
    whole = all(scale is None or scale % 1 == 0 for scale in scales)
    return not whole or any(outputs % inputs for outputs, inputs in sizes)
