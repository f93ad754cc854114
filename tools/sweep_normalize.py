"""Times the tiles of normalize and blend on a GPU, one line of JSON each. Their `tuning.py` comes from this."""

import itertools
from unittest import mock

import torch
from sweeping import sweep

from normfuse.ops.shared.memory import ceil_power_of_2
from normfuse.ops.shared.registered import dtype_name
from normfuse.ops.small.normalize import tuning
from normfuse.ops.small.normalize.plan import Plan
from normfuse.ops.small.normalize.tuning import Tiles
from normfuse.runtime.backend import kernel_profile

ELEMENTS = 2**26
LENGTHS = (33, 127, 1001, 1536, 3001, 5000, 8191, 16384, 131072)


def choices(length):
    whole = ceil_power_of_2(length // 8 * 8)
    if whole <= 512:
        shapes = [(tile // whole, whole, warps) for tile, warps in ((512, 1), (1024, 1), (1024, 4))]
    else:
        widths = [width for width in (1024, 2048, 4096, 8192) if length <= 64 * width and width <= whole]
        shapes = [(1, width, width // each // 32) for width in widths for each in (16, 32)]
    return [Tiles(*shape, reread, ahead << 20) for shape in shapes for reread in (False, True) for ahead in (0, 3, 8)]


def steps(operands, grad, tiles):
    needs_grad = tuple(operand is not None for operand in operands)
    plan = Plan(operands, grad.shape, grad.stride(), dtype_name(grad.dtype), needs_grad, dim=1, clamp=False)
    with mock.patch.object(tuning, "choose_tiles", lambda *_: tiles):
        plan.build(kernel_profile(grad.device), operands)
    saved = plan.forward(operands, 1e-6)[1]
    yield "forward", lambda: plan.forward(operands, 1e-6)
    yield "backward", lambda: plan.backward(operands, saved, grad, 1e-6)


def variants(part, parts):
    for dtype in (torch.bfloat16, torch.float32):
        data = torch.randn(4, ELEMENTS, dtype=dtype, device="cuda")
        jobs = [(length, count, tiles) for length in LENGTHS for count in (1, 3) for tiles in choices(length)]
        for length, count, tiles in itertools.islice(jobs, part, None, parts):
            grad, *inputs = (row[: ELEMENTS // length * length].view(-1, length) for row in data)
            operands = (*(tensor.requires_grad_() for tensor in inputs[:count]), *[None] * (3 - count))
            case = {"length": length, "operands": count, "dtype": str(dtype)}
            for direction, step in steps(operands, grad, tiles):
                yield case | {"direction": direction, "choice": tiles}, step


if __name__ == "__main__":
    sweep(variants)
