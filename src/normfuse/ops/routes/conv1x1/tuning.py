"""The rules that choose a product's route and tiles. They come from `tools/sweep_product.py` on Hopper GPUs."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from normfuse.ops.shared.memory import cdiv, ceil_power_of_2
from normfuse.runtime.compat.modes import size_hint
from normfuse.runtime.plans import clear_plans

GRAM_K = 256
"""The Gram and epilogue routes' kernels hold whole rows of the input."""
_only: list[str] = []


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
    """Programs on each core, which take turns at the rows. Unused where each tile has its own program."""

    def splits(self, rows: int, blocks: int, cores: int) -> int:
        """How many programs share the rows of each of `blocks` blocks of columns."""
        tiles = cdiv(rows, self.rows)
        return cdiv(tiles, cdiv(tiles, max(self.per_core * cores // blocks, 1)))


class Thin(NamedTuple):
    """The tiles of a product with few rows."""

    rows: int
    columns: int
    warps: int
    depth: int
    split: int
    stages: int = 4


def covering(size: int) -> int:
    """The smallest side of a tile that covers `size` and that `tl.dot` takes."""
    return max(ceil_power_of_2(size), 16)


@contextlib.contextmanager
def only_route(name: str) -> Iterator[None]:
    """Sends products down one route whatever their size, for checks on small tensors."""
    _only.append(name)
    clear_plans()
    try:
        yield
    finally:
        _only.pop()
        clear_plans()


def forced_route() -> str | None:
    return _only[-1] if _only else None


def choose_route(shape: Shape, training: bool, differentiable: bool, residual: bool) -> str:
    """One of "small_batch", "gram", "epilogue" and "library". Each takes the shapes at which it was faster."""
    if _only:
        return _only[-1]
    rows, k, n, itemsize = shape
    # A whole-batch program walks the full depth alone, which cuBLAS would split.
    most_rows = {2: 64 if max(k, n) > 1024 else 128 if k > 256 else 256, 4: 32 if k <= max(n, 1024) else 0, 8: 0}
    if max(k, n) <= 2048 and rows <= most_rows[itemsize]:
        return "small_batch"
    if itemsize != 2 or k % 8 or n % 8 or k > GRAM_K or n > 8192:
        return "library"
    if not (training or differentiable):
        return "gram"
    # The Gram route trades passes over the output for passes over the input, and for more arithmetic.
    depth, millions = covering(k), rows * n / 1e6
    if depth <= 64:
        wins = n >= depth and millions >= (4 if n >= 4 * depth else 12)
    elif depth == 128:
        wins = n >= 256 and millions >= 20
    else:
        wins = residual and (millions >= 40 if n >= 1024 else n >= 512 and millions >= 100)
    if wins:
        return "gram"
    # Only while the product is bound by memory does ours keep up with the library's.
    return "epilogue" if training and n <= 64 and millions >= 4 else "library"


def without_hopper(route: str, shape: Shape) -> str:
    """With Ampere's matrix instructions, the Gram route gains only on narrow inputs, where memory bounds it."""
    return route if route == "epilogue" or (route == "gram" and shape.k <= 96) else "library"


def choose_symbolic_route(shape: Shape, training: bool, differentiable: bool, residual: bool) -> str:
    """The route for the sizes that the compiler saw, if it is right for all that its graph may get later."""
    name = choose_route(Shape(*map(size_hint, shape)), training, differentiable, residual)
    fixed = shape if name == "small_batch" else shape[1:]
    return name if all(type(size) is int for size in fixed) else "library"


def holds_both(k: int, shortcut_k: int) -> bool:
    """Whether shared memory holds the tiles of both products of a residual unit."""
    return covering(k) + covering(shortcut_k) <= 384


def gram_tiles(k: int) -> Tiles:
    return Tiles(128, 0, 128, 8, 3, 1) if k > 64 else Tiles(128, 0, covering(k), 4, 3, min(128 // covering(k), 8))


def apply_tiles(k: int, n: int, residual: bool, shortcut_k: int) -> Tiles:
    block = min(max(covering(n), 32), 128)
    if shortcut_k:
        depth = covering(k) + covering(shortcut_k)
        return Tiles(64, min(block, 64), covering(k), 4, 3, 3 if depth <= 128 else 2 if depth <= 192 else 1)
    if k > 128:
        return Tiles(64, min(block, 64), 256, 4, 3, 2)
    if residual:
        return Tiles(64, block if k <= 64 and n % block == 0 else min(block, 64), covering(k), 4, 3, 2)
    if k <= 32 and n % 64 == 32:
        return Tiles(128, 32, covering(k), 4, 3, 4)
    return Tiles(64, min(block, 64), covering(k), 4, 3, 4 if k <= 64 else 3)


def moments_tiles(k: int, n: int, shared_memory: int) -> Tiles:
    block, stages = min(covering(n), 64), 2 if k > 128 and shared_memory < 112 << 10 else 3
    return Tiles(128 if k <= 64 and block <= 32 else 64, block, min(covering(k), 64), 4, stages, 2 if k > 128 else 3)


def sums_tiles(k: int, n: int, streams: int, smooth: bool) -> Tiles:
    """`streams` is how many tensors of the output's size are read."""
    if k > 128:
        return Tiles(64, 64, 256, 8, 3, 1)
    if streams > 1 and n % 128 == 0 and not smooth:
        return Tiles(64, 128, covering(k), 8, 3, 1)
    if k <= 32 and streams == 1 and (n < 32 or n % 64 == 32):
        return Tiles(128, 32, covering(k), 4, 3, 4)
    return Tiles(64, 64, covering(k), 4, 3, 4 if k <= 64 and streams == 1 else 2)


def with_centred_tiles(sums: Tiles, float16: bool) -> tuple[Tiles, Tiles]:
    """Adds the tiles in which flagged channels are summed again.

    float16 flags some in the first layers of most networks. It gets tiles that are four times as fast, for whose
    registers fewer programs must share a core.
    """
    if float16 and (sums.k <= 64 or (sums.k, sums.per_core) == (128, 1)):
        return sums._replace(per_core=min(sums.per_core, 2 if sums.k > 32 else 4)), sums._replace(
            rows=32, k=min(sums.k, 64)
        )
    return sums, sums._replace(rows=16, k=64 if sums.k > 128 else 32 if sums.k > 64 else 16, stages=1)


def input_gradient_tiles(k: int, n: int, mask_bits: bool) -> Tiles:
    return Tiles(128, 32 if (mask_bits and k <= 128) or n <= 32 else 64, covering(k), 4 if k <= 128 else 8, 3)


def thin_tiles(rows: int, itemsize: int, backward: bool) -> Thin:
    if itemsize == 4:
        return Thin(rows, 8, 8, 32, 8, 3) if backward else Thin(rows, 8, 4, 32, 4)
    if rows <= 32:
        return Thin(rows, 16, 4, 64, 4)
    return Thin(64, 32, 4, 64, 1) if backward else Thin(rows, 16, 4, 64, 1)


def small_batch_backward_tiles(rows: int) -> Tiles:
    return Tiles(rows, 32, 128, 4, per_core=2) if rows <= 64 else Tiles(rows, 16, 128, 4, per_core=1)
