"""The norm in backward's prologue, in PyTorch, for the check at first use."""

from collections.abc import Callable

import torch
from torch import Tensor

from normfuse.ops import activations
from normfuse.ops.routes.check import moments
from normfuse.ops.routes.depthwise.convolution import Normalized
from normfuse.ops.shared.contract import noise
from normfuse.ops.shared.distance import pixels

_SLOPE = 0.2
_NEAR_KINK = 1e-3
"""Rounding may put a value this near a kink on either side, so it gets no gradient."""


def through_norm(activation: str | None, y: Tensor, grad: Tensor) -> tuple[Normalized, Callable[[torch.dtype], Tensor]]:
    """A `check.Prologue`. Its norm is made up, since the model's may have a scale of zero."""
    mean, variance = (one.float() for one in moments(y))
    # With a small eps, one constant channel's gradient would be so large as to hide all others.
    invstd = (variance + variance.mean() + 1e-5).rsqrt()
    gamma, beta = 4 * noise(mean, 10, 1), 4 * noise(mean, 11)
    table, count = torch.stack((mean, invstd, gamma * invstd, beta)), y.numel() // y.shape[1]

    def before_activation(rows: Tensor, grads: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """The normalized values, and the gradient of the norm's output."""
        normalized = (rows.to(dtype) - mean) * invstd
        z = (normalized * gamma + beta).requires_grad_()
        with torch.enable_grad():
            out = activations.reference(z, activation, _SLOPE)
        return normalized, torch.autograd.grad(out, z, grads.to(dtype))[0]

    sums = torch.zeros_like(table[:2], dtype=torch.float64)
    for rows, grads in pixels(y, grad):
        for kink in activations.ACTIVATIONS[activation].kinks if activation else ():
            grads.masked_fill_(((rows - mean) * table[2] + beta - kink).abs_() < _NEAR_KINK, 0)
        normalized, dz = before_activation(rows, grads, torch.float32)
        sums += torch.stack([terms.sum(0, dtype=torch.float64) for terms in (dz * normalized, dz)])
    dgamma, dbeta = (row.float() for row in sums)

    def own_gradient(dtype: torch.dtype) -> Tensor:
        dy, wide = torch.empty_like(y, dtype=dtype), torch.promote_types(dtype, torch.float32)
        for rows, grads, target in pixels(y, grad, dy):
            normalized, dz = before_activation(rows, grads, wide)
            target.copy_((dz - (dbeta + normalized * dgamma) / count) * table[2])
        return dy

    return Normalized(y, table, gamma, dgamma, dbeta, _SLOPE, activation), own_gradient
