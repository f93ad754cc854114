"""Finds the parts that `skip` names, and marks them."""

import difflib
import fnmatch
from collections.abc import Iterable
from typing import Any

from torch import nn

from normfuse.runtime.switches import SKIPPED, skip_changes

Skip = nn.Module | type[nn.Module] | str


def resolve(model: nn.Module, skip: Any) -> set[nn.Module]:
    """The modules that stay out, with all that they hold."""
    items = [skip] if isinstance(skip, nn.Module | type | str) or not isinstance(skip, Iterable) else list(skip)
    named = dict(model.named_modules(remove_duplicate=False)) if items else {}
    return {part for item in items for module in _matches(item, named) for part in module.modules()}


def _matches(item: Any, named: dict[str, nn.Module]) -> list[nn.Module]:
    if isinstance(item, type) and issubclass(item, nn.Module):
        return [module for module in named.values() if isinstance(module, item)]
    if isinstance(item, nn.Module):
        if not any(item is module for module in named.values()):
            raise ValueError(f"skip has a {type(item).__name__} that is no part of the model")
        return [item]
    if not isinstance(item, str):
        raise TypeError(f"skip has {item!r}, but may have only modules, module classes and names")
    found = [named[item]] if item in named else [named[name] for name in named if fnmatch.fnmatchcase(name, item)]
    if not found:
        close = ", ".join(map(repr, difflib.get_close_matches(item, named)))
        raise ValueError(
            f"skip has {item!r}, which matches no name in named_modules()" + f"; try {close}" * bool(close)
        )
    return found


def mark(model: nn.Module, marked: set[nn.Module], name: str = SKIPPED) -> None:
    """All other parts of the model lose this mark."""
    for module in model.modules():
        if (name in vars(module)) != (module in marked):
            skip_changes[0] += 1
            vars(module).update({name: True}) if module in marked else vars(module).pop(name)
