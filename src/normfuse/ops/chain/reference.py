"""A chain in plain PyTorch: what export sees, and the source of second derivatives."""

import torch
import torch.nn.functional as F
from torch import Tensor

from normfuse.ops import activations
from normfuse.ops.chain import checks, stages
from normfuse.ops.chain.plan import Plan, Saved
from normfuse.ops.chain.spec import ChainSpec, Gradients, Operands
from normfuse.ops.shared.autograd import reference_gradients


def forward(spec: ChainSpec, t: Operands) -> Tensor:
    if not spec.torch_errors:
        checks.check(spec, t)
    stage = stages.outermost(spec)
    return stage.run(spec, t, lambda rest: forward(stage.without(spec), rest))


def backward(plan: Plan, grad: Tensor, t: Operands, saved: Saved, needs: Gradients) -> Gradients:
    """What `plan.backward` returns, from differentiable operators."""
    conv, activation, inputs = plan.spec.conv, plan.activation, t.inputs[:-1]

    def normalized(x: Tensor, conv_weight: Tensor, conv_bias: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        if conv is not None:  # The saved mean has the bias taken out already, so only its derivative is needed.
            nothing = None if conv_bias is None else (conv_bias - conv_bias.detach()).to(plan.dtype)
            x = stages.convolve(conv, x, conv_weight.to(plan.dtype), nothing)
        if plan.training:
            return F.batch_norm(x, None, None, weight, bias, True, 0.0, t.eps)
        mean, invstd = saved[0].view(-1)[: 2 * x.shape[1]].view(2, -1)
        y = (x.movedim(1, -1) - mean) * (invstd if weight is None else invstd * weight)
        return (y if bias is None else y + bias).movedim(-1, 1).to(x.dtype)

    grad, mask = plan.before_pool(grad, saved), plan.mask(saved)
    if activation is not None and mask is not None:
        grad = torch.where(mask, grad, grad * t.slope if activations.ACTIVATIONS[activation].has_slope else 0)
    elif activation is not None:
        with torch.enable_grad(), torch.autocast(plan.device.type, enabled=False):
            z = normalized(*inputs) if t.residual is None else normalized(*inputs) + t.residual
        [grad] = reference_gradients(lambda z: activations.reference(z, activation, t.slope), [z], [True], grad)
    found = Gradients(*reference_gradients(normalized, inputs, needs[:-1], grad))
    return found._replace(residual=grad if needs.residual else None)
