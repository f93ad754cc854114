"""Stored pickles name a type by its module. These modules are gone, and their names still find their types."""

import sys
import types

from normfuse.functional import Branch
from normfuse.ops.finalize import BatchNormStatistics

_MOVED = {"normfuse.ops.product.unit": Branch, "normfuse.ops.batch_norm.finalize": BatchNormStatistics}


def register_moved_types() -> None:
    for name, kind in _MOVED.items():
        for module in (name.rpartition(".")[0], name):
            sys.modules[module] = types.ModuleType(module)
        setattr(sys.modules[name], kind.__name__, kind)
