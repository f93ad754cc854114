"""The 1x1 convolutions that are ours in inference, and their tiles. From `tools/sweep_inference.py` on an H100."""

from normfuse.ops.routes.conv1x1.tuning import GRAM_K, Shape, Tiles, apply_tiles
from normfuse.runtime.profiles import Profile


def beats_library(shape: Shape, activation: str | None, profile: Profile) -> bool:
    return shape.itemsize == 2


def choose_tiles(shape: Shape, residual: bool, profile: Profile) -> Tiles:
    if shape.k <= GRAM_K:
        return apply_tiles(shape.k, shape.n, residual, 0)
    if shape.rows * shape.n < 1 << 20:
        return Tiles(64, 32, 128, 4, 4)
    return Tiles(128, 128 if shape.n > 64 else 64, 64, 4, 3)


def repays_folding(outputs: int, weights: int) -> bool:
    """Whether cuDNN's epilogue saves more than its compilation, and a pass over that many weights, cost."""
    return outputs >= max(4 * weights, 1 << 20)
