"""The rules that choose a product's route and tiles. They come from `tools/sweep_product.py` on an H200."""

from typing import NamedTuple

from normfuse.ops.shared.memory import cdiv, ceil_power_of_2

GRAM_K = 256
"""The Gram route's kernels hold whole rows of the input."""


class Shape(NamedTuple):
    rows: int
    k: int
    n: int
    itemsize: int


class Tiles(NamedTuple):
    rows: int
    n: int
    k: int
    warps: int
    stages: int = 3
    per_core: int = 0
    """Programs on each core, which take turns at the rows. With 0, each tile has its own program."""

    def splits(self, rows: int, blocks: int, cores: int) -> int:
        """How many programs share the rows of each of `blocks` blocks of columns."""
        tiles = cdiv(rows, self.rows)
        return cdiv(tiles, cdiv(tiles, max(self.per_core * cores // blocks, 1))) if self.per_core else tiles


class Thin(NamedTuple):
    """The tiles of a product with few rows."""

    rows: int
    columns: int
    warps: int
    depth: int
    split: int
    stages: int
    precision: str


def covering(size: int) -> int:
    """The smallest side of a tile that covers `size` and that `tl.dot` takes."""
    return max(ceil_power_of_2(size), 16)


def choose_route(shape: Shape, training: bool, differentiable: bool) -> str:
    """One of "whole", "gram", "epilogue" and "library"."""
    rows, k, n, half = *shape[:3], shape.itemsize == 2
    if shape.itemsize > 4:
        return "library"
    if rows <= (256 if half else 32) and max(rows, n) * k < 2**30:
        return "whole"
    if not half or k % 8 or n % 8 or n > 8192:
        return "library"
    if not (training or differentiable):
        return "gram" if k <= 1024 and rows * n >= 1 << 20 else "library"
    if k <= GRAM_K and n >= k and rows * n >= 16 << 20:
        return "gram"
    return "library"


def holds_both(k: int, shortcut_k: int) -> bool:
    """Whether shared memory holds the tiles of both products of a residual unit."""
    return covering(k) + covering(shortcut_k) <= 384


def gram_tiles(k: int) -> Tiles:
    return Tiles(128, 0, 128, 8, 3, 1) if k > 64 else Tiles(128, 0, covering(k), 4, 3, 2 if k > 32 else 4)


def apply_tiles(k: int, n: int, residual: bool, shortcut_k: int) -> Tiles:
    block = min(max(covering(n), 32), 128)
    if k > GRAM_K:
        return Tiles(128, block, 64, 8, 3)
    if shortcut_k:
        depth = covering(k) + covering(shortcut_k)
        return Tiles(64, min(block, 64), covering(k), 4, 3, 3 if depth <= 128 else 2 if depth <= 192 else 1)
    if k > 128:
        return Tiles(64, block, 256, 4, 3, 1)
    if residual:
        return Tiles(64, block if k <= 64 and n % block == 0 else min(block, 64), covering(k), 4, 3, 2)
    return Tiles(64, min(block, 64), covering(k), 4, 3, 4 if k <= 64 else 3)


def moments_tiles(k: int, n: int) -> Tiles:
    return Tiles(128, 64 if n <= 64 else 128, 64, 4 if n <= 64 else 8, 3, 2)


def sums_tiles(k: int, n: int, streams: int, smooth: bool) -> Tiles:
    """`streams` is how many tensors of the output's size are read."""
    if k > 128:
        return Tiles(64, 64, 256, 8, 3, 1)
    if streams > 1 and n % 128 == 0 and not smooth:
        return Tiles(64, 128, covering(k), 8, 3, 1)
    return Tiles(64, 64, covering(k), 4, 3, 4 if k <= 64 and streams == 1 else 2)


def input_gradient_tiles(k: int, n: int, gates: bool) -> Tiles:
    return Tiles(128, 32 if gates or n <= 32 else 64, covering(k), 4 if k <= 128 else 8, 3)


def thin_tiles(rows: int, columns: int, depth: int, itemsize: int, backward: bool) -> Thin:
    if rows <= 32:
        return Thin(rows, 16, 4, 32 if itemsize == 4 else 64, 4, 3, "ieee")
    return Thin(64 if backward else rows, 32 if backward else 16, 4, 64, 1, 3, "ieee")


def whole_backward_tiles(rows: int, itemsize: int) -> Tiles:
    return Tiles(rows, 32, 128 if rows <= 64 else 64, 4, per_core=2)
