"""Times the fused products on a GPU, one line of JSON each. `ops/routes/conv1x1/tuning.py` comes from this.

`sweep_product.py tiles` times each kernel alone with many tiles, and `sweep_product.py routes` whole routes.
Tiles that do not fit are timed with fewer stages, or left out.
"""

import contextlib
import itertools
import sys
from unittest import mock

import torch
from sweeping import sweep

from normfuse.ops.chain.dispatch import chain_op
from normfuse.ops.chain.norms import Norm
from normfuse.ops.chain.operands import Operands
from normfuse.ops.chain.spec import ChainSpec, Conv
from normfuse.ops.routes.conv1x1 import tuning
from normfuse.ops.routes.conv1x1.tuning import Thin, Tiles, covering
from normfuse.runtime.launch import Launch
from normfuse.runtime.profiles import Unsupported

HALF, FULL = torch.bfloat16, torch.float32
NARROW = [(802816, 64, 256), (200704, 128, 512), (50176, 256, 1024), (3211264, 16, 96), (200704, 32, 192)]
NARROWING = [(802816, 256, 64), (2408448, 32, 16), (602112, 144, 24), (802816, 128, 32)]
WIDE = [(200704, 512, 128), (50176, 1024, 256), (12544, 512, 2048), (65536, 1024, 1024)]
SMALL = [(16, 1024, 2048), (64, 1024, 1024), (128, 1024, 1024), (256, 1024, 1024), (256, 256, 1024)]


def make_step(shape, dtype, mode):
    """A forward and backward pass of a 1x1 convolution, or of a linear layer where the rows are not images."""
    rows, k, n = shape
    image = (7, 7) if rows % 49 == 0 else ()

    def data(width):
        values = torch.randn(rows // 49 if image else rows, *image, width, dtype=dtype, device="cuda")
        return values.movedim(-1, 1).requires_grad_()

    x, residual = data(k), data(n) if mode == "residual" else None
    grads = [data(n) for _ in range(1 if residual is None else 2)]
    matrix = (torch.randn(n, k, *[1] * len(image), dtype=dtype, device="cuda") / k**0.5).requires_grad_()
    mean, variance, weight, bias = (torch.ones(n, device="cuda").requires_grad_(index > 1) for index in range(4))
    norm, added = Norm("batch", mode != "eval"), residual is not None
    op = chain_op(ChainSpec(norm, Conv("conv" if image else "linear"), added, "relu", fork=added))
    operands = Operands(x, matrix, None, weight, bias, residual, mean, variance, momentum=0.1, eps=1e-5)
    inputs = [tensor for tensor in (x, matrix, weight, bias, residual) if tensor is not None]

    def step():
        with torch.set_grad_enabled(mode != "eval"):
            outputs = op(operands)
        if mode != "eval":
            torch.autograd.grad(outputs, inputs, grads)

    return step


@contextlib.contextmanager
def tuned(route, **rules):
    with tuning.only_route(route), mock.patch.dict(vars(tuning), rules):
        yield


def tile_choices():
    """A route, shape, dtype and mode; a rule and its answers; and the kernels to time."""
    for shape in NARROW:
        k = covering(shape[1])
        for mode in ("", "residual")[: 1 + (k >= 64)]:
            case = ("gram", shape, HALF, mode)
            for rows, n, warps in [(64, 64, 4), (128, 64, 4), (64, 128, 4), (128, 128, 8), (128, 32, 4)]:
                for stages in (2, 3):
                    choices = [Tiles(rows, n, k, warps, stages, per_core) for per_core in (1, 2, 3, 4, 8)]
                    yield case, "apply_tiles", choices, ["apply"]
            for rows, n, warps in [(64, 64, 4), (128, 64, 4), (64, 128, 8), (32, 128, 8), (64, 64, 8), (128, 32, 4)]:
                choices = [Tiles(rows, n, k, warps, 3, per_core) for per_core in (1, 2, 3, 4)]
                yield case, "sums_tiles", choices, ["sums", "parameters"]
            for rows, n, warps in [(128, 64, 8), (128, 64, 4), (64, 64, 4), (128, 32, 4), (128, 32, 8), (64, 128, 4)]:
                yield case, "input_gradient_tiles", [Tiles(rows, n, k, warps)], ["input_gradient"]
        for rows, block, warps in [(128, 64, 4), (64, 64, 4), (64, 128, 8), (128, 128, 8), (256, 32, 4)]:
            choices = [Tiles(rows, 0, min(block, k), warps, 3, per_core) for per_core in (1, 2, 4)]
            yield ("gram", shape, HALF, ""), "gram_tiles", choices, ["gram", "sum"]
    for shape, rows, stages in itertools.product(NARROWING, (64, 128), (2, 3, 4)):
        tile = rows, covering(shape[2]), min(covering(shape[1]), 64), 4, stages
        choices = [Tiles(*tile, per_core) for per_core in (1, 2, 3, 4, 6)]
        yield ("epilogue", shape, HALF, ""), "moments_tiles", choices, ["moments"]
    for shape, dtype in [(SMALL[0], FULL), *((shape, HALF) for shape in SMALL)]:
        case, rows = ("small_batch", shape, dtype, ""), shape[0]
        splits = (
            [(4, 32, 4), (8, 32, 8), (4, 64, 4), (4, 128, 1)] if rows == 16 else [(4, 64, 1), (4, 128, 1), (8, 64, 1)]
        )
        for tile, columns in itertools.product(splits, (8, 16)):
            choices = [Thin(rows, columns, *tile)]
            yield case, "thin_tiles", choices, ["small_batch_forward"]
            yield case, "thin_tiles", choices, ["small_batch_input_gradient"]
        for n, k, warps in [(32, 128, 4), (16, 128, 4), (64, 64, 4), (64, 128, 8)]:
            choices = [Tiles(rows, n, k, warps, per_core=per_core) for per_core in (1, 2, 4)]
            yield case, "small_batch_backward_tiles", choices, ["small_batch_backward"]


def only(kernels, step):
    """Records the launches of `step` without running them, and returns a step with those of some kernels."""
    calls = []
    with mock.patch.object(Launch, "__call__", lambda launch, **named: calls.append((launch, named))):
        step()
    calls = [call for call in calls if call[0].kernel.__name__.removesuffix("_kernel") in kernels]
    return lambda: [launch(**named) for launch, named in calls]


def tiles(part, parts):
    made = None, None
    for (route, *case), rule, choices, kernels in itertools.islice(tile_choices(), part, None, parts):
        if made[0] != case:
            made = case, make_step(*case)
        for choice in choices:
            with tuned(route, **{rule: lambda *_, choice=choice, **__: choice}):
                step = only(kernels, made[1])
            with contextlib.suppress(Unsupported):
                step()
                yield {"case": str(case), "kernel": kernels[0], "choice": choice}, step


def routes(part, parts):
    shapes = [*NARROW, *NARROWING, *WIDE, *SMALL]
    shapes += [(rows, k, n) for rows in (12544, 50176, 200704) for k, n in ((64, 64), (64, 384), (144, 32), (256, 512))]
    for shape, mode in itertools.islice(itertools.product(shapes, ("", "residual", "eval")), part, None, parts):
        step, names = make_step(shape, HALF, mode), ["library"]
        names += ["small_batch"] if shape in SMALL else ["epilogue"] * (mode == "" and shape[1] <= tuning.GRAM_K)
        names += ["gram"] * (shape[1] <= tuning.GRAM_K)
        rule = tuning.choose_route(tuning.Shape(*shape, 2), mode != "eval", mode != "eval", mode == "residual")
        for name in dict.fromkeys([*names, rule]):
            with tuned(name):
                yield {"case": str([shape, mode]), "choice": name, "chosen": name == rule}, step


if __name__ == "__main__":
    sweep({"tiles": tiles, "routes": routes}[sys.argv[1]])
