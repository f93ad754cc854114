"""Finds the product before a fused batch norm, and the second batch norm of a residual unit."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.fx import Node

from normfuse.graph import effects
from normfuse.ops import product
from normfuse.ops.product import describe, tuning
from normfuse.runtime.torch_private import example_value

_MATRIX_PRODUCTS = effects.targets("matmul mm")
_ADDMM = effects.targets("addmm")


class Product(NamedTuple):
    x: Any
    matrix: Any
    offset: Any
    geometry: Any = None
    transposed: bool = False
    """Whether the matrix is (K, N), as in `x @ W`."""


def match_product(node: Any, norm: Node) -> Product | None:
    """The product that `node` computes, if the kernels may fuse it, and it can wait to run until `norm` does."""
    if not isinstance(node, Node) or not effects.is_fresh(node) or list(node.users) != [norm]:
        return None
    found = read_product(node)
    if found is None or not all(map(effects.is_tensor, found[:2])) or norm.args.count(node) > 1:
        return None
    x, matrix = example_value(found.x), example_value(found.matrix)
    if x.dim() != matrix.dim() or not describe.is_pointwise(matrix, found.geometry):
        return None
    if found.offset is not None and not effects.may_be_equal(
        example_value(found.offset).shape, example_value(node).shape[1:2]
    ):
        return None
    # A product that no route would take stays where it is, and costs the host nothing more.
    y, training = example_value(node), norm.args[5]
    sizes = (y.numel(), x.shape[1], y.shape[1])
    if all(type(size) is int for size in sizes):
        shape = tuning.Shape(sizes[0] // max(sizes[2], 1), *sizes[1:], y.dtype.itemsize)
        if tuning.choose_route(shape, bool(training), example_value(norm).requires_grad, True) == "library":
            return None
    return found if can_wait(node, norm, found[:3]) else None


def can_wait(node: Node, until: Node, reads: Any, updates: Any = ()) -> bool:
    """Whether `node` would do the same if it ran just before `until`."""
    return not any(
        effects.is_barrier(crossed) or effects.may_write(crossed, reads) or effects.may_touch(crossed, updates)
        for crossed in effects.between(node, until)
    )


def read_product(node: Node) -> Product | None:
    def linear(input: Any, weight: Any, bias: Any = None) -> Product:
        return Product(input, weight, bias)

    def conv(
        input: Any, weight: Any, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: Any = 1
    ) -> Product | None:
        geometry = product.as_geometry(stride, padding, dilation, groups)
        variables: list[Node] = []
        torch.fx.map_arg(geometry, variables.append)  # type: ignore[arg-type]
        return None if variables else Product(input, weight, bias, geometry)

    if node.target is F.linear:
        return linear(*node.args, **node.kwargs)
    if node.target in (F.conv2d, F.conv3d):
        return conv(*node.args, **node.kwargs)
    if node.target in _MATRIX_PRODUCTS and len(node.args) == 2 and not node.kwargs:
        return Product(node.args[0], node.args[1], None, transposed=True)
    if node.target in _ADDMM and len(node.args) == 3 and not node.kwargs:
        return Product(node.args[1], node.args[2], node.args[0], transposed=True)
    return None
