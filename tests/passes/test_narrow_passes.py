"""What `fuse` gives the narrow kernels: convolutions, their endings, stems, and nearest upsampling."""

import copy

import pytest
import torch
import torch.nn.functional as F
from fuse_support import assert_same_step, pair, without_inductor
from support import DEVICE, channels_last, randn
from torch import nn

import normfuse
from normfuse.graph.ir import conv
from normfuse.graph.passes.layout import upsampling


class Wired(nn.Module):
    def __init__(self, wiring):
        super().__init__()
        self.wiring, self.norm = wiring, nn.BatchNorm2d(8)
        self.first, self.second, self.third = (nn.Conv2d(8, 8, 3, padding=1) for _ in range(3))

    def forward(self, x):
        return self.wiring(self, self.first(x))


def assert_close_in_half(ours, stock, x):
    """Against float64, by norms, since rounding may flip a ReLU."""
    found, grad = [], None
    for model, dtype in ((ours, torch.float32), (copy.deepcopy(stock).double(), torch.float64)):
        with torch.autocast(DEVICE, torch.float16, enabled=dtype == torch.float32):
            out = model(x.to(dtype))
        grad = torch.randn(out.shape, device=DEVICE) if grad is None else grad
        gradients = torch.autograd.grad(out, list(model.parameters()), grad.to(out.dtype), allow_unused=True)
        found.append((out, torch.cat([one.flatten() for one in gradients if one is not None])))
    with torch.autocast(DEVICE, torch.float16):
        assert found[0][0].stride() == stock(x).stride()
    for (got, exact), share in zip(zip(*found, strict=True), (0.002, 0.03), strict=True):
        assert (got - exact).norm() < share * exact.norm()


def calls(graph):
    return [(call.method, *call.node.args[6:]) for call in filter(None, map(conv.read, graph.graph.nodes))]


def adds_in_place(m, x):
    y = m.second(x)
    y += x
    return m.third(F.relu(y, inplace=True))


def overwrites_the_residual(m, x):
    kept = x * 1
    kept += m.second(x)
    return m.third(kept)


def overwrites_the_result(m, x):
    return m.third(F.leaky_relu(m.second(x), 0.1).mul_(2))


def uses_it_twice(m, x):
    y = m.second(x)
    return m.third(y.relu()) + y


@pytest.mark.parametrize(
    ("wiring", "ending"),
    [
        (lambda m, x: m.third(m.second(x).relu()), (1.0, "relu", 0.0, False)),
        (lambda m, x: m.third(x + 0.1 * m.second(x)), (0.1, None, 0.0, True)),
        (lambda m, x: m.third(F.leaky_relu(m.second(x) + x, 0.2)), (1.0, "leaky_relu", 0.2, False)),
        (adds_in_place, (1.0, "relu", 0.0, False)),
        (lambda m, x: m.third(F.silu(m.second(x))), None),
        (lambda m, x: m.third(F.leaky_relu(m.second(x), -0.5)), None),
        (lambda m, x: m.third(m.second(x) + x.mean((2, 3), keepdim=True)), None),
        (lambda m, x: m.third(m.second(x) + x.float()), None),
        (lambda m, x: m.third(torch.add(m.second(x), x, alpha=2)), None),
        (overwrites_the_residual, None),
        (overwrites_the_result, None),
        (uses_it_twice, None),
    ],
)
def test_a_convolution_needs_no_norm(traces, launches, wiring, ending):
    stock = Wired(wiring).to(DEVICE)
    assert_close_in_half(normfuse.fuse(copy.deepcopy(stock)), stock, randn(2, 8, 5, 6))
    assert calls(traces[0])[1] == (("narrow", ending) if ending else ("narrow",))
    assert sum(one.kernel.__name__ == "narrow_weight_kernel" for one in launches) == 3


@pytest.mark.gpu
def test_a_wide_network_without_norms_has_its_relus_in_cudnns_epilogue(fused_products, traces, launches):
    stock = nn.Sequential(*(one for _ in range(3) for one in (nn.Conv2d(128, 128, 3, padding=1), nn.ReLU(True)))).to(
        DEVICE
    )
    assert_close_in_half(normfuse.fuse(copy.deepcopy(stock)), stock, randn(6, 128, 40, 40))
    assert calls(traces[0]) == [("narrow", (1.0, "relu", 0.0, False))] * 3
    assert sum(one.kernel.__name__ == "rows_backward_kernel" for one in launches) == 3


@pytest.mark.parametrize("form", [torch.clone, channels_last])
@pytest.mark.parametrize("compiled", [False, True])
def test_a_large_stem_gets_a_fourth_channel(monkeypatch, launches, form, compiled):
    stock = nn.Sequential(nn.Conv2d(3, 8, 7, 2, 3), nn.BatchNorm2d(8), nn.SiLU()).to(DEVICE)
    if DEVICE == "cpu":  # Inductor would spend its time on C++.
        monkeypatch.setattr(torch._inductor, "compile", without_inductor)
    ours = copy.deepcopy(stock)
    ours = torch.compile(ours, backend="normfuse") if compiled else normfuse.fuse(ours)
    assert_close_in_half(ours, stock, form(randn(2, 3, 12, 12)))
    widths = [one.argument("WINDOW").channels for one in launches if one.kernel.__name__ == "narrow_kernel"]
    assert widths == [4] * (form is channels_last or not compiled)


def test_a_channels_last_model_may_get_a_contiguous_image(launches):
    stock = nn.Sequential(nn.Conv2d(3, 8, 7, 2, 3), nn.BatchNorm2d(8)).to(DEVICE, memory_format=torch.channels_last)
    assert_close_in_half(normfuse.fuse(copy.deepcopy(stock)), stock, randn(2, 3, 12, 12))
    assert [one.argument("WINDOW").channels for one in launches if one.kernel.__name__ == "narrow_kernel"] == [4]


@pytest.mark.parametrize("norm", [nn.Identity, nn.BatchNorm2d])
@pytest.mark.parametrize("in_place", [False, True])
def test_one_channel_gets_eagers_strides(norm, in_place):
    layers = nn.Conv2d(8, 1, 3, bias=False), norm(1), nn.ReLU(in_place), nn.Conv2d(1, 8, 3)
    stock = nn.Sequential(*layers).to(DEVICE)
    assert_close_in_half(normfuse.fuse(copy.deepcopy(stock)), stock, channels_last(randn(2, 8, 7, 8)))


def test_groups_that_cudnn_would_transpose_are_ours(traces):
    layers = nn.Conv3d(20, 24, 3, padding=1, groups=2), nn.ConvTranspose3d(24, 20, 3, groups=2), nn.Conv3d(20, 2, 1)
    stock = nn.Sequential(*layers).to(DEVICE)
    assert_close_in_half(normfuse.fuse(copy.deepcopy(stock)), stock, randn(1, 20, 2, 4, 3))
    assert calls(traces[0])[:2] == [("narrow",)] * 2


def test_a_residual_unit_keeps_the_narrow_kernels(launches):
    stock = Wired(lambda m, x: (m.norm(m.second(x)) + m.other(m.third(x))).relu())
    stock.other = nn.BatchNorm2d(8)
    assert_close_in_half(normfuse.fuse(copy.deepcopy(stock.to(DEVICE))), stock, randn(2, 8, 5, 6))
    assert sum(one.kernel.__name__ == "narrow_weight_kernel" for one in launches) == 3


def overwrites_the_small_image(m, x):
    y = m.second(F.interpolate(x, scale_factor=2))
    return y, x.mul_(2)


@pytest.mark.parametrize(
    ("wiring", "is_folded"),
    [
        (lambda m, x: m.second(F.interpolate(x, scale_factor=2)), True),
        (lambda m, x: m.norm(m.second(F.interpolate(x.relu(), (10, 12), mode="nearest-exact"))), True),
        (lambda m, x: m.second(F.interpolate(x, (10, 13))), False),
        (lambda m, x: m.second(F.interpolate(x, scale_factor=2.1)), False),
        (lambda m, x: m.second(F.interpolate(x, scale_factor=2, mode="bilinear")), False),
        (lambda m, x: F.conv2d(F.interpolate(x, scale_factor=2), m.second.weight), False),
        (overwrites_the_small_image, False),
    ],
)
def test_nearest_upsampling_by_two_is_folded(monkeypatch, traces, wiring, is_folded):
    monkeypatch.setattr(upsampling, "FEWEST_FOLDED", 1)
    assert_same_step(*pair(Wired(wiring)), randn(2, 8, 5, 6, dtype=torch.float64))
    assert (("upsampled",) in calls(traces[0])) == is_folded


@pytest.mark.parametrize(
    ("between", "width", "conversions"),
    [
        (lambda x: F.pixel_shuffle(x, 2), 2, 2),
        (lambda x: F.pad(x, [0, 0, 0, 0], "replicate"), 8, 2),
        (lambda x: F.pad(x, [0, 1, 0, 0], "replicate"), 8, 4),
    ],
)
def test_what_stays_channels_last_between_convolutions(traces, between, width, conversions):
    model = Wired(lambda m, x: m.last(between(m.second(x))))
    model.last = nn.Sequential(nn.Conv2d(width, 3, 3), nn.Conv2d(3, 3, 1))
    assert_same_step(*pair(model), randn(2, 8, 5, 6, dtype=torch.float64))
    names = [node.target.__name__ for node in traces[0].graph.nodes if callable(node.target)]
    assert names.count("convert") == conversions
