"""What a stock batch norm module's `forward` does, on the fused operator and with no host synchronisation."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from normfuse.ops.batch_norm import chain
from normfuse.ops.batch_norm.plan import Maybe
from normfuse.runtime import compiler, torch_private

_DIMENSIONS = {nn.BatchNorm1d: (2, 3), nn.BatchNorm2d: (4,), nn.BatchNorm3d: (5,)}


def as_module(
    bn: Any, input: Tensor, residual: Maybe = None, activation: Any = None, slope: float = 0.0, run: Any = chain
) -> Tensor:
    """`activation(bn(input) + residual)`, without the module's hooks. `run` takes the arguments of `chain`."""
    (mean, variance, weight, bias, training, momentum, eps), counter = norm_arguments(bn, input)
    ending = (residual, activation, slope, counter, False, False, process_group(bn))
    if not is_cumulative(bn):
        return run(input, mean, variance, weight, bias, training, momentum, eps, *ending)
    # The momentum is one over a counter on the device, so take the batch's own statistics and move the averages here.
    batch = mean.clone(), variance.clone()
    out = run(input, *batch, weight, bias, training, 1.0, eps, *ending)
    count = bn.num_batches_tracked.to(torch.promote_types(mean.dtype, torch.float32))
    for average, value in zip((mean, variance), batch, strict=True):
        # Like the stock module, leave the version counters alone: an earlier call may have saved these buffers.
        target = average if compiler.is_for_compiler() else average.data
        target.copy_(torch.lerp(average.to(count.dtype), value.to(count.dtype), 1 / count))
    return out


def norm_arguments(bn: Any, input: Tensor) -> tuple[tuple[Any, Any, Any, Any, bool, float, float], Maybe]:
    """What `bn` would pass to `F.batch_norm` after the input, and the batch counter that it would increment."""
    dimensions = _DIMENSIONS.get(type(bn))
    if dimensions and isinstance(input, Tensor) and input.dim() not in dimensions:
        raise ValueError(f"expected {' or '.join(f'{n}D' for n in dimensions)} input (got {input.dim()}D input)")
    tracks = bn.training and bn.track_running_stats
    mean, variance = (bn.running_mean, bn.running_var) if tracks or not bn.training else (None, None)
    training = bool(bn.training) or (mean is None and variance is None)
    momentum = 0.0 if bn.momentum is None else bn.momentum
    return (mean, variance, bn.weight, bn.bias, training, momentum, bn.eps), bn.num_batches_tracked if tracks else None


def is_cumulative(bn: Any) -> bool:
    """Whether this call moves running statistics that are plain averages."""
    tracks = bn.momentum is None and bn.training and bn.track_running_stats
    return tracks and bn.num_batches_tracked is not None and bn.running_mean is not None and bn.running_var is not None


def process_group(bn: nn.Module) -> Any:
    if isinstance(bn, nn.SyncBatchNorm) and bn.training and dist.is_available() and dist.is_initialized():
        return bn.process_group or dist.group.WORLD
    return None


def capturable_forward(forward: Callable[..., Any], module: nn.Module) -> Callable[..., Any] | None:
    """What to trace in the place of a stock `forward` that would read its counter or call an autograd function."""
    if forward not in (nn.BatchNorm2d.forward, nn.SyncBatchNorm.forward):
        return None
    return _forward if is_cumulative(module) or process_group(module) is not None else None


def _forward(self: nn.Module, input: Tensor) -> Tensor:
    torch_private.check_dimensions(self, input)
    return as_module(self, input)
