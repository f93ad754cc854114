"""A chain in plain PyTorch: what export sees, and the source of second derivatives."""

from typing import Any

import torch
from torch import Tensor

from normfuse.ops import activations
from normfuse.ops.chain import checks, rows, stages
from normfuse.ops.chain.norms import Norm, over_positions
from normfuse.ops.chain.operands import Gradients, Operands, Result
from normfuse.ops.chain.plan import Plan, Saved
from normfuse.ops.chain.spec import ChainSpec
from normfuse.ops.layout import wrappers
from normfuse.ops.shared.autograd import reference_gradients
from normfuse.runtime.plans import accumulator

_NORMS_INPUTS = ("x", "conv_weight", "conv_bias", "input_bias", "weight", "bias")


def forward(spec: ChainSpec, t: Operands) -> Result:
    if not spec.replaces_eager:
        checks.check(spec, t)
    stage = stages.outermost(spec)
    return stage.run(spec, t, lambda rest: forward(stage.without(spec), rest))


def backward(plan: Plan, grad: Tensor, t: Operands, saved: Saved, needs: Gradients) -> Gradients:
    """What `plan.backward` returns, from differentiable operators."""
    spec, activation = plan.spec, plan.activation
    if t.x is None:  # It was not saved, because the gradients do not depend on it.
        t = t._replace(x=plan.new_output(plan.dtype).zero_().requires_grad_())
    inputs, dslopes = [getattr(t, name) for name in _NORMS_INPUTS], None
    dtype, (old_offset, old_bias) = accumulator(plan.dtype), plan.biases(saved)

    def as_in_forward(values: Tensor | None, now: Tensor) -> Tensor:
        return now if values is None else values + (now - now.detach())

    def normalized(x: Tensor, conv_weight: Any, conv_bias: Any, input_bias: Any, weight: Any, bias: Any) -> Tensor:
        if spec.conv is not None:  # The saved mean has the bias taken out already, so only its derivative is needed.
            nothing = None if conv_bias is None else (conv_bias - conv_bias.detach()).to(plan.dtype)
            x = wrappers.convolve(spec.conv, x, conv_weight.to(plan.dtype), nothing)
        x = x.to(dtype) + over_positions(as_in_forward(old_offset, input_bias), x) if spec.input_bias else x.to(dtype)
        x = activations.reference(x, *spec.pre_activation) if spec.pre_activation else x
        if plan.training:
            y = _standardized(spec.norm, x, t.eps)
        else:
            mean, invstd, scale = saved.table.view(-1)[: 3 * x.shape[1]].view(3, -1)
            scale, bias = (invstd, bias) if plan.saves_parameters else (scale, old_bias)
            y = (x - over_positions(mean, x)) * over_positions(scale, x)
        y = y if weight is None else y * over_positions(weight, y)
        y = y if bias is None else y + over_positions(as_in_forward(old_bias, bias), y)
        return y * over_positions(t.drop_scale[:, None], y) if spec.drop_path else y

    def activated(z: Tensor, slopes: Tensor | None) -> Tensor:
        return activations.reference(z, activation, t.slope if slopes is None else slopes)

    grad, mask = plan.before_pool(grad, saved), plan.mask(saved)
    grad = masked(plan, grad, mask, t.slope)
    if activation is not None and mask is None:
        with torch.enable_grad(), torch.autocast(plan.device.type, enabled=False):
            z = normalized(*inputs) if t.residual is None else normalized(*inputs) + t.residual
        z = z if z.requires_grad else z.detach().requires_grad_()
        grad, dslopes = reference_gradients(activated, [z, t.slopes], [True, needs.slopes], grad.to(z.dtype))
    found = reference_gradients(normalized, inputs, [getattr(needs, name) for name in _NORMS_INPUTS], grad.to(dtype))
    named = dict(zip(_NORMS_INPUTS, found, strict=True))
    return Gradients(**named, residual=grad if needs.residual else None, slopes=dslopes)


def masked(plan: Plan, grad: Tensor, mask: Tensor | None, slope: float) -> Tensor:
    """The gradient before an activation that has a mask."""
    if plan.activation is None or mask is None:
        return grad
    return torch.where(mask, grad, grad * slope if activations.ACTIVATIONS[plan.activation].has_slope else 0)


def backward_along_rows(
    plan: Plan, grad: Tensor | None, fork_grad: Tensor | None, t: Operands, saved: Saved, needs: Gradients
) -> Gradients:
    """The same for a chain along rows. `grad` is None if only the sum has a gradient."""
    spec, dweight, dbias = plan.spec, None, None
    if grad is not None and fork_grad is not None and spec.fork:
        grad, fork_grad = grad + fork_grad, None
    with torch.enable_grad():
        t = t._replace(x=rows.with_held_bias(t)) if spec.held_bias and t.x is not None else t

    def rest(total: Tensor, weight: Any, bias: Any) -> Tensor:
        total = total.to(accumulator(total.dtype))
        bias = bias if saved.bias is None else saved.bias + (bias - bias.detach())
        y = spec.norm.row.reference(spec.norm, Operands(total, weight=weight, bias=bias, eps=t.eps))
        return activations.reference(y, spec.activation, t.slope)

    if grad is not None and (spec.norm.kind != "no" or spec.activation):
        with torch.enable_grad():
            total = t.sum if t.sum is not None else rows.scaled(t) + t.stream if spec.stream else rows.scaled(t)
        needed = [needs.x or needs.stream or needs.branch_scale or needs.held_bias, needs.weight, needs.bias]
        wide = grad.to(accumulator(grad.dtype))
        grad, dweight, dbias = reference_gradients(rest, [total, t.weight, t.bias], needed, wide)
    dsum = grad if fork_grad is None else fork_grad if grad is None else grad + fork_grad
    if dsum is None:
        return Gradients(weight=dweight, bias=dbias)
    dx, dscale = rows.scaled(t._replace(x=dsum)), None
    if needs.branch_scale:
        terms = rows.scaled(t._replace(x=dsum * t.x, branch_scale=None))
        dscale = terms.sum_to_size(rows.over_rows(t.branch_scale, terms).shape).reshape(t.branch_scale.shape)
    dheld = dx.sum_to_size(dx.shape[-1:]) if needs.held_bias else None
    found = Gradients(dx, weight=dweight, bias=dbias, stream=dsum, branch_scale=dscale, held_bias=dheld)
    return Gradients(*[one if need else None for one, need in zip(found, needs, strict=True)])


def _standardized(norm: Norm, x: Tensor, eps: float) -> Tensor:
    """On the CPU, PyTorch's own backward misreads some channels-last gradients of a single sample."""
    rows = x.reshape(len(x), norm.groups or x.shape[1], -1)
    variance, mean = torch.var_mean(rows, 2 if norm.by_sample else (0, 2), correction=0, keepdim=True)
    return ((rows - mean) * torch.rsqrt(variance + eps)).view(x.shape)
