"""A chain in plain PyTorch: what export sees, and the source of second derivatives."""

import torch
from torch import Tensor

from normfuse.ops import activations
from normfuse.ops.chain import checks, stages
from normfuse.ops.chain.plan import Plan, Saved
from normfuse.ops.chain.spec import ChainSpec, Gradients, Norm, Operands
from normfuse.ops.shared.autograd import reference_gradients
from normfuse.runtime.plans import accumulator


def forward(spec: ChainSpec, t: Operands) -> Tensor:
    if not spec.replaces_eager:
        checks.check(spec, t)
    stage = stages.outermost(spec)
    return stage.run(spec, t, lambda rest: forward(stage.without(spec), rest))


def backward(plan: Plan, grad: Tensor, t: Operands, saved: Saved, needs: Gradients) -> Gradients:
    """What `plan.backward` returns, from differentiable operators."""
    spec, activation = plan.spec, plan.activation
    if t.x is None:  # It was not saved, because the gradients do not depend on it.
        t = t._replace(x=plan.new_output(plan.dtype).zero_().requires_grad_())
    inputs, dslopes = t.inputs[:5], None
    dtype, (old_offset, old_bias) = accumulator(plan.dtype), plan.biases(saved)

    def as_in_forward(values: Tensor | None, now: Tensor) -> Tensor:
        return now if values is None else values + (now - now.detach())

    def normalized(x: Tensor, conv_weight: Tensor, conv_bias: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        if spec.conv is not None:  # The saved mean has the bias taken out already, so only its derivative is needed.
            nothing = None if conv_bias is None else (conv_bias - conv_bias.detach()).to(plan.dtype)
            x = stages.convolve(spec.conv, x, conv_weight.to(plan.dtype), nothing)
        x = (
            x.to(dtype) + stages.over_positions(as_in_forward(old_offset, conv_bias), x)
            if spec.input_bias
            else x.to(dtype)
        )
        x = activations.reference(x, *spec.pre_activation) if spec.pre_activation else x
        if plan.training:
            y = _standardized(spec.norm, x, t.eps)
        else:
            mean, invstd, scale = saved[0].view(-1)[: 3 * x.shape[1]].view(3, -1)
            scale, bias = (invstd, bias) if plan.saves_parameters else (scale, old_bias)
            y = (x - stages.over_positions(mean, x)) * stages.over_positions(scale, x)
        y = y if weight is None else y * stages.over_positions(weight, y)
        y = y if bias is None else y + stages.over_positions(as_in_forward(old_bias, bias), y)
        return y * stages.over_positions(t.drop_scale[:, None], y) if spec.drop_path else y

    def activated(z: Tensor, slopes: Tensor | None) -> Tensor:
        return activations.reference(z, activation, t.slope if slopes is None else slopes)

    grad, mask = plan.before_pool(grad, saved), plan.mask(saved)
    if activation is not None and mask is not None:
        grad = torch.where(mask, grad, grad * t.slope if activations.ACTIVATIONS[activation].has_slope else 0)
    elif activation is not None:
        with torch.enable_grad(), torch.autocast(plan.device.type, enabled=False):
            z = normalized(*inputs) if t.residual is None else normalized(*inputs) + t.residual
        z = z if z.requires_grad else z.detach().requires_grad_()
        grad, dslopes = reference_gradients(activated, [z, t.slopes], [True, needs.slopes], grad.to(z.dtype))
    found = Gradients(*reference_gradients(normalized, inputs, needs[:5], grad.to(dtype)))
    return found._replace(residual=grad if needs.residual else None, slopes=dslopes)


def _standardized(norm: Norm, x: Tensor, eps: float) -> Tensor:
    """On the CPU, PyTorch's own backward misreads some channels-last gradients of a single sample."""
    rows = x.reshape(len(x), norm.groups or x.shape[1], -1)
    variance, mean = torch.var_mean(rows, 2 if norm.by_sample else (0, 2), correction=0, keepdim=True)
    return ((rows - mean) * torch.rsqrt(variance + eps)).view(x.shape)
