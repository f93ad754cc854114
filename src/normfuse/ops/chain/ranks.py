"""Statistics over the ranks of a process group, with one collective in each direction.

A rank may run the kernels, the reference (an empty one always does) or a stock `SyncBatchNorm`, so all use the stock
module's collectives. Forward gathers each rank's message: C means, C invstds and the count. Backward adds up the C sums
of `dz` and the C sums of `dz * (x - mean)`.
"""

import math
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from normfuse.ops.chain.operands import Operands
from normfuse.runtime.compat.distributed import traceable_gather, traceable_sum
from normfuse.runtime.compat.modes import transformed
from normfuse.runtime.cuda_graphs import outside_graphs
from normfuse.runtime.plans import accumulator


def world_size(group: Any, training: bool) -> int:
    """The number of ranks whose data make up the statistics."""
    if not dist.is_available() or not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"process_group is {group!r}, but must be a ProcessGroup that this rank belongs to")
    return group.size() if training else 1


def refuse_second_derivative() -> NoReturn:
    raise RuntimeError("batch norm across a process_group has first derivatives only, and they cannot be batched")


def gather(message: Tensor, group: Any) -> Tensor:
    """Every rank's message, a row each."""
    if transformed():
        return traceable_gather(message, group).view(group.size(), -1)
    gathered = message.new_empty(group.size(), len(message))
    if "gloo" in dist.get_backend(group):
        outside_graphs(lambda: dist.all_gather(list(gathered), message, group))
    else:
        # torch 2.14 deprecates the second name, and 2.11 lacks the first.
        all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        outside_graphs(lambda: all_gather(gathered.view(-1), message, group))
    return gathered


def add_up(sums: Tensor, group: Any) -> Tensor:
    """The total over all ranks. It may overwrite `sums`."""
    if transformed():
        return traceable_sum(sums, group)
    outside_graphs(lambda: dist.all_reduce(sums.view(-1), group=group))
    return sums


def _as_rows(x: Tensor) -> Tensor:
    return x.movedim(1, -1).reshape(x.shape[0] * math.prod(x.shape[2:]), x.shape[1]).to(accumulator(x.dtype))


def _like(rows: Tensor, x: Tensor) -> Tensor:
    return torch.empty_like(x).copy_(rows.view(x.movedim(1, -1).shape).movedim(-1, 1))


def _affine(normalized: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    scaled = normalized if weight is None else normalized * weight
    return scaled if bias is None else scaled + bias


class ReferenceAcrossRanks(torch.autograd.Function):
    """Synchronised batch norm from PyTorch's operators."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, t: Operands) -> Tensor:
        momentum, eps, group = t.momentum, t.eps, t.group
        rows = _as_rows(x)
        channels = rows.shape[1]
        message = rows.new_zeros(2 * channels + 1)
        if rows.numel():
            variance, mean = torch.var_mean(rows, 0, correction=0)
            message = torch.cat([mean, torch.rsqrt(variance + eps), mean.new_full((1,), rows.shape[0])])
        means, invstds, counts = gather(message, group).split([channels, channels, 1], 1)
        count, variances = counts.sum(), torch.where(counts > 0, (invstds**-2 - eps).clamp_min(0), 0)
        mean = (counts / count.clamp_min(1) * means).sum(0)
        m2 = (counts * (variances + (means - mean) * (means - mean))).sum(0)
        invstd = torch.rsqrt(m2 / count.clamp_min(1) + eps)
        out = _like(_affine((rows - mean) * invstd, weight, bias), x)
        for average, value in ((t.running_mean, mean), (t.running_var, m2 / (count - 1))):
            if average is not None:
                moved = torch.where(count > 1, (1 - momentum) * average + momentum * value, average)
                (average if transformed() else average.data).copy_(moved)
        ctx.save_for_backward(x, weight, bias, mean, invstd, count)
        ctx.group = group
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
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
            mean_dz, mean_product = add_up(sums, ctx.group) / count
            dx = _like(_affine((dz - mean_dz - centred * mean_product * invstd * invstd) * invstd, weight, None), x)
        return dx, dweight, dbias, None
