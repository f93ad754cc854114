"""The pooled batch norm's backward pass in plain PyTorch, for second derivatives and batched gradients."""

import torch
from torch import Tensor

from normfuse.ops.batch_norm import twin as batch_norm
from normfuse.ops.batch_norm.plan import Maybe, Wanted
from normfuse.ops.pool.plan import Plan


def backward(plan: Plan, grad: Tensor, kept: tuple, wanted: Wanted, eps: float, slope: float) -> list[Maybe]:
    """What `Plan.backward` returns, from differentiable operators."""
    x, weight, bias, _, choices, table = kept
    _, size, step_down, step_across, top, left = plan.window
    lines, columns = (torch.arange(count, device=x.device) for count in plan.shape[2:])
    line, column = lines[:, None] * step_down - top + choices // size, columns * step_across - left + choices % size
    images, channels, height, width = x.shape
    places = (line * width + column).reshape(images, channels, -1)
    spread = grad.new_zeros(images, channels, height * width).scatter_add(2, places, grad.reshape(places.shape))
    kept = (x, None, None, weight, bias, table)
    return batch_norm.backward(
        plan.training, plan.activation, spread.view(x.shape), kept, (*wanted, False), eps, slope
    )[:3]
