"""Reads a linear layer or a convolution as a product of rows, or says why the kernels cannot."""

import math
from typing import Any

import torch
from torch import Tensor

from normfuse.ops.product.problem import Geometry, Maybe, Problem
from normfuse.ops.shared.memory import dense_strides, is_dense, walk
from normfuse.runtime import backend, torch_private
from normfuse.runtime.profiles import Unsupported


def is_pointwise(matrix: Tensor, geometry: Any) -> bool:
    """Whether this is a linear layer, or a 1x1 convolution of a rank that has a channels-last format."""
    if geometry is None:
        return matrix.dim() == 2
    _, padding, _, groups = geometry
    unpadded = padding in ("valid", 0) or (isinstance(padding, tuple | list) and not any(padding))
    return matrix.dim() in (4, 5) and all(size == 1 for size in matrix.shape[2:]) and unpadded and groups == 1


def describe(
    x: Tensor,
    matrix: Tensor,
    offset: Maybe,
    geometry: Any,
    autocast: torch.dtype | None,
    training: bool,
    activation: str | None,
    residual: bool,
    differentiable: bool,
) -> Problem:
    profile, dtype = backend.kernel_profile(x.device), autocast or x.dtype
    factors = [tensor for tensor in (x, matrix, offset) if tensor is not None]
    allowed = backend.FLOATS[:3] if autocast else (dtype,)
    if not profile.fused_products or dtype == torch.float64 or any(t.dtype not in allowed for t in factors):
        raise Unsupported("the device or the dtypes do not suit")
    if not is_pointwise(matrix, geometry) or x.dim() != matrix.dim() or x.shape[1] != matrix.shape[1]:
        raise Unsupported("it is not a product of rows")
    (n, k), spatial = matrix.shape[:2], x.dim() - 2
    if offset is not None and offset.shape != (n,):
        raise Unsupported("the bias has another shape")
    # With one channel, the strides do not tell the format.
    if not (x.numel() and n and x.movedim(1, -1).is_contiguous() and is_dense(matrix)) or (spatial and k == 1):
        raise Unsupported("the input is not dense with its channels last")
    steps = _per_dimension(geometry[0], spatial) if spatial else ()
    if spatial:
        _per_dimension(geometry[1] if geometry[1] != "valid" else 0, spatial, least=0)
        _per_dimension(geometry[2], spatial)
    read = x.detach()[(slice(None), slice(None), *(slice(None, None, step) for step in steps))]
    shape, places = (x.shape[0], n, *read.shape[2:]), walk(read, [*range(x.dim() - 1, 1, -1), 0])
    if profile.needs_int64(max(x.numel(), math.prod(shape))):
        raise Unsupported("the product kernels use 32-bit offsets")
    order = (x.dim(), 0, *range(spatial, 0, -1))
    if spatial and not any(map(torch_private.suggests_channels_last, (x, matrix))):
        if math.prod(shape[2:]) > 1:
            raise Unsupported("the convolution's output would be contiguous")
        order = tuple(range(x.dim(), 0, -1))
    return Problem(
        profile, x.device, dtype, geometry and Geometry(*geometry), math.prod(shape) // n, k, n,
        walk=tuple(value if index % 2 else value // k for index, value in enumerate(places)),
        input_rows=x.numel() // k, input_strides=x.stride(), matrix_strides=matrix.stride(), matrix_dtype=matrix.dtype,
        shape=shape, strides=dense_strides(shape, order),
        training=bool(training), activation=activation, residual=residual, differentiable=differentiable,
    )  # fmt: skip


def _per_dimension(value: Any, count: int, least: int = 1) -> tuple[int, ...]:
    values = tuple(value) if isinstance(value, tuple | list) else (value,)
    if len(values) not in (1, count) or any(type(one) is not int or one < least for one in values):
        raise Unsupported(f"{value!r} is not an integer for each dimension")
    return values * (count // len(values))
