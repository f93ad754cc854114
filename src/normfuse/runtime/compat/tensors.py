"""Tensors' version counters, memory and formats."""

import functools
import operator
from collections.abc import Callable, Sequence

import torch

from normfuse.runtime.compat.modes import without_dispatch_modes
from normfuse.runtime.compat.names import find

tree_leaves, tree_map_only = (find(f"utils._pytree.{name}", None) for name in ("tree_leaves", "tree_map_only"))
_suggested_format = find("_prims_common.suggest_memory_format", lambda tensor: torch.contiguous_format)
leaky_relu = find("_C._nn.leaky_relu", torch.nn.functional.leaky_relu)
pad = find("_C._nn.pad", torch.nn.functional.pad)
"""What Dynamo records for `F.pad`."""
_TensorGuards = find("_C._dynamo.guards.TensorGuards", None)
reinterpret, assert_strides, empty_on_cuda = (
    find(f"_C._dynamo.guards.{name}", None)
    for name in ("_reinterpret_tensor", "assert_size_stride", "_empty_strided_cuda")
)
"""What Inductor's code calls in the place of `as_strided`, of a check and of `empty_strided`."""
_is_zeros = find("Tensor._is_zerotensor", lambda tensor: False)
_storage_at = find("_C._construct_storage_from_data_pointer", None)
multiply_each = find("_foreach_mul", lambda tensors, factor: [tensor * factor for tensor in tensors])
version: Callable[[torch.Tensor], int] = operator.attrgetter("_version")
"""How often a tensor has been written to in place."""


def borrow(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor on the same memory that does not keep it allocated, and has a version counter of its own."""
    reach = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)) + 1
    storage = _storage_at(tensor.data_ptr(), tensor.device, reach * tensor.element_size() if tensor.numel() else 0)
    return torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(storage, 0, tensor.shape, tensor.stride())


def tensor_guard(tensors: Sequence[torch.Tensor]) -> Callable[..., bool] | None:
    """One C++ call that says whether other tensors have these types, dtypes, devices, shapes, strides and flags."""
    plain = all(
        type(t) in (torch.Tensor, torch.nn.Parameter) and t.layout == torch.strided and not t.is_nested for t in tensors
    )
    if _TensorGuards is None or not plain or len(set(map(id, tensors))) < len(tensors):  # It refuses repeats.
        return None
    sizes, strides = [list(t.shape) for t in tensors], [list(t.stride()) for t in tensors]
    return _TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


def has_plain_memory(tensor: torch.Tensor) -> bool:
    """Whether its storage, shape and strides say all about its values."""
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return is_plain and not (tensor.is_nested or tensor.is_neg() or tensor.is_conj() or _is_zeros(tensor))


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


def is_view(tensor: torch.Tensor) -> bool:
    return getattr(tensor, "_base", tensor) is not None


@functools.cache
def group_norm_keeps_format(device: torch.device) -> bool:
    """Whether its result is channels-last for such an input. On a GPU it is in torch 2.16, and is not in 2.11."""
    with without_dispatch_modes():
        x = torch.empty(1, 2, 2, 2, dtype=torch.float32, device=device, memory_format=torch.channels_last)
        return not torch.nn.functional.group_norm(x, 1).is_contiguous()


def suggests_channels_last(tensor: torch.Tensor) -> bool:
    """Whether a convolution takes `tensor` for channels-last. Dimensions of size 1 have a say in that."""
    return _suggested_format(tensor) != torch.contiguous_format
