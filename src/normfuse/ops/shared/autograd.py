"""Differentiable gradients from an operator's PyTorch twin, for second derivatives and batched gradients."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def twin_gradients(
    twin: Callable[..., Tensor], inputs: Sequence[Tensor | None], needed: Sequence[bool], grad: Tensor
) -> list[Tensor | None]:
    """The gradients of `twin(*inputs)` for the inputs that need one, and None for the others."""
    if not any(needed):
        return [None] * len(needed)
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast(grad.device.type, enabled=False):
        # Aliases keep apart inputs that are one tensor, or that were computed from each other.
        aliases = [None if tensor is None else tensor.view_as(tensor) for tensor in inputs]
        wanted = [alias for alias, need in zip(aliases, needed, strict=True) if need and alias is not None]
        found = iter(torch.autograd.grad(twin(*aliases), wanted, grad, create_graph=create_graph))
    return [next(found) if need else None for need in needed]


def unpack_bits(packed: Tensor, group: int, shape: Sequence[int], strides: Sequence[int]) -> Tensor:
    """The boolean tensor that a kernel packed, `group` elements to a byte."""
    bits = packed[:, None] >> torch.arange(group, dtype=torch.uint8, device=packed.device)
    return (bits & 1).bool().as_strided(shape, strides)
