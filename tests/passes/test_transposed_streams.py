"""A residual stream that is stored transposed is copied as seldom as it can be, and keeps eager's strides."""

import pytest
import torch
import torch.nn.functional as F
from fuse_support import assert_same_step, pair
from row_support import WIDTH, Block, calls, tokens, transposed_stream
from support import channels_last, randn

pytestmark = pytest.mark.usefixtures("any_rows")


def test_a_transposed_stream_that_is_returned_keeps_its_strides():
    models, x = pair(Block(lambda m, x: transposed_stream(m, x, lambda m, x: (x, m.norm(x))))), tokens()
    torch.testing.assert_close(*[model(x) for model in models], check_stride=True)


def layer(m, x):
    x = x + m.a(m.norm(x))
    return x + m.b(m.norm(x))


@pytest.mark.parametrize("ending", [lambda x: x, lambda x: x.mT.view(-1), lambda x: x.mul_(2), lambda x: (x, x.sin())])
def test_a_stream_that_arrives_and_leaves_transposed_is_copied_once_each_way(ending, traces):
    models = pair(Block(lambda m, x: ending(layer(m, x))))
    for samples, length in ((3, 8), (2, 5), (1, 7)):
        x = randn(samples, WIDTH, length, dtype=torch.float64).mT
        assert_same_step(*models, x)
        torch.testing.assert_close(*[model(x) for model in models], check_stride=True)
    assert len(calls(traces[0].graph, "convert")) == 2
    assert not calls(traces[0].graph, "add")


def test_a_transposed_stream_that_leaves_may_be_overwritten_and_hooked():
    results = []
    for model in pair(Block(lambda m, x: (y := layer(m, x), m.norm(y * 2)))):
        torch.manual_seed(0)
        x = randn(3, WIDTH, 8, dtype=torch.float64).mT.requires_grad_()
        stream, out = model(x)
        seen = torch.autograd.grad(out.sin().sum(), stream, retain_graph=True)
        results.append((seen, torch.autograd.grad(stream.mul_(3).sin().sum(), x)))
    torch.testing.assert_close(*results)


def test_a_stream_after_a_convolution_keeps_its_real_strides():
    def wiring(m, x):
        return layer(m, F.conv2d(x, m.a.weight[:, :, None, None]).flatten(2).transpose(1, 2))

    models, x = pair(Block(wiring)), randn(3, WIDTH, 2, 4, dtype=torch.float64)
    for images in (x, channels_last(x)):
        torch.testing.assert_close(*[model(images) for model in models], check_stride=True)
