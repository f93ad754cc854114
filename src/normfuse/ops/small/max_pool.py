"""`F.max_pool2d` of channels-last images, where no chain takes it. Only `fuse` calls this.

It saves a byte for each output. PyTorch saves eight, and the input.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from normfuse.ops.chain.spec import Pool
from normfuse.ops.routes.max_pool.window import Pooling, is_dilated, window_of
from normfuse.ops.shared.autograd import no_gradients
from normfuse.ops.shared.memory import conform
from normfuse.runtime import backend
from normfuse.runtime.compat.autograd import direct_apply, needs_reference_backward
from normfuse.runtime.compat.tensors import suggests_channels_last
from normfuse.runtime.plans import GuardedPlans
from normfuse.runtime.profiles import Profile, Unsupported

LARGEST_WINDOW = 9
"""A larger one is faster along rows and then columns, as a piece."""


def suits(pool: Pool) -> bool:
    window = window_of(pool)
    return window.height * window.width <= LARGEST_WINDOW and not is_dilated(pool)


def overlaps(pool: Pool) -> bool:
    window = window_of(pool)
    return window.height > window.step_down or window.width > window.step_across


class Plan(Pooling):
    def __init__(self, x: Tensor, pool: Pool, profile: Profile) -> None:
        super().__init__(x, pool)
        if self.why_not(x, profile) or min(self.shape) < 1 or not suggests_channels_last(x):
            raise Unsupported("the kernels do not take this max-pool")
        self._pool, self._unpool = (
            self.launch(profile, False, ACTIVATION=None),
            self.launch(profile, True, TRAINING=False),
        )

    def forward(self, x: Tensor, saves: bool) -> tuple[Tensor, Tensor | None]:
        out = torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)
        choices = torch.empty_like(out, dtype=torch.uint8) if saves else None
        self._pool(x=x, out=out, choices=choices)
        return out, choices

    def backward(self, grad: Tensor, choices: Tensor) -> Tensor:
        dx = torch.empty_strided(self.input_shape, self.input_strides, dtype=self.dtype, device=self.device)
        self._unpool(dz=conform(grad, self.strides), choices=conform(choices, self.strides), dx=dx)
        return dx


_plans: GuardedPlans[Plan | str] = GuardedPlans()


def max_pool(x: Tensor, *window: Any) -> Tensor:
    """`window` has the fields of a `Pool` that PyTorch has accepted."""
    saves = x.requires_grad and torch.is_grad_enabled()
    key = window, saves, backend.settings()
    try:
        plan = _plans.find((x,), key)
    except LookupError:
        plan = backend.plan_or_reason(lambda profile: Plan(x, Pool(*window), profile), x, optional=True)
        _plans.remember((x,), key, plan)
    if isinstance(plan, str) or x.is_neg():
        return F.max_pool2d(x, *window)
    return _apply(plan, x) if saves else plan.forward(x, False)[0]


class MaxPooled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: Plan, x: Tensor) -> Tensor:
        out, choices = plan.forward(x, True)
        ctx.plan = plan
        ctx.save_for_backward(choices)
        ctx.set_materialize_grads(False)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return no_gradients(ctx)
        differentiate = ctx.plan.spread if needs_reference_backward(None, grad) else ctx.plan.backward
        return None, differentiate(grad, *ctx.saved_tensors)


_apply = direct_apply(MaxPooled)
