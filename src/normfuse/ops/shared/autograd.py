"""Backward passes that no kernel runs: second derivatives, from an operator's reference, and those with no gradient."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def reference_gradients(
    reference: Callable[..., Tensor], inputs: Sequence[Tensor | None], needed: Sequence[bool], grad: Tensor
) -> list[Any]:
    """The gradients of `reference(*inputs)` for the inputs that need one, and None for the others."""
    if not any(needed):
        return [None] * len(needed)
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast(grad.device.type, enabled=False):
        # Aliases keep apart inputs that are one tensor, or that were computed from each other.
        aliases = [None if tensor is None else tensor.view_as(tensor) for tensor in inputs]
        needs_grad = [alias for alias, need in zip(aliases, needed, strict=True) if need and alias is not None]
        found = iter(torch.autograd.grad(reference(*aliases), needs_grad, grad, create_graph=create_graph))
    return [next(found) if need else None for need in needed]


def no_gradients(ctx: Any) -> tuple[None, ...]:
    """For an incoming gradient of None, as behind a backward hook. Zeros would make an optimizer take a step."""
    return (None,) * len(ctx.needs_input_grad)


def unpack_bits(packed: Tensor, group: int, shape: Sequence[int], strides: Sequence[int]) -> Tensor:
    """The boolean tensor that a kernel packed, `group` elements to a byte."""
    bits = packed[:, None] >> torch.arange(group, dtype=torch.uint8, device=packed.device)
    return (bits & 1).bool().as_strided(shape, strides)
