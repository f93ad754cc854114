"""Times the backward pass of a depthwise convolution and its batch norm on a GPU, one line of JSON each.

With tiles, the norm's backward is in the convolution's prologue, and without it is a pass of its own.
`THROUGH_NORM` in `ops/routes/depthwise/tuning.py` comes from this.
"""

import itertools
from unittest import mock

import torch
from sweeping import sweep

import normfuse
from normfuse.ops.routes.depthwise import tuning
from normfuse.ops.routes.depthwise.tuning import Tiles
from normfuse.runtime.plans import clear_plans

BF16, F32 = torch.bfloat16, torch.float32
# By the filter and the stride: the channels and the image's side, and the fields of `Tiles`.
LAYERS = {
    (3, 1): [(32, 112), (144, 56), (192, 28), (384, 14), (960, 7)],
    (3, 2): [(96, 112), (144, 56), (576, 14)],
    (5, 2): [(144, 56), (672, 14)],
}
TILES = {
    (3, 1): [(4, 4, 2, 3), (4, 4, 2, 4), (4, 2, 3, 3), (4, 2, 2, 4), (4, 2, 2, 1), (2, 4, 3, 1), (2, 4, 4, 3),
             (2, 7, 2, 1), (2, 7, 3, 3, 64), (2, 4, 3, 1, 64)],
    (3, 2): [(4, 2, 2, 3, 64), (4, 2, 2, 3), (4, 1, 3, 3), (4, 2, 2, 1)],
    (5, 2): [(2, 2, 2, 3), (2, 2, 2, 1)],
}  # fmt: skip
KINDS = [(BF16, "relu6"), (BF16, "silu"), (F32, "relu6")]


def make_step(channels, side, size, stride, dtype, activation):
    x = torch.randn(192, side, side, channels, dtype=dtype, device="cuda").movedim(-1, 1)
    leaves = [x, torch.randn(channels, 1, size, size, dtype=dtype, device="cuda"), *torch.rand(2, channels).cuda()]
    x, filters, weight, bias = (leaf.requires_grad_() for leaf in leaves)
    geometry = {"stride": stride, "padding": size // 2, "groups": channels}
    out = normfuse.conv_batch_norm(x, filters, None, None, None, weight, bias, True, activation=activation, **geometry)
    grad = torch.randn_like(out)
    return lambda: torch.autograd.grad(out, leaves, grad, retain_graph=True)


def variants(part, parts):
    cases = ((key, tiles, kind) for key in TILES for tiles in (None, *TILES[key]) for kind in KINDS)
    for key, tiles, kind in itertools.islice(cases, part, None, parts):
        for layer in LAYERS[key]:
            clear_plans()
            with (
                mock.patch.object(tuning, "THROUGH_NORM", {key: Tiles(*tiles)} if tiles else {}),
                mock.patch.object(tuning, "goes_through_norm", mock.Mock(return_value=bool(tiles))),
            ):
                step = make_step(*layer, *key, *kind)
            yield {"case": str((*key, *layer, *kind)), "tiles": tiles}, step


if __name__ == "__main__":
    sweep(variants)
