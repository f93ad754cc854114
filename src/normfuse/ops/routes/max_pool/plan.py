"""Batch norm with a max-pool."""

from torch import Tensor

from normfuse.ops.chain.plan import Declined, Plan, Request, Saved, Takes
from normfuse.ops.routes.max_pool.base import BEFORE_A_POOL, PoolPlan
from normfuse.ops.routes.max_pool.window import Pooling
from normfuse.runtime.launch import Launch


class MaxPoolPlan(PoolPlan):
    takes, description = (Takes("pool", BEFORE_A_POOL),), "pooled"

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        assert request.spec.pool is not None
        pooling = Pooling(request.operands.x, request.spec.pool)
        self._pooling, self.shape, self.strides = pooling, pooling.shape, pooling.strides
        self.input_shape, self.input_strides = pooling.input_shape, pooling.input_strides

    @classmethod
    def choose(cls, request: Request) -> Plan | Declined:
        plan = cls(request)
        reason = plan._pooling.why_not(request.operands.x, request.profile)
        return Declined(reason) if reason else plan

    def launch(self, backward: bool) -> Launch:
        fixed = {"TRAINING": self.training} if backward else {"ACTIVATION": self.activation}
        return self._pooling.launch(self.profile, backward, **fixed)

    def before_pool(self, grad: Tensor, saved: Saved) -> Tensor:
        return self._pooling.spread(grad, saved.choices)
