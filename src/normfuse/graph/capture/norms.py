"""Where a model's norms are, which decides what is traced."""

import inspect
from typing import Any

from torch import nn

from normfuse.runtime.compat.modules import is_batch_norm, is_compiled


def holders(model: nn.Module) -> list[nn.Module]:
    """The modules in `model` that are, or that hold, a norm with kernels. Compiled parts are not looked into."""
    holds: dict[nn.Module, bool] = {}

    def visit(module: nn.Module) -> bool:
        if module not in holds:
            holds[module] = False
            if not is_compiled(module):
                holds[module] = any([is_batch_norm(module), *map(visit, module.children())])
        return holds[module]

    visit(model)
    return [module for module, found in holds.items() if found]


def is_holder(value: Any) -> bool:
    return isinstance(value, nn.Module) and any(map(is_batch_norm, value.modules()))


def has_forward(module: nn.Module) -> bool:
    return inspect.getattr_static(module, "forward") is not nn.Module.forward


def calls_norms_itself(module: nn.Module) -> bool:
    """Whether norms are its own children, or those of a list or dict of modules that is."""
    return any(is_batch_norm(c) or (not has_forward(c) and calls_norms_itself(c)) for c in module.children())
