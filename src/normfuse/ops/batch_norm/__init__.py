"""Batch norm with its residual and activation."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from normfuse.ops.batch_norm import function, ranks, twin
from normfuse.ops.batch_norm.checks import check_batch_norm
from normfuse.ops.batch_norm.plan import Maybe, Plan, output_strides
from normfuse.ops.batch_norm.registered import RegisteredPlan
from normfuse.ops.shared import checks
from normfuse.ops.shared.memory import conform, same_places
from normfuse.runtime import backend, compiler, notes, torch_private
from normfuse.runtime.plans import GuardedPlans
from normfuse.runtime.profiles import Profile


class Route(NamedTuple):
    plan: Plan | str
    """The kernels' plan, or the reason that PyTorch runs."""
    fuses_residual: bool = True
    """False where the residual broadcasts, promotes or has other strides: PyTorch then adds it and activates."""
    ready: bool = True
    """Whether the kernels can use every tensor as it is, with no copy."""

    def describe(self) -> tuple[str | None, str | None]:
        """The kernels' route, and what they leave to PyTorch and why."""
        if isinstance(self.plan, str):
            return None, self.plan
        return self.plan.route, None if self.fuses_residual else "the residual differs in shape, dtype or strides"


_routes: GuardedPlans[Route] = GuardedPlans()


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
    activation: str | None = None,
    negative_slope: float = 0.01,
    process_group: Any = None,
) -> Tensor:
    """`activation(F.batch_norm(...) + residual)`, fused.

    Args:
        input, running_mean, running_var, weight, bias, training, momentum, eps: as for `F.batch_norm`.
        residual: added before the activation. It broadcasts and promotes as `+` does.
        activation: None, "relu", "relu6", "leaky_relu", "silu", "gelu" or "hardswish".
        negative_slope: the slope of "leaky_relu".
        process_group: in training, take the statistics over the data of all ranks of this group.
    """
    arguments = (input, running_mean, running_var, weight, bias, training, momentum, eps)
    return chain(*arguments, residual, activation, negative_slope, group=process_group)


def chain(
    x: Tensor,
    running_mean: Maybe,
    running_var: Maybe,
    weight: Maybe,
    bias: Maybe,
    training: bool,
    momentum: float,
    eps: float,
    residual: Maybe,
    activation: str | None,
    slope: float,
    counter: Maybe = None,
    fork: bool = False,
    stock: bool = False,
    group: Any = None,
    shortcut: Maybe = None,
) -> Any:
    """`batch_norm` with what modules and fused graphs need besides.

    Args:
        counter: a batch counter to increment.
        fork: return the output twice. Neither may be written to, and each gets only its own users' gradient.
        stock: leave bad arguments to PyTorch, so that the caller gets PyTorch's own exception.
        group: a process group. A graph gives its name.
        shortcut: the table of a deferred batch norm, which the residual has yet to go through.
    """
    arguments = (x, running_mean, running_var, weight, bias, training, momentum, eps, residual, activation, slope)
    world = 1
    if group is not None:
        group = torch_private.named_group(group) if stock and isinstance(group, str) else group
        world = ranks.world_size(group, training)
        group = group if world > 1 else None
    traced = torch_private.must_use_twin()
    if traced and (group is not None or not compiler.records((x, residual), momentum, eps, slope)):
        if not stock:
            check_batch_norm(*arguments, world)
        if group is None and compiler.keeps_whole(x, momentum, eps, slope):
            return compiler.call("batch_norm", *arguments, counter, fork, True)
        plan: Plan | str = backend.TRACED
    else:
        found = route(*arguments, counter, stock, world, None if shortcut is None else "adds a shortcut", traced)
        plan, fuses_residual, ready = found
        if (heard := notes.listener.get()) is not None:
            heard.append(notes.Note(*found.describe()))
    if isinstance(plan, str):
        if counter is not None:
            counter.add_(1)
        if group is None:
            y = F.batch_norm(x, running_mean, running_var, weight, bias, bool(training), momentum, eps)
        elif torch.compiler.is_dynamo_compiling():
            compiler.prepare()
            y = compiler.call("across_ranks", *arguments[:8], group.group_name)
        else:
            y = ranks.TwinAcrossRanks.apply(x, weight, bias, (running_mean, running_var, momentum, eps, group))
    else:
        buffers, scalars = (running_mean, running_var, counter), (float(momentum), float(eps), float(slope))
        added = residual if fuses_residual else None
        run = _run if ready and not x.is_neg() and (added is None or not added.is_neg()) else _run_on_copies
        y = run(x, weight, bias, added, (plan, buffers, scalars, fork and fuses_residual, group, shortcut))
        if counter is not None:
            torch.autograd.graph.increment_version(counter)
        if fuses_residual:
            return y
    out = twin.add_and_activate(y, residual, activation, slope)
    return (out, out) if fork else out


def across_ranks(*arguments: Any) -> Tensor:
    """The arguments of `F.batch_norm`, and a process group's name."""
    return chain(*arguments[:8], None, None, 0.0, None, False, True, arguments[8])  # type: ignore[call-arg]


compiler.OPERATORS.update(batch_norm=chain, across_ranks=across_ranks)


def _run(x: Tensor, weight: Maybe, bias: Maybe, residual: Maybe, call: tuple) -> Any:
    plan, buffers, scalars, fork, group, shortcut = call
    if plan.differentiable:
        checks.saveable(x, residual if plan.saves_residual else None)
        return function.apply(x, weight, bias, residual, call)
    out = plan.forward(x, weight, bias, residual, buffers, scalars, group, shortcut)[0]
    return (out, out) if fork else out


def _run_on_copies(x: Tensor, weight: Maybe, bias: Maybe, residual: Maybe, call: tuple) -> Any:
    plan, (*running, counter), *rest = call
    weight, bias, *copies = (None if tensor is None else conform(tensor, (1,)) for tensor in (weight, bias, *running))
    residual = None if residual is None else residual.resolve_neg()
    out = _run(conform(x, plan.strides), weight, bias, residual, (plan, (*copies, counter), *rest))
    for buffer, copy in zip(running, copies, strict=True):
        if plan.training and copy is not buffer:
            buffer.data.copy_(copy)  # Like PyTorch's batch norm, this leaves the version counter alone.
    return out


def route(
    x: Tensor,
    running_mean: Maybe,
    running_var: Maybe,
    weight: Maybe,
    bias: Maybe,
    training: bool,
    momentum: float,
    eps: float,
    residual: Maybe,
    activation: str | None,
    slope: float,
    counter: Maybe,
    stock: bool,
    world: int = 1,
    role: str | None = None,
    traced: bool = False,
) -> Route:
    """Checks the arguments and plans the call: once for each signature, or each time if it is `traced`."""
    tensors = (x, running_mean, running_var, weight, bias, residual, counter)
    others = (
        training, type(momentum), eps, activation, type(slope), stock, world, role, torch.is_grad_enabled(),
        backend.settings(), type(training),
    )  # fmt: skip
    try:
        if not traced:
            return _routes.find(tensors, others)
    except LookupError:
        pass
    try:
        check_batch_norm(
            x, running_mean, running_var, weight, bias, training, momentum, eps, residual, activation, slope, world
        )
    except (TypeError, ValueError, RuntimeError) as error:
        if stock:
            return Route(str(error))
        raise
    per_channel = (weight, bias, running_mean, running_var)

    def make(profile: Profile) -> Route:
        strides = output_strides(x, weight, bias)
        fuses = residual is None or (
            (residual.shape, residual.dtype, residual.device) == (x.shape, x.dtype, x.device)
            and same_places(x.shape, residual.stride(), strides)
        )
        inputs = (x, weight, bias, residual if fuses else None)
        plan = (RegisteredPlan if traced else Plan)(
            profile,
            x,
            strides,
            training=bool(training),
            activation=activation if fuses else None,
            residual=fuses and residual is not None,
            differentiable=torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in inputs),
            world=world,
            deferred=role == "deferred",
        )
        ready = same_places(x.shape, x.stride(), strides) and all(t is None or t.stride() == (1,) for t in per_channel)
        if traced and not all(tensor is None or tensor.stride() == (1,) for tensor in per_channel[2:]):
            return Route("the running statistics have gaps")
        return Route(plan, fuses, ready)

    if counter is not None and (counter.device, counter.dtype, counter.numel()) != (x.device, torch.int64, 1):
        found: Route | str = "the batch counter is not one int64 on the input's device"
    else:
        found = backend.plan_or_reason(make, x, *per_channel, residual)
    found = Route(found) if isinstance(found, str) else found
    return found if traced else _routes.remember(tensors, others, found)
