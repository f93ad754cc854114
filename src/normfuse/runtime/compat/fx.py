"""What Dynamo leaves in the graphs that it captures."""

from collections.abc import Callable
from typing import Any

import torch

from normfuse.runtime.compat.modes import restored_on_error
from normfuse.runtime.compat.names import find

CALLER = "calling module"
MODE_SWITCHES = [
    find(name, None)
    for name in ("amp.autocast_mode._enter_autocast", "amp.autocast_mode._exit_autocast", "_C._set_grad_enabled")
]
"""What Dynamo puts in a graph for `with autocast()` and `with no_grad()`."""


def example_value(node: torch.fx.Node) -> Any:
    """The fake tensor, or other value, that Dynamo saw at this node."""
    return node.meta.get("example_value")


def set_example_value(node: torch.fx.Node, value: Any) -> None:
    node.meta["example_value"] = value


def forward_of(module: torch.fx.GraphModule) -> Callable[..., Any]:
    """It leaves no mode switched if it raises."""
    # Until its code is first read, `forward` is a stand-in that takes every call through the module's machinery.
    _ = module.code
    switches = any(node.target in MODE_SWITCHES for node in module.graph.nodes)
    return restored_on_error()(module.forward) if switches else module.forward


def is_plain(example: torch.Tensor) -> bool:
    """Whether an example value stands for a dense tensor of no subclass."""
    return type(example) is torch._subclasses.FakeTensor and example.layout == torch.strided


def caller_of(node: torch.fx.Node) -> int | None:
    """The `id` of the module whose method made this node, if `fuse` traced it."""
    return node.meta.get(CALLER)


def is_buffer(placeholder: torch.fx.Node) -> bool:
    """Whether a graph input is a module's buffer. Dynamo names inputs after the path that it read them from."""
    return "_buffers_" in str(placeholder.target)


def is_wrapped_number(node: torch.fx.Node) -> bool:
    """Whether a graph input is a Python float that has changed between calls, which Dynamo passes in a CPU tensor."""
    argument: Any = node.meta.get("grapharg")
    return getattr(argument, "pass_arg_as_tensor", False) and not argument.is_tensor


def is_erased(node: torch.fx.Node) -> bool:
    return node._erased


def is_usage_log(target: Any) -> bool:
    """torchvision's operators report their first use, which tracing has done already."""
    return target is torch._C._log_api_usage_once


def is_higher_order(target: Any) -> bool:
    return isinstance(target, torch._ops.HigherOrderOperator)


def is_checkpoint(target: Any) -> bool:
    return is_higher_order(target) and target.name() == "tag_activation_checkpoint"


def has_checkpoint_context(body: torch.fx.GraphModule) -> bool:
    return "_checkpoint_context_fn" in body.meta
