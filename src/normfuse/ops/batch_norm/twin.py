"""Batch norm in plain PyTorch: the fallback, what export sees, and the source of second derivatives."""

import torch
import torch.nn.functional as F
from torch import Tensor

from normfuse.ops import activations
from normfuse.ops.batch_norm.plan import Maybe, Wanted
from normfuse.ops.shared.autograd import twin_gradients


def add_and_activate(y: Tensor, residual: Maybe, activation: str | None, slope: float) -> Tensor:
    return activations.twin(y if residual is None else y + residual, activation, slope)


def backward(
    training: bool,
    activation: str | None,
    grad: Tensor,
    kept: tuple[Maybe, ...],
    wanted: Wanted,
    eps: float,
    slope: float,
) -> list[Maybe]:
    """What `Plan.backward` returns, from differentiable operators. In `kept`, the gates are booleans."""
    x, residual, opened, weight, bias, saved = kept
    assert x is not None and saved is not None

    def normalized(x: Tensor, weight: Maybe, bias: Maybe) -> Tensor:
        if training:
            return F.batch_norm(x, None, None, weight, bias, True, 0.0, eps)
        mean, invstd = saved[:2]
        y = (x.movedim(1, -1) - mean) * (invstd if weight is None else invstd * weight)
        return (y if bias is None else y + bias).movedim(-1, 1).to(x.dtype)

    if opened is not None:
        grad = torch.where(opened, grad, grad * slope if activation == "leaky_relu" else 0)
    elif activation is not None:
        with torch.enable_grad():
            z = add_and_activate(normalized(x, weight, bias), residual, None, slope)
        [dz] = twin_gradients(lambda z: activations.twin(z, activation, slope), [z], [True], grad)
        assert dz is not None
        grad = dz
    return [*twin_gradients(normalized, [x, weight, bias], wanted[:3], grad), grad if wanted[3] else None]
