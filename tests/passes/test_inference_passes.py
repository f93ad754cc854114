"""What `fuse` makes of convolutions that need no gradient."""

import copy

import pytest
import torch
import torch.nn.functional as F
from fuse_support import Model
from support import DEVICE, channels_last, randn
from torch import nn

import normfuse
from normfuse.graph.ir.fusion import fusions
from normfuse.graph.passes.chain import bare
from normfuse.graph.passes.layout import concat, upsampling
from normfuse.graph.passes.rows import values


class Wired(nn.Module):
    def __init__(self, wiring):
        super().__init__()
        self.wiring, self.norm, self.other_norm = wiring, nn.BatchNorm2d(8), nn.BatchNorm2d(8)
        self.first, self.point, self.last = (nn.Conv2d(8, 8, 1) for _ in range(3))
        self.narrow, self.depthwise = (nn.Conv2d(8, 8, 3, padding=1, groups=groups) for groups in (1, 8))
        self.dilated = nn.Conv2d(8, 8, 3, padding=2, dilation=2)
        for vector in (*self.norm.parameters(), self.norm.running_mean, self.norm.running_var):
            nn.init.uniform_(vector, 0.5, 2)

    def forward(self, x):
        return self.wiring(self, F.silu(self.first(x)))


def assert_like_eager(ours, stock, x):
    """Under autocast, against float64."""
    before = copy.deepcopy(ours.state_dict())
    with torch.no_grad():
        exact = copy.deepcopy(stock).double()(x.double())
        with torch.autocast(DEVICE, torch.float16):
            out, eager = ours(x), stock(x)
    assert (out.dtype, out.stride()) == (eager.dtype, eager.stride())
    assert (out - exact).norm() < 0.002 * exact.norm()
    torch.testing.assert_close(ours.state_dict(), before, rtol=0, atol=0)


def chains(graph):
    """After the first convolution's."""
    return ["+".join(fusion.spec.stage_names) for fusion in fusions(graph.graph)][1:]


def uses_it_twice(m, x):
    y = m.narrow(x)
    return y.relu() + y


def overwrites_the_residual(m, x):
    seen = x.flatten()
    x += m.narrow(x)
    return x + seen[0]


def excited(m, x, meanwhile=lambda x: None):
    y = x * m.point(x.mean((2, 3), keepdim=True)).sigmoid()
    meanwhile(x)
    return m.norm(m.last(y))


def overwrites_the_input(m, x):
    y = m.narrow(x)
    x.mul_(2)
    return y + x


@pytest.mark.parametrize(
    ("wiring", "expected"),
    [
        (lambda m, x: F.relu(m.norm(m.point(x)) + x), ["conv+batch_norm+add+relu"]),
        (lambda m, x: F.hardswish(m.norm(m.depthwise(x))), ["conv+batch_norm+hardswish"]),
        (lambda m, x: m.norm(m.dilated(x)).relu_(), ["bias+batch_norm+relu"]),
        (lambda m, x: m.norm(m.narrow(x)) + m.other_norm(m.point(x)), ["conv+batch_norm", "conv+batch_norm+add"]),
        (lambda m, x: F.silu(x + m.narrow(x)), ["conv+add+silu"]),
        (lambda m, x: F.gelu(m.dilated(x)), ["gelu"]),
        (lambda m, x: x * m.point(x.mean((2, 3), keepdim=True)).sigmoid(), ["conv+sigmoid"]),
        (lambda m, x: m.point(x).softmax(1), ["conv"]),
        (lambda m, x: m.narrow(x) + x.float(), []),
        (excited, ["conv+sigmoid", "gate+conv+batch_norm"]),
        (lambda m, x: excited(m, x, torch.relu_), ["conv+sigmoid", "conv+batch_norm"]),
        (lambda m, x: m.last(x * x.mean((0, 2, 3), keepdim=True)), ["conv"]),
        (lambda m, x: m.dilated(x) + m.point(x), ["conv+add"]),
        (lambda m, x: (m.point(x) + m.last(x)).relu(), ["conv", "conv+add+relu"]),
        (uses_it_twice, []),
        (overwrites_the_residual, []),
        (overwrites_the_input, ["add"]),
    ],
)
def test_what_follows_a_convolution_is_in_its_epilogue(traces, launches, wiring, expected):
    stock = Wired(wiring).to(DEVICE).eval()
    assert_like_eager(normfuse.fuse(copy.deepcopy(stock)), stock, randn(2, 8, 5, 6))
    assert chains(traces[0]) == expected
    passes = [one for one in launches if one.kernel.__name__ == "forward_kernel"]
    assert len(passes) == sum("conv" not in one.spec.stage_names for one in fusions(traces[0].graph))


@pytest.mark.parametrize(("width", "expected"), [(56, [""]), (8, [])])
def test_a_bias_after_folded_upsampling_is_added_by_our_kernels(monkeypatch, traces, width, expected):
    monkeypatch.setattr(upsampling, "FEWEST_FOLDED", 0)
    monkeypatch.setattr(bare, "SMALLEST", 0)
    layers = nn.Conv2d(8, width, 1), nn.Upsample(scale_factor=2), nn.Conv2d(width, width, 3, padding=1)
    stock = nn.Sequential(*layers).to(DEVICE).eval()
    assert_like_eager(normfuse.fuse(copy.deepcopy(stock)), stock, randn(2, 8, 3, 4))
    assert chains(traces[0]) == expected


@pytest.mark.parametrize("activation", [torch.relu_, torch.relu, torch.positive])
def test_a_head_of_one_channel_stays_channels_last(monkeypatch, activation):
    monkeypatch.setattr(bare, "SMALLEST", 0)
    stock = Wired(lambda m, x: torch.cat([x, activation(m.narrow(x))], 1))
    stock.narrow = nn.Conv2d(8, 1, 3, padding=1)
    stock = stock.to(DEVICE).eval()
    assert_like_eager(normfuse.fuse(copy.deepcopy(stock)), stock, channels_last(randn(2, 8, 4, 4)))


def test_gelu_between_two_linears_is_ours(monkeypatch, launches):
    monkeypatch.setattr(values, "SMALLEST", 0)
    stock = nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 24), nn.GELU(), nn.Linear(24, 16)).to(DEVICE)
    assert_like_eager(normfuse.fuse(copy.deepcopy(stock)), stock, randn(2, 5, 16))
    assert launches[-1].argument("ACTIVATION") == "coarse_gelu"


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("middle", ["one channel", "one pixel", "shuffled pixel"])
def test_a_sum_has_eagers_strides_after_a_tensor_that_is_in_both_formats(middle, order, trains):
    def wiring(m, x):
        small = m.down(x) if middle == "one channel" else F.avg_pool2d(x, 4)
        return torch.add(*[m.bn2(x), m.bn(m.up(small.relu()))][::order])

    stock = Model(wiring)
    stock.down = nn.Conv2d(4, 1, 1)
    stock.up = nn.Conv2d(1, 4, 1) if middle == "one channel" else nn.ConvTranspose2d(4, 4, 4)
    stock.up = nn.Sequential(nn.Conv2d(4, 64, 1), nn.PixelShuffle(4)) if middle == "shuffled pixel" else stock.up
    x = channels_last(randn(2, 4, 4, 4))
    with torch.set_grad_enabled(trains):
        ours, theirs = (one(x) for one in (normfuse.fuse(copy.deepcopy(stock.to(DEVICE).train(trains))), stock))
    torch.testing.assert_close(ours, theirs, check_stride=True, rtol=1e-4, atol=1e-4)


def test_epilogues_write_into_a_concatenation(monkeypatch, launches):
    monkeypatch.setattr(concat, "SMALLEST", 0)
    stock = Wired(lambda m, x: torch.cat([m.point(x).relu(), m.norm(m.narrow(x))], 1) * 2).to(DEVICE).eval()
    assert_like_eager(normfuse.fuse(copy.deepcopy(stock)), stock, channels_last(randn(2, 8, 5, 6)))
    assert (launches[-2].argument("PITCH"), launches[-1].argument("GAP")) == (16, 8)


@pytest.mark.parametrize("replays", ["graphs", "lists"], indirect=True)
def test_a_changed_weight_or_statistic_counts_from_the_next_call(replays):
    stock, x = Wired(lambda m, x: m.norm(m.narrow(x)).relu()).to(DEVICE).eval(), randn(2, 8, 5, 6)
    ours = normfuse.fuse(copy.deepcopy(stock))
    for name in ("first.bias", "narrow.weight", "narrow.bias", "norm.weight", "norm.running_mean", "norm.running_var"):
        for model in (ours, stock):
            model.state_dict()[name].data.mul_(1.5)
        assert_like_eager(ours, stock, x)
    assert len(replays) >= 2


def test_a_frozen_convolution_before_a_trained_branch_keeps_its_gradients():
    stock = Wired(lambda m, x: F.relu(m.narrow(x) + m.last(x))).to(DEVICE, torch.float64).requires_grad_(False)
    stock.last.requires_grad_()
    ours, x, grad = normfuse.fuse(copy.deepcopy(stock)), *randn(2, 2, 8, 5, 6, dtype=torch.float64)
    torch.testing.assert_close(*(torch.autograd.grad(m(x), list(m.last.parameters()), grad) for m in (ours, stock)))
