"""How a tensor is stored."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from normfuse.ops.shared.memory import dense_strides


def strides_of(shape: Sequence[Any], channels_last: bool) -> tuple[Any, ...]:
    """Dense strides of any rank, with PyTorch's own for dimensions of size 1."""
    rank = len(shape)
    return dense_strides(shape, (rank, 0, *range(rank - 2, 0, -1)) if channels_last else range(rank, 0, -1))


def has_channels_last(tensor: Tensor) -> bool:
    return tensor.dim() > 1 and tensor.stride(1) == 1 and not tensor.is_contiguous()
