"""The product in plain PyTorch: cuBLAS or cuDNN, and the source of second derivatives."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from normfuse.ops.batch_norm import twin as batch_norm
from normfuse.ops.product.problem import Maybe, Plan
from normfuse.ops.shared.autograd import twin_gradients

_CONVOLUTIONS = (F.conv1d, F.conv2d, F.conv3d)


def product(matrix: Maybe, offset: Maybe, geometry: Any, x: Tensor) -> Tensor:
    """A convolution, or with no `geometry` a linear layer, or with no `matrix` the input itself."""
    if matrix is None:
        return x
    if geometry is None:
        return F.linear(x, matrix, offset)
    return _CONVOLUTIONS[matrix.dim() - 3](x, matrix, offset, *geometry)


def backward(
    plan: Plan, grad: Tensor, inputs: tuple, kept: tuple, wanted: tuple[bool, ...], eps: float, slope: float
) -> list[Maybe]:
    """What `Plan.backward` returns, from differentiable operators."""
    problem = plan.problem

    def multiplied(x: Tensor, matrix: Tensor, offset: Maybe) -> Tensor:
        # The saved mean has the offset taken out already, so only its derivative is needed.
        nothing = None if offset is None else (offset - offset.detach()).to(problem.dtype)
        return product(matrix.to(problem.dtype), nothing, problem.geometry, x)

    with torch.enable_grad(), torch.autocast(problem.device.type, enabled=False):
        y = multiplied(*inputs[:3])
    weight, bias, residual = inputs[3:]
    saved = kept[0].view(-1)[: 2 * problem.n].view(2, -1)
    dy, *others = batch_norm.backward(
        problem.training, problem.activation, grad, (y, residual, plan.opened(kept), weight, bias, saved),
        (any(wanted[:3]), *wanted[3:]), eps, slope,
    )  # fmt: skip
    return [*([None] * 3 if dy is None else twin_gradients(multiplied, inputs[:3], wanted[:3], dy)), *others]
