"""Times cuDNN's convolutions, forward and backward, in each layout and with padded channels, one line of JSON each.

`graph/passes/layout/rules.py` comes from this.
"""

import torch
from sweeping import sweep

from normfuse.ops.chain.spec import Conv
from normfuse.ops.layout import wrappers
from normfuse.ops.layout.convert.convert import reference
from normfuse.ops.shared.memory import cdiv

HALF, FULL = torch.bfloat16, torch.float32
IMAGES, VOLUMES, SIGNALS = (64, 28, 28), (4, 16, 32, 32), (32, 2048)
WIDTHS = (1, 2, 3, 4, 8, 12, 16, 24, 32, 40, 48, 56, 64, 112, 128)
AWKWARD = ((32, 1, 3), (32, 3, 1), (64, 3, 3), (256, 21, 1), (58, 58, 1), (45, 45, 3), (4, 32, 3))

# The batch and its sizes, channels in and out, groups, the filter, the stride, whether transposed, and the dtype.
CASES = [
    *((IMAGES, n, n, n // width, 3, stride, False, HALF) for width in WIDTHS for stride in (1, 2)
      for n in [width * max(192 // width, 2)]),
    *((IMAGES, n, n, n // width, 3, 1, False, FULL) for width in (1, 4, 16, 48, 64) for n in [192]),
    *((IMAGES, 256, outputs, groups, size, 1, False, HALF)
      for outputs, groups, size in ((512, 256, 3), (128, 128, 3), (512, 32, 3), (512, 2, 3), (256, 4, 1), (512, 8, 1))),
    *((sizes, 128, 128, groups, size, 1, False, HALF) for sizes, size in ((VOLUMES, 3), (SIGNALS, 3), (SIGNALS, 31))
      for groups in (1, 4, 32, 128)),
    *((sizes, 128, 128 if groups > 1 else 64, groups, size, 2, True, HALF) for sizes in (IMAGES, VOLUMES, SIGNALS)
      for groups, size in ((1, 2), (1, 4), (128, 4))),
    *((sizes, inputs, 64, 1, size, 2, False, dtype) for inputs in (1, 3) for dtype in (HALF, FULL)
      for sizes, size in (((64, 224, 224), 3), ((64, 224, 224), 7), ((8, 16, 112, 112), 3), ((8, 16, 112, 112), 7))),
    *((sizes, inputs, outputs, 1, size, 1, False, HALF) for sizes in ((16, 128, 128), (2, 64, 64, 64))
      for inputs, outputs, size in AWKWARD),
    *((sizes, n, n, 1, 3, 1, False, dtype) for sizes in (IMAGES, VOLUMES) for n in (16, 128) for dtype in (HALF, FULL)),
]  # fmt: skip


def step(sizes, inputs, outputs, groups, size, stride, transposed, dtype, channels_last, needs_input):
    dims = len(sizes) - 1
    kind = "conv_transpose" if transposed else "conv"
    conv = Conv(kind, stride, (size - 1) // 2, groups=groups, channels_last=channels_last and dims == 1)

    def random(*shape):
        return reference(torch.randn(shape, device="cuda"), channels_last, dtype, shape[1])

    x = random(sizes[0], inputs, *sizes[1:]).requires_grad_(needs_input)
    first, second = (inputs, outputs) if transposed else (outputs, inputs)
    weight = random(first, second // groups, *[size] * dims).requires_grad_()

    def forward():
        return wrappers.convolve(conv, x, weight, None)

    grad = random(*forward().shape)
    return lambda: torch.autograd.grad(forward(), [weight, x][: 1 + needs_input], grad)


def variants(part, parts):
    for sizes, inputs, outputs, groups, *others in CASES[part::parts]:
        case = {"case": [sizes, inputs, outputs, groups, *others[:-1], str(others[-1])]}
        units = (1, 4, 8) if groups == 1 else (1,)
        padded = sorted({(cdiv(inputs, unit) * unit, cdiv(outputs, unit) * unit) for unit in units})
        for channels_last, channels in [(False, (inputs, outputs)), *((True, pair) for pair in padded)]:
            choice = {"channels_last": channels_last, "channels": channels}
            yield case | choice, step(sizes, *channels, groups, *others, channels_last, needs_input=inputs > 4)


if __name__ == "__main__":
    sweep(variants)
