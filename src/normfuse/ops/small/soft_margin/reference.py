"""The soft margin loss in plain PyTorch, as stable as the kernels."""

import torch
from torch import Tensor

from normfuse.ops.shared import checks
from normfuse.runtime.plans import accumulator


def result_dtype(x: Tensor) -> torch.dtype:
    return torch.float32 if x.element_size() == 2 and checks.autocasts(x) else x.dtype


def soft_margin_loss(x: Tensor, target: Tensor, reduction: str, dtype: torch.dtype) -> Tensor:
    x, target = x.to(accumulator(dtype)), target.to(accumulator(dtype))
    margin = x * target
    # Selecting with `where`, unlike abs and clamp, gives the right derivatives at a margin of 0.
    wrong = margin < 0
    share = 1 / max(x.numel(), 1) if reduction == "mean" else 1
    hinge = torch.where(wrong, x * -share * target, 0)
    tail = torch.log1p(torch.exp(torch.where(wrong, margin, -margin)))
    if reduction == "none":
        return (hinge + tail).to(dtype)
    return (hinge.sum() + (tail.mean() if reduction == "mean" else tail.sum())).to(dtype)
