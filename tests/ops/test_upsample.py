"""Bilinear and trilinear upsampling: the kernels, and their place in a fused model."""

import copy

import pytest
import torch
import torch.nn.functional as F
from fuse_support import assert_same_step
from hypothesis import given
from hypothesis import strategies as st
from support import DEVICE, DTYPES, channels_last, compare_function, randn
from torch import nn

import normfuse
from normfuse.graph.passes.layout import upsampling
from normfuse.ops.small.upsample.upsample import MODES, upsample


def compare(x, sizes, aligned, launches, **options):
    def reference(x):  # PyTorch adds half-precision gradients up in half precision.
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        return F.interpolate(wide, sizes, mode=MODES[x.dim()], align_corners=aligned).to(x.dtype)

    inputs = [channels_last(x).requires_grad_()]
    compare_function(lambda x: upsample(x, sizes, None, aligned, x.dtype), reference, inputs, launches, **options)


@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize(
    ("small", "large"),
    [
        ((3, 4), (6, 8)),
        ((3, 2), (9, 32)),
        ((5, 7), (5, 10)),
        ((1, 2), (7, 3)),
        ((2, 3, 2), (4, 6, 4)),
        ((3, 1, 2), (4, 3, 7)),
    ],
    ids=str,
)
def test_it_is_accurate(small, large, aligned, launches):
    compare(randn(2, 24, *small, dtype=torch.float64), large, aligned, launches)


@given(st.data())
def test_any_sizes_and_dtype(launches, data):
    small = data.draw(st.lists(st.integers(2, 9), min_size=2, max_size=2))
    large = [data.draw(st.integers(size + 1, 3 * size)) for size in small]
    x = randn(
        data.draw(st.integers(1, 2)), 8 * data.draw(st.integers(1, 5)), *small, dtype=data.draw(st.sampled_from(DTYPES))
    )
    compare(x, tuple(large), data.draw(st.booleans()), launches)


def test_a_gradient_may_be_a_slice_of_a_concatenations(launches):
    sliced = lambda grad: channels_last(torch.cat([grad * 0, grad], 1))[:, 16:]  # noqa: E731
    compare(randn(2, 16, 3, 3), (6, 6), False, launches, arrange_grad=sliced)
    assert launches[-1].argument("pitch") == 8


def test_second_derivatives():
    x = channels_last(randn(1, 8, 2, 3, dtype=torch.float64)).requires_grad_()
    found = []
    for y in (upsample(x, None, 2, False, x.dtype), F.interpolate(x, None, 2, "bilinear")):
        [dx] = torch.autograd.grad(y.sin().sum(), x, create_graph=True)
        found.append(torch.autograd.grad(dx.square().sum(), x))
    torch.testing.assert_close(*found)


class Decoder(nn.Module):
    def __init__(self, dims, **options):
        super().__init__()
        kind = (nn.Conv2d, nn.Conv3d)[dims - 2]
        self.first, self.last, self.options = kind(8, 8, 1), kind(16, 8, 1), {"mode": MODES[dims + 2], **options}

    def forward(self, x):
        y = self.first(x)
        return self.last(torch.cat([F.interpolate(one, **self.options) for one in (y, y.tanh())], 1))


@pytest.mark.parametrize(
    ("dims", "options", "is_ours"),
    [
        (2, {"scale_factor": 2}, True),
        (2, {"size": (5, 9), "align_corners": True}, True),
        # On the CPU, a small 3-D convolution does not keep channels-last.
        pytest.param(3, {"scale_factor": (1.0, 2.0, 3.0)}, True, marks=pytest.mark.gpu),
        (2, {"size": 3}, False),
        (2, {"scale_factor": 1.5}, False),
        (2, {"size": (2, 9)}, False),
    ],
)
def test_fuse_takes_whole_factors_and_larger_sizes(dims, options, is_ours, monkeypatch, launches):
    monkeypatch.setattr(upsampling, "SMALLEST", 1)
    stock = Decoder(dims, **options).to(DEVICE)
    assert_same_step(normfuse.fuse(copy.deepcopy(stock), layout=True), stock, randn(2, 8, *[3] * dims), 1e-4)
    assert sum("upsample" in launch.kernel.__name__ for launch in launches) == 4 * is_ours
