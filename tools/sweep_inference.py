"""Times 1x1 convolutions in inference on a GPU, with their norm, residual and ReLU, one line of JSON each.

The peers are cuDNN with a pass after it, and cuDNN with its own epilogue. With `--around` it also times other tiles
than the rules'. `ops/routes/inference/tuning.py` comes from this.
"""

import functools
import itertools
import sys

import torch
import torch.nn.functional as F
from sweeping import sweep

import normfuse
from normfuse.ops.chain.norms import Norm
from normfuse.ops.chain.operands import Operands
from normfuse.ops.chain.plan import Request
from normfuse.ops.chain.spec import ChainSpec, Conv
from normfuse.ops.conv.narrow import cudnn
from normfuse.ops.routes.conv1x1.tuning import Tiles, covering
from normfuse.ops.routes.inference import tuning
from normfuse.ops.routes.inference.product import ProductPlan
from normfuse.runtime.backend import kernel_profile

SHAPES = [
    # Images, their side, inputs, outputs, and whether there is a residual.
    (256, 56, 256, 64, 0), (256, 56, 64, 256, 1), (256, 28, 512, 128, 0), (256, 28, 128, 512, 1),
    (256, 28, 512, 256, 0), (256, 14, 1024, 256, 0), (256, 14, 256, 1024, 1), (256, 7, 2048, 512, 0),
    (256, 7, 512, 2048, 1), (32, 14, 1024, 256, 0), (32, 7, 512, 2048, 1),
    (1, 56, 256, 64, 0), (1, 28, 512, 128, 0), (1, 28, 128, 512, 1), (1, 14, 1024, 256, 0), (1, 14, 256, 1024, 1),
    (1, 7, 2048, 512, 0), (1, 7, 512, 2048, 1),
    (128, 112, 16, 96, 0), (128, 112, 32, 16, 0), (128, 56, 144, 24, 1), (128, 56, 24, 144, 0), (128, 28, 40, 240, 0),
    (128, 14, 112, 672, 0), (128, 14, 672, 112, 1), (128, 7, 192, 1152, 0), (128, 7, 1152, 192, 1),
    (128, 1, 1152, 48, 0), (128, 1, 20, 480, 0),
    (16, 160, 96, 128, 0), (16, 80, 192, 256, 0), (16, 40, 384, 256, 0), (16, 20, 1024, 512, 0),
    (16, 128, 256, 21, 0), (128, 28, 58, 58, 0),
]  # fmt: skip
AROUND = "--around" in sys.argv


def operands(images, side, k, n, adds, make=torch.randn):
    sizes = (images, side, side, k), (n, 1, 1, k), (images, side, side, n)
    x, weight, residual = (make(one, dtype=torch.bfloat16, device="cuda").movedim(-1, 1) for one in sizes)
    vectors = dict.fromkeys(("weight", "bias", "running_mean", "running_var"), x.new_ones(n))
    return Operands(x, weight, **vectors, residual=residual if adds else None, eps=1e-5)


def with_a_pass(t):
    y = F.conv2d(t.x, t.conv_weight)
    return normfuse.batch_norm(
        y, t.running_mean, t.running_var, t.weight, t.bias, residual=t.residual, activation="relu"
    )


def library(part, parts):
    for shape in SHAPES:
        t = operands(*shape)
        yield {"shape": shape, "tiles": "a pass"}, functools.partial(with_a_pass, t)
        if shape[2] % 8 == shape[3] % 8 == 0:
            given = t.x, t.conv_weight, t.bias, t.residual, ((1, 1), (0, 0), (1, 1))
            yield {"shape": shape, "tiles": "cuDNN's epilogue"}, functools.partial(cudnn.convolve, *given)


def tilings(plan):
    """The rules' come first."""
    rows, k, n, _ = plan.sizes
    if rows * n < 1 << 20:
        sides = [
            (64, 16, 128, 4, 4),
            (64, 32, 128, 4, 4),
            (64, 64, 128, 4, 4),
            (16, 32, 256, 4, 3),
            (32, 32, 128, 4, 6),
        ]
    else:
        sides = [(128, 128, 64, 4, 3), (128, 128, 64, 8, 3), (64, 128, 64, 4, 3), (128, 64, 64, 4, 3)]
        sides += [(128, 256, 64, 8, 3)] * (k > 256) + [(128, 128, 32, 8, 3), (128, 32, 32, 4, 3)] * (32 < k < 256)
    others = [Tiles(*one) for one in sides if k > one[2] and one[1] <= max(covering(n), 32)]
    if k <= 256 and rows * n >= 1 << 20:
        sides = [(64, 128, 4, 2), (128, 128, 8, 1), (128, 64, 4, 3), (128, 32, 4, 4)][: 2 if k > 128 else 4]
        others += [Tiles(a, min(b, covering(n)), covering(k), warps, 3, count) for a, b, warps, count in sides]
    return dict.fromkeys([tuning.choose_tiles(plan.sizes, plan.spec.residual, plan.profile), *others * AROUND])


def variants(part, parts):
    profile, kernels = kernel_profile(torch.device("cuda", 0)), itertools.count()
    for shape in SHAPES:
        t = operands(*shape, torch.randn if parts == 1 else torch.empty)
        spec = ChainSpec(Norm("batch", False), Conv("conv"), t.residual is not None, "relu")
        new_plan = functools.partial(ProductPlan, Request(spec, t, profile, False))
        for tiles in (one for one in tilings(new_plan()) if next(kernels) % parts == part):
            plan = new_plan()
            plan.build(tiles)
            yield {"shape": shape, "tiles": tiles}, functools.partial(plan.forward, t)


if __name__ == "__main__":
    sweep(variants, library)
