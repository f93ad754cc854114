"""A product's bias before a training batch norm, which takes it away again. Only `fuse` calls these.

The library would add it in a pass of its own, and sum its gradient in another. But it only moves the running mean.
"""

from typing import Any

import torch
from torch import Tensor

from normfuse.runtime import compiler, torch_private


class Linked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, offset: Tensor) -> Tensor:
        ctx.offset = offset.shape, offset.dtype
        return y.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        shape, dtype = ctx.offset
        return grad, torch.zeros(shape, dtype=dtype, device=grad.device)


_linked = torch_private.direct_apply(Linked)


def _must_add() -> bool:
    """A checkpoint's recomputation may stop between the batch norm and `move_mean`."""
    return torch_private.has_saved_tensor_hooks() or (
        torch_private.transformed() and not torch_private.recording_for_compiler()
    )


def link(y: Tensor, offset: Tensor) -> Tensor:
    """`y` in the place of `y + offset`. The offset gets its exact gradient, which is zero."""
    if _must_add():
        return y + offset.to(y.dtype).view(-1, *[1] * (y.dim() - 2))
    return _linked(y, offset) if offset.requires_grad and torch.is_grad_enabled() else y


def move_mean(running_mean: Tensor, offset: Tensor, momentum: float, y: Tensor) -> None:
    """Adds what the batch norm of `y` has missed, rounded as autocast would have rounded it."""
    if y.numel() and not _must_add():
        target = running_mean if compiler.is_for_compiler() else running_mean.data
        target.add_(offset.detach().to(y.dtype), alpha=momentum)
