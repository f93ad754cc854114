"""Strides, and tile arithmetic."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

VECTOR = 8
"""The channels of a slice that kernels address in place are a multiple of this."""


def cdiv(numerator: int, denominator: int) -> int:
    return (numerator + denominator - 1) // denominator


def ceil_power_of_2(value: int) -> int:
    return 1 << max(value - 1, 0).bit_length()


def floor_power_of_2(value: int) -> int:
    return 1 << (max(value, 1).bit_length() - 1)


def memory_order(strides: Sequence[int]) -> list[int]:
    """The dimensions, innermost first."""
    return sorted(reversed(range(len(strides))), key=lambda dim: strides[dim])


def dense_strides(shape: Sequence[int], like: Sequence[int]) -> tuple[int, ...]:
    """Strides without gaps or overlap that order the dimensions as the strides `like` do."""
    strides, size = [0] * len(shape), 1
    for dim in memory_order(like):
        strides[dim] = size
        size *= shape[dim]
    return tuple(strides)


def same_places(shape: Sequence[int], strides: Sequence[int], others: Sequence[int]) -> bool:
    """Whether two sets of strides put every element in the same place."""
    return all(size == 1 or one == other for size, one, other in zip(shape, strides, others, strict=True))


def is_dense(tensor: Tensor) -> bool:
    return same_places(tensor.shape, tensor.stride(), dense_strides(tensor.shape, tensor.stride()))


def row_pitch(tensor: Tensor, strides: Sequence[int]) -> int:
    """The width of a tensor of which this is a slice of channels, in whole vectors; zero if it is none.

    `strides` are dense ones for the slice. Both must have the channels innermost, and the rest in the same order.
    """
    channels = tensor.shape[1]
    if channels % VECTOR or tensor.stride(1) != 1 or strides[1] != 1 or tensor.is_neg():
        return 0
    others = [dim for dim, size in enumerate(tensor.shape) if dim != 1 and size > 1]
    pitch = min(map(tensor.stride, others), default=0)
    alike = all(tensor.stride(dim) * channels == strides[dim] * pitch for dim in others)
    return pitch if alike and pitch > channels and pitch % VECTOR == 0 else 0


def extent(tensor: Tensor) -> int:
    """One more than the largest offset of an element."""
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def index_map(tensor: Tensor, dims: Sequence[int]) -> tuple[int, ...]:
    """How a flat index over `dims`, innermost first, finds an element: stride, size, stride, size, ..., stride.

    Dimensions that continue each other are merged, so a dense tensor gives (1,) and one value broadcast gives (0,).
    """
    steps: list[int] = []
    for size, stride in ((tensor.shape[dim], tensor.stride(dim)) for dim in dims if tensor.shape[dim] > 1):
        if steps and steps[-2] * steps[-1] == stride:
            steps[-1] *= size
        else:
            steps += [stride, size]
    return tuple(steps[:-1]) or (0,)


def miniature(tensor: Tensor, device: torch.device | str = "cpu") -> Tensor:
    """Zeros with sizes of at most 2, laid out as `tensor` is. PyTorch formats its results alike for the two."""
    shape, gap = [2 if size > 1 else size for size in tensor.shape], 1 if is_dense(tensor) else 2
    dims = list(zip(shape, tensor.stride(), strict=True))
    # Equal strides stay equal: where operands broadcast, even those of dimensions of size 1 have a say.
    strides = [gap * math.prod(size for size, other in dims if other < own) if own else 0 for _, own in dims]
    return torch.zeros(gap << tensor.dim(), dtype=tensor.dtype, device=device).as_strided(shape, strides)


def result_strides(shape: Sequence[int], operator: Callable[..., Tensor], *tensors: Tensor) -> tuple[int, ...]:
    """The strides that PyTorch gives the result of an elementwise `operator` on these tensors."""
    is_plain = not all(type(size) is int for size in shape) or all(tensor.shape == shape for tensor in tensors)
    if is_plain and all(tensor.is_contiguous() for tensor in tensors):
        return dense_strides(shape, range(len(shape), 0, -1))
    return dense_strides(shape, operator(*map(miniature, tensors)).stride())


def conform(tensor: Tensor, strides: tuple[int, ...]) -> Tensor:
    """`tensor` if a kernel can read it with these dense strides, or else a copy that it can."""
    actual = tensor.stride()
    if (actual == strides or same_places(tensor.shape, actual, strides)) and not tensor.is_neg():
        return tensor
    return copy_into(torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=tensor.device), tensor)


def copy_into(target: Tensor, source: Tensor) -> Tensor:
    """For one shape and dtype. PyTorch copies around gaps element by element, so it gets elements of 16 bytes."""
    if not (_has_wide_rows(source) and _has_wide_rows(target)):
        return target.copy_(source)
    target.movedim(1, -1).view(torch.complex128).copy_(source.movedim(1, -1).view(torch.complex128))
    return target


def _has_wide_rows(tensor: Tensor) -> bool:
    """Whether it is large and channels-last, and all its rows are aligned."""
    if type(tensor) is not Tensor or tensor.nbytes < 1 << 20 or (tensor.requires_grad and torch.is_grad_enabled()):
        return False
    if tensor.dim() < 2 or tensor.stride(1) != 1 or tensor.is_neg() or tensor.device.type not in ("cuda", "cpu"):
        return False
    steps = (tensor.shape[1], tensor.storage_offset(), tensor.stride(0), *tensor.stride()[2:])
    return math.gcd(16, tensor.data_ptr(), *(step * tensor.element_size() for step in steps)) == 16
