"""Tiles and launches for batch norm with a global max-pool."""

import math
from typing import Any

import torch
from torch import Tensor

from normfuse.ops.chain.plan import Declined, Plan, Request, Saved, Takes
from normfuse.ops.layout.form import has_channels_last, strides_of
from normfuse.ops.routes.max_pool.base import BEFORE_A_POOL, PoolPlan
from normfuse.ops.shared.memory import ceil_power_of_2, floor_power_of_2
from normfuse.ops.shared.samples import Samples, Walk
from normfuse.runtime.launch import Launch


def choose_walk(samples: Samples, backward: bool, cores: int) -> Walk:
    """Forward has no second step to merge splits, so its programs get narrower until they fill the cores."""
    if samples.channels_last:
        filling = floor_power_of_2(samples.count * samples.channels // (2 * cores))
        width = min(128 // samples.itemsize, 128 if backward else max(filling, 16), ceil_power_of_2(samples.channels))
    else:
        width = max(2048 // ceil_power_of_2(samples.positions), 1)
    return Walk(width, 2048, 4, 3, 16 * cores if backward else 1)


class GlobalMaxPoolPlan(PoolPlan):
    takes, description = (Takes("pool global", BEFORE_A_POOL),), "pooled over all positions"
    choice_dtype = torch.int32

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        x = request.operands.x
        self.input_shape, self.input_strides = x.shape, strides_of(x.shape, has_channels_last(x))
        self.shape = (*x.shape[:2], *[1] * (x.dim() - 2))
        self.strides = strides_of(self.shape, has_channels_last(x) and x.dim() == 4)

    @classmethod
    def choose(cls, request: Request) -> Plan | Declined:
        if request.profile.needs_int64(math.prod(request.operands.x.shape[2:])):
            return Declined("the max-pool's kernels count positions in 32 bits")
        return cls(request)

    def launch(self, backward: bool) -> Launch:
        from normfuse.ops.routes.global_max_pool import kernels

        samples, double = Samples.of(self.input_shape, self.input_strides, self.dtype.itemsize), self.dtype.itemsize > 4
        walk = choose_walk(samples, backward, self.profile.cores)
        own: dict[str, Any] = {"TRAINING": self.training} if backward else {"ACTIVATION": self.activation}
        return Launch(
            kernels.global_unpool_kernel if backward else kernels.global_pool_kernel, self.profile, self.device,
            **samples.arguments(walk, self.profile.needs_int64(samples.numel)), **own,
            double=double, DOUBLE=double, DEPENDENT=self.profile.dependent_launch,
        )  # fmt: skip

    def before_pool(self, grad: Tensor, saved: Saved) -> Tensor:
        places = torch.arange(math.prod(self.input_shape[2:]), device=self.device).view(self.input_shape[2:])
        return torch.where(places == saved.choices, grad, 0)
