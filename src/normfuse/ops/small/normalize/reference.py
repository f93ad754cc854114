"""The blend and normalization in plain PyTorch. Like the kernels, it computes half precision in float32."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from normfuse.runtime.plans import accumulator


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
