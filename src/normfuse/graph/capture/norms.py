"""Where a model's norms and convolutions are, which decides what is traced."""

import inspect
from typing import Any

from torch import nn

from normfuse.ops.chain.norms import NORMS
from normfuse.runtime.compat.modules import is_compiled, is_convolution
from normfuse.runtime.switches import is_skipped

FEWEST_CONVOLUTIONS = 3
"""A part with no norm needs this many to gain from their layout, as a detector's head does."""


def kind_of_norm(module: nn.Module) -> str | None:
    """The name of its operator, if it is a norm that normfuse has kernels for."""
    return next((f"{kind}_norm" for kind, row in NORMS.items() if row.is_module(module)), None)


def holders(model: nn.Module) -> list[nn.Module]:
    """The modules in `model` that are or hold a norm, or hold convolutions. Compiled and skipped parts do not count."""
    held: dict[nn.Module, int] = {}

    def visit(module: nn.Module) -> int:
        if module not in held:
            held[module] = 0
            if not (is_compiled(module) or is_skipped(module)):
                held[module] = _weight(module) + sum(map(visit, module.children()))
        return held[module]

    visit(model)
    return [module for module, count in held.items() if count >= FEWEST_CONVOLUTIONS]


def _weight(module: nn.Module) -> int:
    return FEWEST_CONVOLUTIONS if kind_of_norm(module) else is_convolution(module)


def is_holder(value: Any) -> bool:
    return isinstance(value, nn.Module) and any(map(kind_of_norm, value.modules()))


def has_forward(module: nn.Module) -> bool:
    return inspect.getattr_static(module, "forward") is not nn.Module.forward


def calls_norms_itself(module: nn.Module) -> bool:
    """Whether norms are its own children, or those of a list or dict of modules that is."""
    return any(kind_of_norm(c) or (not has_forward(c) and calls_norms_itself(c)) for c in module.children())
