"""Strides, and tile arithmetic."""

from collections.abc import Sequence

import torch
from torch import Tensor


def cdiv(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def ceil_power_of_2(value: int) -> int:
    return 1 << max(value - 1, 0).bit_length()


def floor_power_of_2(value: int) -> int:
    return 1 << (max(value, 1).bit_length() - 1)


def dense_strides(shape: Sequence[int], like: Sequence[int]) -> tuple[int, ...]:
    """Strides without gaps or overlap that order the dimensions as the strides `like` do."""
    strides, size = [0] * len(shape), 1
    for dim in sorted(reversed(range(len(shape))), key=lambda dim: like[dim]):
        strides[dim] = size
        size *= shape[dim]
    return tuple(strides)


def same_places(shape: Sequence[int], strides: Sequence[int], others: Sequence[int]) -> bool:
    """Whether two sets of strides put every element in the same place."""
    return all(size == 1 or one == other for size, one, other in zip(shape, strides, others, strict=True))


def is_dense(tensor: Tensor) -> bool:
    return same_places(tensor.shape, tensor.stride(), dense_strides(tensor.shape, tensor.stride()))


def conform(tensor: Tensor, strides: tuple[int, ...]) -> Tensor:
    """`tensor` if a kernel can read it with these dense strides, or else a copy that it can."""
    actual = tensor.stride()
    if (actual == strides or same_places(tensor.shape, actual, strides)) and not tensor.is_neg():
        return tensor
    return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=tensor.device).copy_(tensor)
