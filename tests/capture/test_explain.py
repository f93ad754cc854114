"""`explain` prints the dispatcher's own decisions, with a reason for all that is left out."""

import copy
import sys

import pytest
import torch
import torch.nn.functional as F
import torchvision
from fuse_support import Model, batch, pair
from support import DEVICE, channels_last, randn
from torch import nn

import normfuse
from normfuse.graph.options import Options
from normfuse.graph.passes import pipeline
from normfuse.ops.conv.narrow import tuning as narrow_tuning


def wide(m, x):
    return m.bn(F.conv2d(x, m.conv.weight.expand(4, 4, 3, 3), padding=1))


@pytest.mark.parametrize(
    ("wiring", "arrange", "ops", "reason"),
    [
        (lambda m, x: F.max_pool2d(m.bn(x).relu(), 2, dilation=2), channels_last, "batch_norm relu", "dilated"),
        (lambda m, x: F.max_pool2d(m.bn(x).relu(), 2), torch.clone, "batch_norm relu", "not channels-last"),
        (
            lambda m, x: F.max_pool2d(m.bn(x) + x, 2),
            channels_last,
            "batch_norm add",
            "not have batch_norm + add + max_pool",
        ),
        (lambda m, x: m.bn(m.conv(x)), channels_last, "conv batch_norm", None),
        (lambda m, x: m.bn(m.conv(x)), torch.clone, "conv batch_norm", None),
        (lambda m, x: m.bn(m.conv(x[:, :, :2])), channels_last, "batch_norm", "not dense and channels-last"),
        (
            lambda m, x: m.bn(m.conv(x[:, :, :2])) + m.bn2(x[:, :, :2]),
            channels_last,
            "batch_norm add",
            "not dense and channels-last",
        ),
        (wide, channels_last, "batch_norm", "half precision only"),
        (lambda m, x: m.bn(F.conv_transpose2d(x, m.conv.weight)), channels_last, "batch_norm", "kind of convolution"),
        (lambda m, x: m.bn(y := m.conv(x)) * y, channels_last, "batch_norm", "result is used elsewhere"),
        (lambda m, x: m.bn(x).exp(), channels_last, "batch_norm", "it ends at exp"),
        (lambda m, x: m.bn(x) + x[:1], channels_last, "batch_norm", "the residual broadcasts"),
        (lambda m, x: (m.bn(x) + x.contiguous()).relu(), channels_last, "batch_norm", "the residual differs"),
    ],
)
def test_it_names_what_ran_and_says_why_no_more(force_route, launches, wiring, arrange, ops, reason):
    force_route("small_batch")
    report = normfuse.explain(Model(wiring).to(DEVICE), arrange(randn(2, 4, 5, 5)))
    [entry] = [entry for entry in report.fused if entry.name == "bn"]
    assert " ".join(entry.ops) == ops and (entry.reason is None if reason is None else reason in entry.reason)
    kernels = {launch.kernel.__name__ for launch in launches}
    assert "pool_kernel" not in kernels and ("small_batch_forward_kernel" in kernels) == ("conv" in ops)


def test_a_layer_norm_that_is_not_matched_is_listed():
    norms = [nn.GroupNorm(2, 4), nn.InstanceNorm2d(4), torchvision.ops.FrozenBatchNorm2d(4), nn.LayerNorm([2, 3])]
    model, _ = pair(nn.Sequential(*norms, nn.LayerNorm(3), Model(lambda m, x: F.layer_norm(m.bn2(m.bn(x)), [2, 3]))))
    skipped = {entry.name: entry for entry in normfuse.explain(model, batch()).skipped}
    assert {name: entry.ops for name, entry in skipped.items()} == dict.fromkeys(["3", "5.layer_norm"], ("layer_norm",))
    assert all("one last dimension" in entry.reason for entry in skipped.values())


def test_without_a_gpu_it_says_what_would_be_fused_on_one(monkeypatch, force_route, launches):
    force_route("gram")
    monkeypatch.setattr(narrow_tuning, "is_large", lambda shape: True)
    shortcut = nn.Sequential(nn.Conv2d(16, 32, 1, 2, bias=False), nn.BatchNorm2d(32))
    block = torchvision.models.resnet.Bottleneck(16, 8, 2, shortcut)
    model = nn.Sequential(nn.BatchNorm2d(16), nn.MaxPool2d(2), block, normfuse.nn.Normalize())
    model, x = model.to(memory_format=torch.channels_last), channels_last(randn(2, 16, 8, 8)).cpu()
    with torch.autocast(DEVICE, torch.bfloat16):
        real = normfuse.explain(copy.deepcopy(model).to(DEVICE), x.to(DEVICE))
    launches.clear()
    monkeypatch.setenv("NORMFUSE_BACKEND", "auto")
    with torch.autocast("cpu", torch.bfloat16):
        imagined = normfuse.explain(model, x)
    assert len(real.fused) == 6 and "Hopper GPU" not in str(real) and "Hopper GPU" in str(imagined) and not launches
    assert [(entry.name, entry.ops) for entry in imagined.fused] == [(entry.name, entry.ops) for entry in real.fused]


class Parallel(nn.Module):
    def __init__(self, count, in_place):
        super().__init__()
        self.in_place = in_place
        self.branches = nn.ModuleList(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)) for _ in range(count))

    def forward(self, x):
        total, *others = [branch[1](y) for branch, y in [(branch, branch[0](x)) for branch in self.branches]]
        for other in others:
            total = total.add_(other).relu_() if self.in_place else total + other
        return total


@pytest.mark.parametrize("in_place", [False, True])
def test_the_passes_take_time_in_proportion_to_the_graph(in_place):
    def calls_for(count):
        calls = [0]

        def backend(module, inputs):
            sys.setprofile(lambda *_: calls.__setitem__(0, calls[0] + 1))
            try:
                pipeline.rewrite(module, Options())
            finally:
                sys.setprofile(None)
            return lambda *_: [inputs[0]]

        torch.compiler.reset()
        torch.compile(Parallel(count, in_place).to(DEVICE), backend=backend, dynamic=False)(randn(3, 4))
        return calls[0]

    assert calls_for(60) < 7 * calls_for(10)


def test_a_depthwise_convolution_that_is_left_out_gets_its_own_reason():
    model = nn.Sequential(nn.Conv2d(8, 8, 3, dilation=2, groups=8), nn.BatchNorm2d(8)).to(DEVICE)
    [entry] = normfuse.explain(model, channels_last(randn(2, 8, 9, 9))).fused
    assert "dilated" in entry.reason


class Stages(nn.Module):
    """Its norms are reached through `zip`, and one has no parameters."""

    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv2d(8, 8, 3, padding=1, groups=groups) for groups in (1, 8, 1))
        self.norms = nn.ModuleList(nn.LayerNorm(shape, elementwise_affine=shape != 8) for shape in ((8,), (4, 8), 8))

    def forward(self, x):
        for conv, norm in zip(self.convs, self.norms, strict=True):
            x = norm(conv(x).permute(0, 2, 3, 1)).permute(0, 3, 1, 2).tanh()
        return x


class WithLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.stages, self.blocks = Stages(), nn.Sequential(*(nn.BatchNorm2d(8) for _ in range(30)))

    def forward(self, x):
        y = self.blocks(self.stages(x))
        return y if y.sum() > 0 else -y


@pytest.mark.parametrize("inductor", [True, False])
def test_the_summary_covers_each_source_of_gain_and_rows_are_folded(monkeypatch, inductor):
    monkeypatch.setenv("NORMFUSE_BACKEND", "auto")
    with torch.autocast("cpu", torch.bfloat16):
        report = normfuse.explain(normfuse.fuse(WithLoss(), inductor=inductor, replay=False), torch.randn(2, 8, 4, 4))
    norms = [*(f"stages.norms.{n}" for n in range(3)), *(f"blocks.{n}" for n in range(30))]
    assert sorted(entry.name for entry in report.entries) == sorted(norms) and len(report.skipped) == (not inductor)
    summary, lines = dict(report.summary), str(report).splitlines()
    assert list(summary) == ["Norms", "Layouts", "Convolutions", "Pieces", "Replay", "Graph breaks"]
    assert ("32 of 32 chains fused; Inductor compiles 1 " if inductor else "32 of 33 chains fused") in lines[0]
    assert "of 3 convolutions" in summary["Layouts"] and "replay=False" in summary["Replay"]
    [cause] = report.breaks
    assert "Data-dependent" in cause and "test_explain.py:" in cause
    assert len(lines) < 18 and max(map(len, lines)) <= 100


def test_a_break_between_a_forwards_own_norms_has_its_place():
    report = normfuse.explain(
        Model(lambda m, x: m.bn2(m.bn(x) * len(x.nonzero().tolist()))).to(DEVICE), randn(2, 4, 2, 2)
    )
    assert len(report.fused) == 2 and "test_explain.py:" in report.breaks[0]
