"""A symbolic size outside Dynamo."""

from collections.abc import Callable
from typing import Any

import torch


def new_size(example: int) -> tuple[Any, Any]:
    """A size of 2 or more, and the mode for fake tensors that have it."""
    from torch._dynamo.source import ConstantSource
    from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

    shapes, source = ShapeEnv(), ConstantSource("rows")
    symbol = shapes.create_symbol(example, source, DimDynamic.DYNAMIC)
    mode = torch._subclasses.FakeTensorMode(shape_env=shapes, allow_non_fake_inputs=True)
    return shapes.create_symintnode(symbol, hint=example, source=source), mode


def as_integer(size: Any) -> int | None:
    """None if it is not constant."""
    expression = size.node.expr if isinstance(size, torch.SymInt) else size
    return int(expression) if isinstance(expression, int) or expression.is_Integer else None


def guards_on(size: Any) -> Callable[[int], bool]:
    """A check of all that has been assumed of `size` so far."""
    shapes = size.node.shape_env
    code = compile(shapes.produce_guards_expression([size]) or "True", "<guards>", "eval")
    return lambda value: shapes.evaluate_guards_expression(code, [value])
