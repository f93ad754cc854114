"""A max-pool on its own: the kernels, and their place in a fused model."""

import pytest
import torch
import torch.nn.functional as F
from fuse_support import Model, assert_same_step, pair
from hypothesis import given
from hypothesis import strategies as st
from support import DTYPES, arranged, channels_last, compare_function, randn

from normfuse.graph.passes.chain import pools
from normfuse.ops.small.max_pool import max_pool


@st.composite
def windows(draw):
    size, stride = (draw(st.tuples(*[st.integers(1, 3)] * 2)) for _ in range(2))
    return size, stride, tuple(draw(st.integers(0, side // 2)) for side in size), 1, draw(st.booleans())


def compare(x, window, launches, **options):
    ours, theirs = (lambda x, pool=pool: pool(x, *window) for pool in (max_pool, F.max_pool2d))
    compare_function(ours, theirs, [x], launches, **options)
    assert ours(x).stride() == theirs(x).stride()


@given(
    st.tuples(st.integers(1, 2), st.sampled_from([2, 7, 24, 144]), st.integers(3, 9), st.integers(3, 9)),
    windows(),
    st.sampled_from(DTYPES),
    st.booleans(),
    st.sampled_from([0, 1]),
)
def test_any_shape_window_and_dtype(launches, shape, window, dtype, trains, offset):
    x = arranged(randn(*shape, dtype=dtype), [0, 2, 3, 1], offset=offset)
    compare(x.requires_grad_(trains), window, launches)


@pytest.mark.gpu
@pytest.mark.parametrize(("shape", "window"), [((8, 64, 128, 128), (3, 2, 1)), ((32, 528, 14, 14), (3, 1, 1))], ids=str)
def test_a_networks_shapes(launches, shape, window):
    x = channels_last(randn(*shape, dtype=torch.bfloat16))
    for trains in (False, True):
        compare(x.requires_grad_(trains), window, launches, arrange_grad=channels_last)


@pytest.mark.parametrize("window", [(3, 2, 1, 1, True), (3, 1, 1), (2,)], ids=str)
def test_it_picks_pytorchs_pixel_among_ties_nans_and_infinities(launches, window):
    x = randn(2, 4, 6, 7, dtype=torch.float64).round()
    x = channels_last(x.masked_fill(x < -1, torch.nan).masked_fill(x > 1, torch.inf))
    x[0, 0] = -torch.inf
    grad, found = torch.randn_like(F.max_pool2d(x, *window)).cpu(), []
    for pool, given_x in ((max_pool, x), (F.max_pool2d, x.cpu().contiguous())):
        out = pool(leaf := given_x.detach().requires_grad_(), *window)
        found.append([pool(given_x, *window), out, *torch.autograd.grad(out, leaf, grad.to(out.device))])
    torch.testing.assert_close(*found, equal_nan=True, check_device=False)
    assert len(launches) == 3


def test_second_derivatives():
    x, found = channels_last(randn(2, 3, 5, 6, dtype=torch.float64)).requires_grad_(), []
    for pool in (max_pool, F.max_pool2d):
        [dx] = torch.autograd.grad(pool(x, 3, 2, 1).sin().sum(), x, create_graph=True)
        found.append([dx, dx.stride(), *torch.autograd.grad(dx.square().sum(), x)])
    torch.testing.assert_close(*found)


def test_what_the_kernels_do_not_take_is_pytorchs(launches):
    x = randn(2, 4, 5, 2)
    for other in (x, channels_last(x)[:, :2], channels_last(x)[:0]):
        torch.testing.assert_close(max_pool(other, 2), F.max_pool2d(other, 2), check_stride=True)
    with pytest.raises(RuntimeError, match="too small"):
        max_pool(channels_last(x), 3)
    assert not launches


def keeps_a_skip(m, x):
    y = F.relu(m.bn(x))
    return m.conv2(F.max_pool2d(y, 2)), m.conv(y)


def overwrites_its_result(m, x):
    return m.bn(torch.max_pool2d(x.tanh(), [3, 2], [1], [1, 0]).mul_(2))


@pytest.mark.parametrize(
    ("wiring", "is_ours"),
    [
        (keeps_a_skip, True),
        (overwrites_its_result, True),
        (lambda m, x: F.max_pool2d(F.relu(m.bn(x) + x), 2, ceil_mode=True), True),
        (lambda m, x: m.bn(F.max_pool2d(input=x.tanh(), kernel_size=3, stride=2)), True),
        (lambda m, x: m.bn(F.max_pool2d(x.tanh(), 2)), False),
        (lambda m, x: m.bn(F.max_pool2d(x.tanh(), 5, 1, 2)), False),
        (lambda m, x: m.bn(F.max_pool2d(x.tanh(), 3, 1, 1, 2)), False),
        (lambda m, x: m.bn(F.max_pool2d(x.tanh(), 3, 1, return_indices=True)[0]), False),
    ],
)
def test_fuse_finds_it(wiring, is_ours, monkeypatch, launches):
    monkeypatch.setattr(pools, "SMALLEST", 1)
    models = pair(Model(wiring).to(memory_format=torch.channels_last))
    assert_same_step(*models, channels_last(randn(2, 4, 5, 6, dtype=torch.float64)))
    assert sum("pool_kernel" in launch.kernel.__name__ for launch in launches) == 2 * is_ours
