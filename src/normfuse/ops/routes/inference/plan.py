"""What the inference routes have in common."""

from typing import Any

import torch
from torch import Tensor

from normfuse.ops.chain.operands import Operands
from normfuse.ops.chain.plan import OTHER_CONVOLUTION, Declined, Plan, Request, Takes
from normfuse.ops.chain.spec import ChainSpec
from normfuse.ops.shared.registered import dtype_name
from normfuse.runtime import backend

CHAINS = "batch frozen_batch instance identity float32_out dtype activation"


class InferencePlan(Plan):
    """It reads the norm's parameters and statistics at each call, and keeps nothing of them."""

    takes = (Takes("conv eval", f"{CHAINS} residual destination"),)
    is_checked_whole = True

    @classmethod
    def choose(cls, request: Request) -> Plan | Declined:
        if not _suits(request.spec, request.autocast or request.operands.x.dtype, request.differentiable):
            return Declined(OTHER_CONVOLUTION)
        return Declined(backend.TRACED) if request.traced else cls.offer(request)

    @classmethod
    def why_never(cls, spec: ChainSpec, x: Tensor, weight: Tensor, y: Tensor, differentiable: bool) -> str | None:
        return cls.why_no_offer(spec, x, weight, y) if _suits(spec, y.dtype, differentiable) else OTHER_CONVOLUTION

    @classmethod
    def offer(cls, request: Request) -> Plan | Declined:
        """`choose`, for a chain in inference whose result has the convolution's dtype."""
        raise NotImplementedError

    @classmethod
    def why_no_offer(cls, spec: ChainSpec, x: Tensor, weight: Tensor, y: Tensor) -> str | None:
        """`why_never`, for such a chain."""
        raise NotImplementedError


def _suits(spec: ChainSpec, dtype: torch.dtype, differentiable: bool) -> bool:
    assert spec.conv is not None
    keeps_dtype = not (spec.dtype or spec.norm.float32_out) or (spec.dtype == dtype_name(dtype) and not spec.residual)
    # PyTorch's instance norm gives a contiguous result.
    keeps_format = spec.keeps_order or spec.norm.kind != "instance"
    return keeps_dtype and keeps_format and spec.conv.kind == "conv" and not differentiable


def norm_of(t: Operands) -> dict[str, Any]:
    """As the kernels name it."""
    return {"gamma": t.weight, "beta": t.bias, "mean": t.running_mean, "variance": t.running_var, "eps": t.eps}
