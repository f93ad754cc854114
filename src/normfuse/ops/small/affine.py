"""Folds what is the same for all of a sample's positions into a norm's parameters. Only `fuse` calls these."""

import torch
from torch import Tensor


def _as_rows(value: Tensor, rank: int, by_sample: bool, dtype: torch.dtype) -> Tensor:
    """(N, C) or (C,), where C may be 1, for a value that broadcasts against a tensor of this rank."""
    sizes = (1,) * (rank - value.dim()) + tuple(value.shape)
    return value.reshape(sizes[:2] if by_sample else sizes[1:2]).to(dtype)


def fold(
    weight: Tensor | None, bias: Tensor | None, value: Tensor, adds: bool, form: tuple[int, bool, torch.dtype, int]
) -> tuple[Tensor, Tensor]:
    """The weight and bias of a norm whose result is then multiplied by `value`, or has it added.

    `form` is the result's rank, whether `value` differs between samples, the parameters' dtype, and the channels.
    """
    rows = _as_rows(value, *form[:3])
    weight = rows.new_ones(form[3]) if weight is None else weight.to(rows.dtype)
    bias = rows.new_zeros(form[3]) if bias is None else bias.to(rows.dtype)
    if adds:
        bias = bias + rows
        return weight.expand_as(bias).clone(memory_format=torch.contiguous_format), bias
    # Eager's product saves neither parameter, so the script may overwrite them before backward.
    return weight.clone() * rows, bias.clone() * rows


def offset(value: Tensor, bias: Tensor | None, form: tuple[int, bool, torch.dtype, int]) -> Tensor:
    """The sum of a `value` and a convolution's bias that are added before a norm."""
    rows = _as_rows(value, *form[:3])
    return rows + (rows.new_zeros(form[3]) if bias is None else bias.to(rows.dtype))
