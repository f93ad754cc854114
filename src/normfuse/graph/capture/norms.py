"""Where a model's norms and convolutions are, which decides what is traced."""

import collections
import inspect
import types
from collections.abc import Iterator
from typing import Any

from torch import nn

from normfuse.ops.chain.norms import NORMS
from normfuse.runtime.compat.modules import is_compiled, is_convolution
from normfuse.runtime.switches import is_skipped

FEWEST_CONVOLUTIONS = 3
"""A part with no norm needs this many to gain from their layout, as a detector's head does."""
FEWEST_PARAMETERS = 6
"""A block that is repeated needs this many to gain from replay, as a transformer's layer does."""
_SETTINGS = (int, float, str, tuple, types.FunctionType, types.BuiltinFunctionType)


def kind_of_norm(module: nn.Module) -> str | None:
    """The name of its operator, if it is a norm that is worth a region by itself.

    A layer norm is not: it gains only with the sums and casts around it, in the block that holds it.
    """
    kinds = (kind for kind, row in NORMS.items() if not row.is_trailing and row.is_module(module))
    return next((f"{kind}_norm" for kind in kinds), None)


def holders(model: nn.Module) -> list[nn.Module]:
    """The modules in `model` that are or hold a norm, convolutions or repeated blocks, compiled and skipped aside."""
    held: dict[nn.Module, int] = {}
    repeated = {block for blocks in _repeated(model) for block in blocks}

    def visit(module: nn.Module) -> int:
        if module not in held:
            held[module] = 0
            if not (is_compiled(module) or is_skipped(module)):
                held[module] = (FEWEST_CONVOLUTIONS if module in repeated else _weight(module)) + sum(
                    map(visit, module.children())
                )
        return held[module]

    visit(model)
    return [module for module, count in held.items() if count >= FEWEST_CONVOLUTIONS]


def _repeated(model: nn.Module) -> Iterator[list[nn.Module]]:
    for module in model.modules():
        if isinstance(module, nn.ModuleList | nn.Sequential):
            by_class = collections.defaultdict[type, list[nn.Module]](list)
            for block in module.children():
                by_class[type(block)] += [block] * (len(list(block.parameters())) >= FEWEST_PARAMETERS)
            yield from (blocks for blocks in by_class.values() if len(blocks) > 1)


def equal_blocks(model: nn.Module) -> Iterator[list[nn.Module]]:
    """Those that one trace will probably serve. Dynamo's guards still check each call."""
    for blocks in _repeated(model):
        by_form = collections.defaultdict(list)
        for block in blocks:
            by_form[tuple(map(_form, block.modules()))].append(block)
        yield from by_form.values()


def _form(module: nn.Module) -> tuple[Any, ...]:
    settings = [item for item in vars(module).items() if isinstance(item[1], _SETTINGS)]
    shapes = [tensor.shape for tensor in module.parameters(recurse=False) if not nn.parameter.is_lazy(tensor)]
    return type(module), repr([item for item in settings if item[0] != "training"]), *shapes


def _weight(module: nn.Module) -> int:
    return FEWEST_CONVOLUTIONS if kind_of_norm(module) else is_convolution(module)


def is_holder(value: Any) -> bool:
    return isinstance(value, nn.Module) and any(map(kind_of_norm, value.modules()))


def has_forward(module: nn.Module) -> bool:
    return inspect.getattr_static(module, "forward") is not nn.Module.forward


def calls_norms_itself(module: nn.Module) -> bool:
    """Whether norms are its own children, or those of a list or dict of modules that is."""
    return any(kind_of_norm(c) or (not has_forward(c) and calls_norms_itself(c)) for c in module.children())
