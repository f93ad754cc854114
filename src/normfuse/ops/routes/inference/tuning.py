"""Which kernel runs a convolution in inference, and with what tiles. From `tools/sweep_inference.py` on an H200."""

from normfuse.ops.routes.conv1x1.tuning import GRAM_K, Shape, Tiles, apply_tiles, covering
from normfuse.ops.shared.memory import cdiv
from normfuse.runtime.profiles import Profile

FEW_OUTPUTS = 1 << 20
"""With fewer, a kernel's time is its latency, and a launch that is saved decides."""


def _intensity(k: int, n: int) -> float:
    """A 1x1 convolution's multiplications for each element that it reads or writes."""
    return k * n / max(k + n, 1)


def beats_library(shape: Shape, profile: Profile) -> bool:
    """For a 1x1 convolution: whether our kernel is faster than cuDNN's with a pass after it."""
    rows, k, n, itemsize = shape
    if itemsize != 2:
        return False
    if not profile.fused_products:  # Not measured there, so only where the memory surely bounds it.
        return k <= GRAM_K and _intensity(k, n) <= 64
    return rows * n < FEW_OUTPUTS or k < 1024 or _intensity(k, n) < 128


def suits_cudnn(outputs: int, filters: tuple[int, ...], folds: bool) -> bool:
    """Whether its epilogue repays its compilation, and any pass over the weights, and beats our 1x1 kernel."""
    n, k, height, width = filters
    is_deep = height * width > 1 or _intensity(k, n) > 105
    return is_deep and outputs >= max(2 * folds * n * k * height * width, FEW_OUTPUTS)


def choose_tiles(shape: Shape, residual: bool, profile: Profile) -> Tiles:
    rows, k, n, _ = shape
    if k <= 128 or (k <= GRAM_K and not profile.fused_products):
        is_wide = profile.fused_products and residual and k > 64 and n % 128 == 0 and rows * n >= 16 * FEW_OUTPUTS
        tiles = Tiles(128, 128, 128, 8, 3, 1) if is_wide else apply_tiles(k, n, residual, 0)
        return tiles._replace(stages=2) if k > 128 and profile.shared_memory < 128 << 10 else tiles
    if rows * n < FEW_OUTPUTS:
        return Tiles(64, 32 if k <= 512 else 16, 128, 4, 4)
    if k <= GRAM_K and (n <= 64 or rows >= 1 << 15):
        return Tiles(64, min(max(covering(n), 32), 64 if residual else 128), 256, 4, 3, 2)
    block = min(covering(n), 128)
    fills_cores = cdiv(rows, 128) * cdiv(n, block) >= 2 * profile.cores
    return Tiles(128 if fills_cores and k < 2048 else 64, block, 64, 4, 3)


def with_gate(tiles: Tiles, k: int, pixels: int) -> Tiles:
    """A tile that spans samples reads as many factors as inputs, and those take as much shared memory."""
    if pixels % tiles.rows == 0 and (tiles.per_core or tiles.rows == 64):
        return tiles
    return tiles._replace(rows=64, warps=4, **({} if k <= 64 else {"k": 64, "per_core": 0, "stages": 3}))
