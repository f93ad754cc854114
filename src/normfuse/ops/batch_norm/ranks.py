"""Statistics over the ranks of a process group, with one collective in each direction.

A rank may run the kernels or PyTorch (an empty one always does), so both speak the protocol that is defined here.
"""

import math
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from normfuse.runtime.plans import accumulator

Maybe = Tensor | None


def world_size(group: Any, training: bool) -> int:
    """The number of ranks whose data make up the statistics."""
    if not dist.is_available() or not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"process_group is {group!r}, but must be a ProcessGroup that this rank belongs to")
    return group.size() if training else 1


def refuse_second_derivative() -> NoReturn:
    raise RuntimeError("batch norm across a process_group has first derivatives only, and they cannot be batched")


def gather_moments(moments: Tensor, group: Any) -> Tensor:
    """From this rank's (3, C) count, mean and m2: a row of zero pivots, then those three rows of every rank.

    Summing with zeros is exact, and every backend has all_reduce for every device.
    """
    gathered = moments.new_zeros(1 + 3 * group.size(), moments.shape[1])
    gathered[1 + 3 * group.rank() : 4 + 3 * group.rank()] = moments
    dist.all_reduce(gathered, group=group)
    return gathered


def total_count(gathered: Tensor) -> Tensor:
    return gathered[1::3].sum(0)


def average_sums(sums: Tensor, count: Tensor, group: Any) -> Tensor:
    """Turns this rank's (2, C) sums of `dz` and `dz * (x - mean)` into their means over all ranks, in place."""
    dist.all_reduce(sums, group=group)
    return sums.div_(count)


def _as_rows(x: Tensor) -> Tensor:
    return x.movedim(1, -1).reshape(x.shape[0] * math.prod(x.shape[2:]), x.shape[1]).to(accumulator(x.dtype))


def _like(rows: Tensor, x: Tensor) -> Tensor:
    return torch.empty_like(x).copy_(rows.view(x.movedim(1, -1).shape).movedim(-1, 1))


def _affine(normalized: Tensor, weight: Maybe, bias: Maybe) -> Tensor:
    scaled = normalized if weight is None else normalized * weight
    return scaled if bias is None else scaled + bias


class TwinAcrossRanks(torch.autograd.Function):
    """Synchronised batch norm from PyTorch's operators."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Maybe, bias: Maybe, call: tuple) -> Tensor:
        running_mean, running_var, momentum, eps, group = call
        rows = _as_rows(x)
        moments = rows.new_zeros(3, rows.shape[1])
        if rows.numel():
            variance, mean = torch.var_mean(rows, 0, correction=0)
            moments = torch.stack([torch.full_like(mean, len(rows)), mean, variance * len(rows)])
        gathered = gather_moments(moments, group)
        counts, means, count = gathered[1::3], gathered[2::3], total_count(gathered)
        mean = (counts / count.clamp_min(1) * means).sum(0)
        m2 = (gathered[3::3] + counts * (means - mean) * (means - mean)).sum(0)
        invstd = torch.rsqrt(m2 / count.clamp_min(1) + eps)
        out = _like(_affine((rows - mean) * invstd, weight, bias), x)
        for average, value in ((running_mean, mean), (running_var, m2 / (count - 1))):
            if average is not None:
                average.data.copy_(torch.where(count > 1, (1 - momentum) * average + momentum * value, average))
        ctx.save_for_backward(x, weight, bias, mean, invstd, count)
        ctx.group = group
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Maybe, ...]:
        x, weight, bias, mean, invstd, count = ctx.saved_tensors
        needed = ctx.needs_input_grad[:3]
        if torch.is_grad_enabled():
            refuse_second_derivative()
        dz, centred = _as_rows(grad), _as_rows(x) - mean
        sums = torch.stack([dz.sum(0), (dz * centred).sum(0)])
        dweight = (sums[1] * invstd).to(weight.dtype) if needed[1] else None
        dbias = sums[0].to(bias.dtype, copy=True) if needed[2] else None
        dx = None
        if needed[0]:
            mean_dz, mean_product = average_sums(sums, count, ctx.group)
            dx = _like(_affine((dz - mean_dz - centred * mean_product * invstd * invstd) * invstd, weight, None), x)
        return dx, dweight, dbias, None
