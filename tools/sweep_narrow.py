"""Times each pass of narrow convolutions on a GPU, ours and cuDNN's, one line of JSON each.

With `--around` it also times other tiles than the rules', and passes that they leave to cuDNN. Their `tuning.py`
comes from this.
"""

import functools
import itertools
import sys

import torch
from sweeping import sweep

from normfuse.ops.conv.narrow import tuning
from normfuse.ops.conv.narrow.convolution import own_tiles
from normfuse.ops.conv.narrow.geometry import Shape
from normfuse.ops.conv.narrow.passes import Product, WeightGradient
from normfuse.ops.conv.narrow.tuning import Pass
from normfuse.runtime.backend import kernel_profile


def layer(images, inputs, outputs, side, dims=2, size=3, stride=1, groups=1):
    def each(value, of_image):
        return value if dims == 3 else of_image, value, value

    return Shape(
        images, groups, inputs, outputs, each(side, 1), each(size, 1), each(stride, 1), each((size - 1) // 2, 0)
    )


SHAPES = [
    layer(24, 16, 16, 512), layer(24, 32, 32, 256), layer(2, 16, 16, 112, 3), layer(2, 32, 32, 128, 3),
    layer(64, 48, 48, 96), layer(256, 64, 64, 56), layer(96, 128, 32, 56), layer(2, 64, 32, 128, 3),
    layer(128, 18, 18, 56), layer(16, 21, 21, 256), layer(32, 64, 3, 256), layer(2, 4, 32, 128, 3),
    layer(32, 32, 64, 320, stride=2), layer(192, 3, 32, 224, stride=2), layer(256, 4, 64, 224, size=7, stride=2),
    layer(256, 48, 48, 14, groups=9), layer(256, 48, 48, 28, stride=2, groups=9), layer(128, 24, 24, 28, groups=9),
    # At the rules' borders.
    layer(16, 32, 32, 48), layer(128, 16, 16, 32), layer(1, 32, 32, 256), layer(48, 128, 32, 14),
    layer(32, 64, 64, 64), layer(32, 128, 32, 32), layer(32, 32, 64, 80), layer(32, 64, 48, 80), layer(128, 36, 36, 28),
    layer(4, 3, 128, 256), layer(4, 128, 3, 256), layer(8, 256, 16, 64), layer(8, 16, 256, 64), layer(8, 192, 20, 128),
    layer(32, 24, 24, 128, size=5), layer(32, 48, 48, 64, size=5), layer(32, 48, 48, 160, stride=2),
    layer(64, 3, 64, 128, size=4, stride=2), layer(2, 48, 48, 64, 3), layer(2, 16, 32, 96, 3, stride=2),
    layer(128, 16, 16, 14, groups=32), layer(128, 32, 32, 14, groups=32), layer(128, 12, 12, 28, groups=8),
    layer(128, 56, 56, 14, groups=8), layer(128, 88, 88, 14, groups=4),
]  # fmt: skip
AROUND = "--around" in sys.argv


def operands(shape, make=torch.randn):
    sizes = (
        (shape.images, *shape.input, shape.groups * shape.inputs),
        (shape.groups * shape.outputs, *shape.filter, shape.inputs),
        (shape.images, *shape.output, shape.groups * shape.outputs),
    )
    return [make(one, dtype=torch.bfloat16, device="cuda").movedim(-1, 1) for one in sizes]


def cudnn(shape, which, x, weight, dy):
    dims = 2 + (shape.input[0] > 1)
    x, weight, dy = (one if dims == 3 else one.squeeze(2) for one in (x, weight, dy))
    geometry = shape.stride[-dims:], shape.padding[-dims:], [1] * dims, False, [0] * dims, shape.groups
    if which == Pass.FORWARD:
        return torch.convolution(x, weight, None, *geometry)
    return torch.ops.aten.convolution_backward(dy, x, weight, None, *geometry, [which == 1, which == 2, False])


def library(part, parts):
    torch.backends.cudnn.benchmark = True
    for shape in SHAPES:
        tensors = operands(shape)
        for which in Pass:
            case = {"shape": shape._asdict(), "pass": which.name.lower(), "tiles": None}
            yield case, functools.partial(cudnn, shape, which, *tensors)


def tilings(shape, which, profile):
    """The rules' come first."""
    if not AROUND:
        return list(filter(None, [own_tiles(shape, profile).get(which)]))
    is_possible = which != Pass.INPUT_GRADIENT or (shape.stride[0] == 1 and shape.filter[2] <= 5)
    if not (is_possible and (tiles := tuning.choose_tiles(shape, which, profile))):
        return []
    others = [tiles._replace(per_core=count) for count in (tiles.per_core - 1, tiles.per_core + 1) if count]
    if which != Pass.WEIGHT_GRADIENT and shape.stride[2] == 1 and tiles.block == 16:
        others.append(tiles._replace(columns=3 - tiles.columns))
    if which == Pass.WEIGHT_GRADIENT and shape.stride[2] == 1 and not tiles.split.on_output[2] and shape.inputs <= 32:
        others.append(tuning.choose_weight_tiles(shape, tiles.split._replace(paired=not tiles.split.paired), profile))
    return [tiles, *others]


def variants(part, parts):
    device, kernels = torch.device("cuda", 0), itertools.count()
    profile = kernel_profile(device)
    for shape in SHAPES:
        x, weight, dy = operands(shape, torch.randn if parts == 1 else torch.empty)
        for which in (one for one in Pass if next(kernels) % parts == part):
            out = torch.empty_like((dy, x, weight)[which])
            for tiles in tilings(shape, which, profile):
                if which == Pass.WEIGHT_GRADIENT:
                    run = WeightGradient(shape, weight.stride(), tiles, profile, device)
                    given = x, x.shape[1], dy, dy.shape[1], out
                else:
                    run, source = Product(shape, bool(which), weight.stride(), tiles, profile, device), (x, dy)[which]
                    given = source, source.shape[1], weight, out
                case = {"shape": shape._asdict(), "pass": which.name.lower(), "tiles": tiles}
                yield case, functools.partial(run, *given)


if __name__ == "__main__":
    sweep(variants, library)
