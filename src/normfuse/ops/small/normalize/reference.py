"""The blend and normalization in plain PyTorch. Like the kernels, it computes half precision in float32."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from normfuse.ops.shared import checks
from normfuse.runtime.plans import accumulator


def result_dtype(a: Tensor, b: Tensor | None, gate: Tensor | None) -> torch.dtype:
    given = [tensor for tensor in (a, b, gate) if tensor is not None and tensor.is_floating_point()]
    # A 0-d tensor does not promote the others. On a GPU, autocast runs sums and norms in float32.
    dtype = functools.reduce(torch.promote_types, [t.dtype for t in given if t.dim()] or [t.dtype for t in given])
    return torch.float32 if dtype.itemsize == 2 and not a.is_cpu and checks.autocasts(a) else dtype


def blend(a: Tensor, b: Tensor | None = None, gate: Tensor | None = None) -> Tensor:
    return a if b is None or gate is None else gate * a + (1 - gate) * b


def blend_normalize(
    a: Tensor, b: Tensor | None, gate: Tensor | None, dim: Any, eps: float, clamp: bool, dtype: torch.dtype
) -> Tensor:
    wide = accumulator(dtype)
    v = blend(a.to(wide), None if b is None else b.to(wide), None if gate is None else gate.to(wide))
    if clamp:
        return F.normalize(v, 2.0, dim, eps).to(dtype)
    return (v / torch.sqrt((v * v).sum(dim, keepdim=True) + eps)).to(dtype)
