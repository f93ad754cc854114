"""Runs any route's plan, under the one autograd function."""

from typing import Any

import torch
from torch import Tensor

from normfuse.ops.chain import partial, ranks, reference
from normfuse.ops.chain.operands import Gradients, Operands, Result
from normfuse.ops.chain.plan import Plan, Saved
from normfuse.ops.shared import checks
from normfuse.ops.shared.memory import conform, same_places
from normfuse.runtime.compat.autograd import direct_apply, has_saved_tensor_hooks, needs_reference_backward

_PER_CHANNEL = (
    "conv_bias", "input_bias", "weight", "bias", "running_mean", "running_var", "slopes", "drop_scale", "branch_scale",
)  # fmt: skip


def is_ready(plan: Plan, t: Operands) -> bool:
    return (
        t.x.dtype == plan.dtype
        and same_places(t.x.shape, t.x.stride(), plan.input_strides)
        and all(getattr(t, name) is None or getattr(t, name).is_contiguous() for name in _PER_CHANNEL)
        and not any(tensor is not None and tensor.is_neg() for tensor in t.tensors)
        and all(type(value) is float for value in t.scalars)
    )


def to_copy(plan: Plan, t: Operands) -> tuple[str, ...]:
    """For `Plan.copied`."""
    spec, cast = plan.spec, checks.autocasts(t.x)
    unsaved = {"weight": spec.norm.row.copies_weight, "input_bias": spec.pre_activation, "slopes": cast}
    if spec.norm.row.is_trailing and t.weight is not None:  # Autocast widens it.
        unsaved["weight"] = cast and t.weight.element_size() == 2 and not spec.modulated
    unsaved["conv_weight"] = t.conv_weight is not None and t.conv_weight.dtype != plan.dtype
    stands_for_eager = spec.replaces_eager and plan.differentiable
    return tuple(name for name, holds in unsaved.items() if holds and stands_for_eager and getattr(t, name) is not None)


def _made_ready(plan: Plan, t: Operands) -> Operands:
    return t._replace(
        x=conform(t.x.to(plan.dtype), plan.input_strides),
        conv_weight=None if t.conv_weight is None else t.conv_weight.resolve_neg(),
        residual=None if t.residual is None else t.residual.resolve_neg(),
        stream=None if t.stream is None else t.stream.resolve_neg(),
        momentum=float(t.momentum),
        eps=float(t.eps),
        slope=float(t.slope),
        **{name: _dense(getattr(t, name)) for name in _PER_CHANNEL if getattr(t, name) is not None},
    )


def _dense(tensor: Tensor) -> Tensor:
    return tensor.resolve_neg().contiguous()


def run(plan: Plan, given: Operands) -> Result:
    t, spec = given if plan.ready else _made_ready(plan, given), plan.spec
    if plan.differentiable:
        checks.saveable(t.x if plan.saves_input else None, t.residual if plan.saves_residual else None)
        t = t._replace(**{name: getattr(t, name).clone() for name in plan.copied}) if plan.copied else t
        results: list[Result] = []
        _apply((plan, t, results), *t.inputs)
        [result] = results  # Its tensors are the function's outputs.
    else:
        result, _ = _forward(plan, t)
        result = result._replace(fork=result.out) if spec.fork and not spec.fork_dtype else result
    if spec.passes_input and not (plan.differentiable and t.x.requires_grad and t.x is given.x):
        result = result._replace(input=given.x)
    if t.counter is not None:
        torch.autograd.graph.increment_version(t.counter)
    if t is not given and plan.training:
        for buffer, copy in zip(given.buffers, t.buffers, strict=True):
            if copy is not buffer:
                buffer.data.copy_(copy)  # Like PyTorch's batch norm, this leaves the version counter alone.
    return result


def _forward(plan: Plan, t: Operands) -> tuple[Result, Saved]:
    result, saved = plan.forward(t)
    return plan.defer(t, saved) if plan.spec.role == "deferred" else result, saved


class FusedChain(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple, *inputs: Tensor | None) -> Any:
        plan, t, results = call
        (result, saved), spec = _forward(plan, t), plan.spec
        x, residual = t.x if plan.saves_input else None, t.residual if plan.saves_residual else None
        conv_weight, weight, bias = (t.conv_weight, t.weight, t.bias) if plan.saves_parameters else (None, None, None)
        stream, total = t.stream if plan.saves_stream else None, result.sum if plan.saves_sum else None
        tensors = (x, conv_weight, weight, residual, t.slopes, t.drop_scale, stream, t.branch_scale, total, *saved)
        ctx.save_for_backward(*tensors)
        # A saved-tensor hook may hand back other strides, and so may an assignment to an input's `.data`.
        strides = [v is not None and v.stride() for v in (tensors if has_saved_tensor_hooks() else (x, conv_weight))]
        # The biases are not saved: eager lets a script overwrite one, and backward takes the norm's from its table.
        ctx.call = plan, strides, t.conv_bias, t.input_bias, t.held_bias, bias, t.eps, t.slope, t.group
        if spec.returns_sum:
            ctx.set_materialize_grads(False)
            if not any(v is not None and v.requires_grad for v in (t.x, t.stream, t.branch_scale, t.held_bias)):
                ctx.mark_non_differentiable(result.sum)
            results.append(result)
            return result.out, result.sum
        if not (spec.fork or spec.passes_input):
            ctx.set_materialize_grads(t.group is not None)  # As in SyncBatchNorm, the other ranks wait for zeros.
            results.append(result)
            return result.out
        # Two names for one memory: their gradients arrive apart, and the kernel adds them in registers.
        ctx.set_materialize_grads(False)
        second = result.fork if spec.fork_dtype else (result.out if spec.fork else t.x).detach()
        results.append(Result(result.out, second) if spec.fork else result._replace(input=second))
        return result.out, second

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, fork_grad: Tensor | None = None) -> tuple[Tensor | None, ...]:
        plan: Plan
        plan, strides, conv_bias, input_bias, held_bias, bias, eps, slope, group = ctx.call
        if grad is None and fork_grad is not None and plan.spec.fork:
            grad, fork_grad = fork_grad.to(plan.out_dtype), None
        if grad is None and (fork_grad is None or not plan.spec.returns_sum):
            return None, *Gradients(fork_grad)
        needs, is_whole = Gradients._make(ctx.needs_input_grad[1:]), True
        try:
            tensors = list(ctx.saved_tensors)
        except RuntimeError as error:
            (tensors, needs), strides, is_whole = partial.unpack(ctx, plan, needs, error), (), False
        for place, steps in enumerate(strides):
            if steps and tensors[place].stride() != steps:
                tensors[place] = conform(tensors[place], steps)
        x, conv_weight, weight, residual, slopes, drop_scale, stream, branch_scale, total, *kept = tensors
        saved = plan.saved_type._make(kept)
        t = Operands(
            x, conv_weight, conv_bias, weight, bias, residual,
            eps=eps, slope=slope, group=group, slopes=slopes, drop_scale=drop_scale, input_bias=input_bias,
            stream=stream, branch_scale=branch_scale, held_bias=held_bias, sum=total,
        )  # fmt: skip
        if not is_whole:
            return None, *partial.backward(plan, grad, fork_grad, t, saved, needs)
        if plan.spec.norm.row.is_trailing and (grad is None or needs_reference_backward(plan, grad, fork_grad)):
            return None, *reference.backward_along_rows(plan, grad, fork_grad, t, saved, needs)
        assert grad is not None
        if needs_reference_backward(plan, grad, fork_grad):
            if t.group is not None:
                ranks.refuse_second_derivative()
            if fork_grad is not None and plan.spec.passes_input:
                found = reference.backward(plan, grad, t, saved, needs)
                return None, *found._replace(x=found.x + fork_grad)
            return None, *reference.backward(plan, grad if fork_grad is None else grad + fork_grad, t, saved, needs)
        grad = plan.readable(grad)
        if fork_grad is not None:
            fork_grad = plan.readable(fork_grad)
        if (fork_grad is None or plan.spec.passes_input) and needs.residual and plan.activation is None:
            found = plan.backward(grad, fork_grad, t, saved, needs._replace(residual=False))
            return None, *found._replace(residual=grad)
        return None, *plan.backward(grad, fork_grad, t, saved, needs)


_apply = direct_apply(FusedChain)
