"""A chain's stages, from the outermost in, and how PyTorch runs each around the rest.

Where no route takes a chain, PyTorch runs its outermost stage and the rest is tried again.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from normfuse.ops import activations
from normfuse.ops.chain import ranks, rows
from normfuse.ops.chain.norms import over_positions
from normfuse.ops.chain.operands import Operands, Result
from normfuse.ops.chain.spec import GLOBAL_POOL, ChainSpec
from normfuse.ops.layout import wrappers
from normfuse.ops.layout.form import has_channels_last
from normfuse.ops.shared.autograd import no_gradients
from normfuse.runtime import tracing
from normfuse.runtime.compat.autograd import direct_apply, may_be_interrupted
from normfuse.runtime.compat.modes import recording_for_compiler, transformed

Rest = Callable[[Operands], Result]


class Stage(NamedTuple):
    name: str
    is_in: Callable[[ChainSpec], Any]
    without: Callable[[ChainSpec], ChainSpec]
    run: Callable[[ChainSpec, Operands, Rest], Result]
    is_free: bool = False
    """Whether it makes no pass over the data, so that no kernel needs to have it."""


def _gate(spec: ChainSpec, t: Operands, rest: Rest) -> Result:
    return rest(t._replace(x=t.x * over_positions(t.branch_scale, t.x), branch_scale=None))


def _conv(spec: ChainSpec, t: Operands, rest: Rest) -> Result:
    y = wrappers.convolve(spec.conv, t.x, t.conv_weight, t.conv_bias)
    return rest(t._replace(x=y, conv_weight=None, conv_bias=None))


def _unversioned(buffer: Tensor) -> Tensor:
    """Like PyTorch's batch norm, leave the version counter alone: an earlier call may have saved this buffer."""
    return buffer if tracing.is_for_compiler() else buffer.data


def _finished(spec: ChainSpec, out: Tensor) -> Result:
    out = out.to(getattr(torch, spec.dtype)) if spec.dtype else out
    return Result(out, out.to(getattr(torch, spec.fork_dtype)) if spec.fork_dtype else out if spec.fork else None)


def _unfinished(spec: ChainSpec, **others: Any) -> ChainSpec:
    return spec._replace(fork=False, dtype=None, fork_dtype=None, **others)


def _average(spec: ChainSpec, t: Operands, rest: Rest) -> Result:
    """The momentum is one over a counter on the device. So the rest takes the batch's own statistics."""
    mean, variance = t.running_mean.clone(), t.running_var.clone()
    try:
        return rest(t._replace(running_mean=mean, running_var=variance, momentum=1.0))
    finally:  # A checkpoint ends its recomputation with an exception, once the norm has saved its tensors.
        count = t.counter.to(torch.promote_types(mean.dtype, torch.float32)).clamp_min(1)
        for average, value in ((t.running_mean, mean), (t.running_var, variance)):
            _unversioned(average).copy_(torch.lerp(average.to(count.dtype), value.to(count.dtype), 1 / count))


class _ZeroGradient(torch.autograd.Function):
    """`x` in the place of `x + bias`. The bias gets its exact gradient, which is zero."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.bias = bias.shape, bias.dtype
        return x.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return no_gradients(ctx)
        shape, dtype = ctx.bias
        return grad, torch.zeros(shape, dtype=dtype, device=grad.device)


_with_zero_gradient = direct_apply(_ZeroGradient)


def _added_bias(spec: ChainSpec, t: Operands, rest: Rest) -> Result:
    bias = t.input_bias if spec.norm.float32_out else t.input_bias.to(t.x.dtype)
    return rest(t._replace(x=t.x + over_positions(bias, t.x), input_bias=None))


def _cancelled_bias(spec: ChainSpec, t: Operands, rest: Rest) -> Result:
    """A training batch norm takes the bias away again, so it is never added. It only updates the running mean."""
    x, bias = t.x, t.input_bias
    # A checkpoint's recomputation may stop before the mean has moved.
    if may_be_interrupted() or (transformed() and not recording_for_compiler()):
        return _added_bias(spec, t, rest)
    linked = _with_zero_gradient(x, bias) if bias.requires_grad and torch.is_grad_enabled() else x
    out = rest(t._replace(x=linked, input_bias=None))
    if t.running_mean is not None and x.numel():
        _unversioned(t.running_mean).add_(bias.detach().to(x.dtype), alpha=t.momentum)  # Rounded as autocast would.
    return out


def _scaled_branch(spec: ChainSpec, t: Operands, rest: Rest) -> Result:
    return rest(t._replace(x=rows.scaled(t), branch_scale=None, drop_scale=None))


def _added_stream(spec: ChainSpec, t: Operands, rest: Rest) -> Result:
    total = t.stream + t.x if spec.stream == "left" else t.x + t.stream
    return rest(t._replace(x=total, stream=None))._replace(sum=total)


def _pass_input(spec: ChainSpec, t: Operands, rest: Rest) -> Result:
    return rest(t)._replace(input=t.x, moments=t.x.new_empty((4, 0)))


def _pool(spec: ChainSpec, t: Operands, rest: Rest) -> Result:
    y = rest(t._replace(destination=None)).out
    return _finished(spec, wrappers.global_max(y) if spec.pool == GLOBAL_POOL else F.max_pool2d(y, *spec.pool or ()))


def _pre_activation(spec: ChainSpec, t: Operands, rest: Rest) -> Result:
    assert spec.pre_activation is not None
    return rest(t._replace(x=activations.reference(t.x, *spec.pre_activation)))


def _ending(spec: ChainSpec, t: Operands, rest: Rest) -> Result:
    y = rest(t._replace(residual=None, destination=None, slopes=None, drop_scale=None)).out
    y = y * over_positions(t.drop_scale[:, None], y).to(y.dtype) if spec.drop_path else y
    z, slope = y + t.residual if spec.residual else y, t.slope if t.slopes is None else t.slopes
    return _finished(spec, activations.reference(z, spec.activation, slope))


def _norm(spec: ChainSpec, t: Operands, rest: Rest) -> Result:
    if t.counter is not None:
        t.counter.add_(1)
    if spec.norm.synchronized:
        return _finished(spec, ranks.ReferenceAcrossRanks.apply(t.x, t.weight, t.bias, t))
    return _finished(spec, normalized(spec, t))


def normalized(spec: ChainSpec, t: Operands) -> Tensor:
    """The norm alone, with its weight and bias."""
    norm, x = spec.norm, t.x.float() if spec.norm.float32_out else t.x
    if spec.modulated and not norm.row.is_trailing:
        y = normalized(spec._replace(modulated=False), t._replace(weight=None, bias=None))
        return (y * over_positions(t.weight, x) + over_positions(t.bias, x)).to(y.dtype)
    y = norm.row.reference(norm, t._replace(x=x))
    reorders = spec.keeps_order and norm.row.by_sample and has_channels_last(x)
    return y.movedim(1, -1).contiguous().movedim(-1, 1) if reorders else y


def _plain(field: str, run: Any, nothing: Any = None) -> Stage:
    return Stage(field, lambda s: getattr(s, field), lambda s: s._replace(**{field: nothing}), run)


def _unbiased(spec: ChainSpec) -> ChainSpec:
    return spec._replace(input_bias=False, embedding=False)


STAGES = (
    _plain("passes_input", _pass_input, False),
    Stage(
        "average", lambda s: s.norm.cumulative, lambda s: s._replace(norm=s.norm._replace(cumulative=False)),
        _average, is_free=True,
    ),
    _plain("gated", _gate, False),
    _plain("conv", _conv),
    Stage("cancelled bias", lambda s: s.input_bias and s.cancels_bias, _unbiased, _cancelled_bias, is_free=True),
    Stage("input_bias", lambda s: s.input_bias, _unbiased, _added_bias),
    _plain("held_bias", lambda s, t, rest: rest(t._replace(x=rows.with_held_bias(t), held_bias=None)), False),
    Stage(
        "branch", lambda s: s.branch_scale or s.branch_drop,
        lambda s: s._replace(branch_scale=False, branch_drop=False), _scaled_branch,
    ),
    Stage("stream", lambda s: s.stream, lambda s: s._replace(stream=None, returns_sum=False), _added_stream),
    _plain("pre_activation", _pre_activation),
    Stage("pool", lambda s: s.pool, lambda s: _unfinished(s, pool=None), _pool),
    Stage(
        "ending", lambda s: s.residual or s.drop_path or s.activation is not None,
        lambda s: _unfinished(s, residual=False, drop_path=False, activation=None), _ending,
    ),
    Stage("norm", lambda s: True, lambda s: s, _norm),
)  # fmt: skip


def outermost(spec: ChainSpec) -> Stage:
    return next(stage for stage in STAGES if stage.is_in(spec))
