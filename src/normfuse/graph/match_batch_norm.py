"""Finds chains of batch norm, residual and activation that can run as one operator."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from normfuse.graph import effects
from normfuse.ops import activations, batch_norm, pool
from normfuse.runtime.torch_private import example_value


class BatchNormCall(NamedTuple):
    """The arguments of `F.batch_norm`."""

    input: Any
    running_mean: Any
    running_var: Any
    weight: Any = None
    bias: Any = None
    training: Any = False
    momentum: Any = 0.1
    eps: Any = 1e-5


@dataclass
class Chain:
    call: BatchNormCall
    nodes: list[Node]
    """From the batch norm to the chain's result."""
    position: Node
    """Where the fused operator runs: at the add if there is one, else at the batch norm."""
    increment: Node | None
    """The update of `num_batches_tracked`."""
    group: str | None = None
    """The name of the process group that the statistics span."""
    residual: Node | None = None
    activation: str | None = None
    slope: Any = 0.0
    pooled: bool = False
    remark: str | None = None
    """Why the chain does not go further, where that may surprise."""

    @property
    def ops(self) -> tuple[str, ...]:
        names = ("batch_norm", "add" if self.residual else None, self.activation, "max_pool" if self.pooled else None)
        return tuple(name for name in names if name)

    @property
    def counter(self) -> Any:
        return self.increment.args[0] if self.increment else None


def _plain(name: str) -> Callable[..., tuple[str, Any]]:
    return lambda input, inplace=False: (name, 0.0)


def _leaky_relu(input: Any, negative_slope: Any = 0.01, inplace: bool = False) -> tuple[str, Any] | None:
    return None if isinstance(negative_slope, Node) else ("leaky_relu", negative_slope)


def _hardtanh(input: Any, min_val: Any = -1, max_val: Any = 1, inplace: bool = False) -> tuple[str, Any] | None:
    return ("relu6", 0.0) if (min_val, max_val) == (0, 6) else None


_ACTIVATIONS: dict[Any, Any] = {
    **dict.fromkeys((F.relu, torch.relu, torch.relu_, "relu", "relu_"), _plain("relu")),
    **dict.fromkeys((F.leaky_relu, F.leaky_relu_), _leaky_relu),
    **dict.fromkeys((F.hardtanh, F.hardtanh_), _hardtanh),
    F.relu6: _plain("relu6"),
    F.silu: _plain("silu"),
    F.hardswish: _plain("hardswish"),
    F.gelu: lambda input, approximate="none": ("gelu", 0.0) if approximate == "none" else None,
}
_ADDS = (operator.add, operator.iadd, torch.add, "add", "add_")


def match_chain(node: Node) -> Chain | None:
    """The longest chain that starts at `node`, if that is a batch norm."""
    if node.op != "call_function" or node.target not in (F.batch_norm, batch_norm.across_ranks):
        return None
    chain = Chain(BatchNormCall(*node.args[:8], **node.kwargs), [node], node, _increment_before(node), *node.args[8:])  # type: ignore[arg-type]
    user = _sole_user(chain)
    if user is not None and user.target in _ADDS and len(user.args) == 2 and not user.kwargs:
        residual = user.args[1] if user.args[0] is node else user.args[0]
        chain.remark = _why_not_added(chain, user, residual)
        if chain.remark:
            return chain
        chain.residual, chain.position = residual, user  # type: ignore[assignment]
        chain.nodes.append(user)
        user = _sole_user(chain)
    if user is not None and user.target in _ACTIVATIONS:
        found = _ACTIVATIONS[user.target](*user.args, **user.kwargs)
        if found and found[0] not in activations.GATED and _overwritten_later(chain, user):
            chain.remark = "the residual is overwritten later, and this activation's backward would need it"
        elif found:
            chain.activation, chain.slope = found
            chain.nodes.append(user)
    return chain


def match_pool(chain: Chain) -> tuple[Any, ...] | None:
    """Extends a chain by the max-pool that alone reads it, and returns that pool's window."""
    value = example_value(chain.nodes[0])
    if chain.residual is not None or chain.group or value.dim() != 4 or not statically_known_true(value.stride(1) == 1):
        return None
    user = _sole_user(chain)
    if user is None or user.target not in (F.max_pool2d, torch.max_pool2d) or user.all_input_nodes != chain.nodes[-1:]:
        return None
    if not effects.is_tensor(user) or not user.args:  # It returns the indices too.
        return None
    chain.nodes.append(user)
    chain.pooled = True
    return pool.as_window(*user.args[1:6], **{name: v for name, v in user.kwargs.items() if name != "return_indices"})


def _increment_before(node: Node) -> Node | None:
    before = node.prev
    if before.target != "add_" or before.users or before.kwargs or before.args[1:] != (1,):
        return None
    counter: Any = before.args[0]
    value = example_value(counter)
    return before if counter.op == "placeholder" and value.dtype == torch.int64 and value.dim() == 0 else None


def _sole_user(chain: Chain) -> Node | None:
    last = chain.nodes[-1]
    if len(last.users) != 1:
        if any(user.target in _ACTIVATIONS for user in last.users):
            chain.remark = "the value before the activation is used elsewhere too"
        return None
    [user] = last.users
    if not effects.is_call(user):
        return None
    if any(map(effects.is_barrier, effects.between(last, user))):
        if user.target in _ADDS or user.target in _ACTIVATIONS:
            chain.remark = "a change of mode, or an operator with unknown effects, ends the chain"
        return None
    return user


def _why_not_added(chain: Chain, add: Node, residual: Any) -> str | None:
    start, call = chain.nodes[0], chain.call
    if not effects.is_tensor(residual) or residual is start:
        return "what is added is not another tensor"
    ours, theirs = example_value(start), example_value(residual)
    if (ours.dtype, ours.device) != (theirs.dtype, theirs.device) or not effects.same_shape(start, residual):
        return "the residual broadcasts or promotes"
    # A sum takes its first operand's strides, and the fused operator those of the batch norm.
    if add.args[0] is residual and not effects.may_be_equal(_strides(ours), _strides(theirs)):
        return "the residual has other strides"
    if effects.overwritten(add) is residual and not _is_private(residual, add):
        return "the sum overwrites a residual that can be seen elsewhere"
    buffers = (call.running_mean, call.running_var, chain.counter)
    for crossed in effects.between(start, add):
        if effects.may_write(crossed, (call.input, call.weight, call.bias)) or effects.may_touch(crossed, buffers):
            return "an operator before the add may touch the batch norm's tensors"
        if (
            chain.group
            and effects.is_call(crossed)
            and (crossed.target is start.target or not effects.is_known(crossed))
        ):
            return "collectives must run in the same order on every rank"
    return None


def _strides(tensor: torch.Tensor) -> list[Any]:
    return [
        step for size, step in zip(tensor.shape, tensor.stride(), strict=True) if not statically_known_true(size == 1)
    ]


def _is_private(value: Any, add: Node) -> bool:
    """Whether nothing would notice if `add` left `value` unwritten."""
    if not all(user is add or effects.is_fresh(user) for user in value.users):
        return False
    base = effects.overwritten(value)
    return _is_private(base, value) if base else effects.is_fresh(value)


def _overwritten_later(chain: Chain, activation: Node) -> bool:
    """Whether the residual may be written after the add. The fused sum itself lies in new memory."""
    if chain.residual is None or effects.overwritten(chain.position) is chain.residual:
        return False
    later = effects.between(chain.position)
    return any(node is not activation and effects.may_write(node, [chain.residual]) for node in later)
