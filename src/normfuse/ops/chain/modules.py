"""Reads stock modules as chains, which then do what their `forward` would with no host synchronization."""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from normfuse.ops.chain import dispatch
from normfuse.ops.chain.norms import Norm
from normfuse.ops.chain.operands import Operands
from normfuse.ops.chain.spec import ChainSpec
from normfuse.runtime.compat.modules import check_dimensions

_DIMENSIONS = {nn.BatchNorm1d: (2, 3), nn.BatchNorm2d: (4,), nn.BatchNorm3d: (5,)}
STOCK_FORWARDS = (nn.BatchNorm2d.forward, nn.SyncBatchNorm.forward)


def read_norm(bn: Any, input: Tensor) -> tuple[Norm, Operands]:
    dimensions = _DIMENSIONS.get(type(bn))
    if dimensions and isinstance(input, Tensor) and input.dim() not in dimensions:
        raise ValueError(f"expected {' or '.join(f'{n}D' for n in dimensions)} input (got {input.dim()}D input)")
    tracks, group = bn.training and bn.track_running_stats, _process_group(bn)
    mean, variance = (bn.running_mean, bn.running_var) if tracks or not bn.training else (None, None)
    norm = Norm("batch", bool(bn.training) or (mean is None and variance is None), is_cumulative(bn), group is not None)
    return norm, Operands(
        input, weight=bn.weight, bias=bn.bias, running_mean=mean, running_var=variance,
        counter=bn.num_batches_tracked if tracks else None, momentum=0.0 if bn.momentum is None else bn.momentum,
        eps=bn.eps, group=group,
    )  # fmt: skip


def is_cumulative(bn: Any) -> bool:
    """Whether this call updates running statistics that are plain averages."""
    tracks = bn.momentum is None and bool(bn.training and bn.track_running_stats)
    return tracks and bn.num_batches_tracked is not None and bn.running_mean is not None and bn.running_var is not None


def _process_group(bn: nn.Module) -> Any:
    if isinstance(bn, nn.SyncBatchNorm) and bn.training and dist.is_available() and dist.is_initialized():
        group: Any = bn.process_group or dist.group.WORLD
        return group if group.size() > 1 else None
    return None


def is_across_ranks(module: nn.Module) -> bool:
    return _process_group(module) is not None


def is_special(bn: Any) -> bool:
    """Whether this call does more than `F.batch_norm` can say."""
    return is_cumulative(bn) or is_across_ranks(bn)


def capturable_forward(forward: Callable[..., Any], module: nn.Module) -> Callable[..., Any] | None:
    """What to trace in the place of a stock `forward` that would read its counter or call an autograd function."""
    return _forward if forward in STOCK_FORWARDS and is_special(module) else None


def _forward(self: nn.Module, input: Tensor) -> Tensor:
    check_dimensions(self, input)
    norm, operands = read_norm(self, input)
    return dispatch.run(ChainSpec(norm), operands)
