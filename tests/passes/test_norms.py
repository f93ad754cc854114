"""`fuse` finds group, instance and frozen batch norm, and what stands around any norm, as models spell them."""

import copy

import pytest
import torch
import torch.nn.functional as F
from fuse_support import Model, assert_same_step, batch, pair, without_inductor
from layout_support import assert_nothing_shows
from support import DEVICE, channels_last, randn
from timm.layers import DropPath
from torch import nn
from torch.utils.checkpoint import checkpoint
from torchvision.ops import FrozenBatchNorm2d, stochastic_depth

import normfuse
from normfuse.graph.ir.fusion import fusions
from normfuse.graph.passes.layout import rules


class Norms(Model):
    def __init__(self, wiring):
        super().__init__(wiring)
        self.gn, self.gn2 = nn.GroupNorm(2, 4), nn.GroupNorm(1, 4)
        self.inorm, self.frozen = nn.InstanceNorm2d(4, track_running_stats=True), FrozenBatchNorm2d(4)
        self.embed, self.prelu, self.shared, self.drop = nn.Linear(4, 8), nn.PReLU(4), nn.PReLU(), DropPath(0.5)
        self.gamma = nn.Parameter(torch.randn(4))
        for buffer in self.frozen.buffers():
            buffer.uniform_(0.5, 2)

    def embedding(self, x):
        return self.embed(x.mean((2, 3)))[:, :, None, None].chunk(2, 1)


def diffusion_block(m, x):
    x = m.conv2(x)
    y = m.conv(F.silu(m.gn(x))) + m.embedding(x)[0]
    y = m.gn2(y)
    return (x + m.conv(F.dropout(y * torch.sigmoid(y), 0.0))) / 1.0


def modulated(m, x):
    scale, shift = m.embedding(x)
    return F.silu(m.gn(m.conv(x)) * (1 + scale) + shift)


def frozen_by_hand(m, x, shape=(1, -1, 1, 1)):
    f = m.frozen
    scale = f.weight / (f.running_var + 1e-3).sqrt()
    return F.gelu(m.conv(x) * scale.reshape(shape).to(x.dtype) + (f.bias - f.running_mean * scale).view(shape))


def overwrites_a_frozen_norms_input(m, x):
    y = m.conv(x)
    z = F.silu(m.frozen(y))
    y += z
    return y


PATTERNS = [
    (diffusion_block, ["group_norm silu", "bias group_norm silu"]),
    (modulated, ["bias group_norm scale_shift silu"]),
    (lambda m, x: m.shared(m.inorm(m.conv(x)) + x), ["bias instance_norm add prelu"]),
    (lambda m, x: m.frozen(m.conv(x)).add_(x).relu_(), ["frozen_batch_norm add relu"]),
    (frozen_by_hand, ["frozen_batch_norm gelu"]),
    (overwrites_a_frozen_norms_input, ["frozen_batch_norm silu"]),
    (lambda m, x: m.prelu(m.bn(m.conv(x).relu_())), ["bias relu batch_norm prelu"]),
    (lambda m, x: (x + m.drop(m.bn(x) * m.gamma.view(-1, 1, 1))).relu(), ["batch_norm drop_path add relu"]),
    (lambda m, x: stochastic_depth(m.bn(x), 0.5, "row") + x, ["batch_norm drop_path add"]),
    (lambda m, x: F.adaptive_max_pool2d(m.bn(x).relu(), 1), ["batch_norm relu max_pool"]),
    (lambda m, x: F.batch_norm(x.flatten(2), None, None, training=True).max(2)[0], ["batch_norm max_pool"]),
    (lambda m, x: x / x.norm(dim=1, keepdim=True), ["normalize"]),
    (lambda m, x: x / torch.linalg.vector_norm(x, 2, -1, True).clamp(min=0.9), ["normalize"]),
    (lambda m, x: (m.bn(x).exp() * 1.0).flatten(1).add_(1), ["batch_norm"]),
    # These look alike, and are something else.
    (lambda m, x: x / x.norm(1, dim=1, keepdim=True) + m.bn(x) * m.embedding(x)[0], ["batch_norm"]),
    (lambda m, x: m.drop(m.bn(x)) + m.gamma.view(-1, 1, 1), ["batch_norm drop_path"]),
    (lambda m, x: (mean := m.bn.running_mean.view(-1, 1, 1), m.bn(x) + mean)[1], ["batch_norm"]),
    (lambda m, x: m.gn(x + x[:, :1]) * x[:1, :, :1], ["group_norm"]),
    (lambda m, x: m.bn(x).flatten(2).max(2)[1] * m.bn2(x)[..., 0, 0], ["batch_norm", "batch_norm"]),
]


@pytest.mark.parametrize(("wiring", "chains"), PATTERNS, ids=[f"{n} {p[1][-1]}" for n, p in enumerate(PATTERNS)])
def test_it_is_matched_and_gives_eagers_step(wiring, chains, traces, launches):
    fused, stock = pair(Norms(wiring))
    assert_same_step(fused, stock, batch(5))
    [graph] = [module.graph for module in traces]
    small = [node.meta["small operator"] for node in graph.nodes if "small operator" in node.meta]
    assert [" ".join(names) for names in [f.spec.stage_names for f in fusions(graph)] + small] == chains
    assert launches


class FrozenInTheInputsDtype(FrozenBatchNorm2d):
    """It keeps its vectors flat, and casts them last."""

    def forward(self, x):
        scale = self.weight * (self.running_var + self.eps).rsqrt()
        shift = (self.bias - self.running_mean * scale).reshape(1, -1, 1, 1)
        return x * scale.reshape(1, -1, 1, 1).to(x.dtype) + shift.to(x.dtype)


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("timm.layers.norm_act", "FrozenBatchNormAct2d"),
        ("transformers.models.detr.modeling_detr", "DetrFrozenBatchNorm2d"),
        (__name__, "FrozenInTheInputsDtype"),
    ],
)
def test_other_libraries_frozen_batch_norms_are_matched(module, name):
    norm = getattr(pytest.importorskip(module), name)(4)
    for buffer in norm.buffers():
        buffer.uniform_(0.5, 2)
    fused, stock = pair(nn.Sequential(nn.Conv2d(4, 4, 1), norm))
    assert [(entry.name, entry.ops[0]) for entry in normfuse.explain(fused, batch()).fused] == [
        ("1", "frozen_batch_norm")
    ]
    assert_same_step(fused, stock, batch())


def test_explain_names_each_kind():
    model = Norms(lambda m, x: m.frozen(m.inorm(diffusion_block(m, x)))).to(DEVICE, torch.float64)
    report = normfuse.explain(model, batch())
    assert {entry.name: entry.ops[-1] for entry in report.fused} == {
        "gn": "silu", "gn2": "silu", "inorm": "instance_norm", "frozen": "frozen_batch_norm",
    }  # fmt: skip


def test_a_blocks_input_gets_both_its_gradients_in_the_norms_kernel(traces):
    fused, stock = pair(Norms(lambda m, x: (y := m.conv(x)) + m.conv2(m.gn(y).relu())))
    assert_same_step(fused, stock, batch())
    assert [fusion.spec.passes_input for fusion in fusions(traces[0].graph)] == [True]


def test_instance_norm_uses_its_running_statistics_in_eval_mode(launches):
    fused, stock = pair(Norms(lambda m, x: m.inorm(m.conv(x)).relu()))
    for training in (True, False):
        assert_same_step(fused.train(training), stock.train(training), batch())
    assert launches[-1].kernel.__name__ != "group_backward_kernel"


def after_attention(m, x):
    """Its residual stream is channels-last in eager, and its norms' results are contiguous."""
    stream = x.permute(0, 2, 3, 1).clone(memory_format=torch.contiguous_format).permute(0, 3, 1, 2)
    y = m.conv2(F.instance_norm(m.conv(F.instance_norm(stream).relu())))
    first, last = stream + y, y + m.conv(stream.contiguous())
    return first, last, torch.cat([first, y], 1), F.instance_norm(first)


def test_layouts_are_chosen_after_a_channels_last_tensor_too(traces):
    fused, stock = pair(Norms(after_attention))
    assert_same_step(fused, stock, batch())
    assert [out.stride() for out in fused(batch())] == [out.stride() for out in stock(batch())]
    assert all(fusion.spec.keeps_order for fusion in fusions(traces[0].graph)[:2])


@pytest.mark.parametrize("norm", ["gn", "inorm"])
def test_a_channels_last_model_shows_eagers_strides(norm):
    fused, stock = pair(Norms(lambda m, x: (getattr(m, norm)(x).relu(), m.conv(getattr(m, norm)(x)))))
    x, models = channels_last(batch()), [model.to(memory_format=torch.channels_last) for model in (fused, stock)]
    assert_same_step(*models, x)
    assert [out.stride() for out in fused(x)] == [out.stride() for out in stock(x)]


@pytest.mark.parametrize(
    "wiring",
    [
        lambda m, x: F.dropout(m.conv(m.gn(x))),
        lambda m, x: x.mean((2, 3)).t().contiguous().t()[..., None, None] * m.gn(x.contiguous()),
    ],
)
def test_strides_that_depend_on_the_device_or_on_a_factor_are_eagers(wiring):
    assert_nothing_shows(Norms(wiring), channels_last(batch()))


@pytest.mark.parametrize("ending", [F.silu, F.relu, lambda y: F.max_pool2d(y, 2)])
def test_a_frozen_norms_input_and_buffers_may_change_before_backward(ending):
    found = []
    for model in pair(Norms(lambda m, x: ending(m.frozen(x)))):
        torch.manual_seed(0)
        leaf = channels_last(batch()).requires_grad_()
        out = model(x := leaf * 1)
        for tensor in (x, *model.frozen.buffers()):
            tensor.mul_(2)
        found += [
            torch.autograd.grad(out.square().sum(), leaf, create_graph=again, retain_graph=True)
            for again in (False, True)
        ]
    torch.testing.assert_close(found[:2], found[2:])


def test_a_small_layer_scale_keeps_its_digits_in_float16():
    stock = Norms(lambda m, x: m.gn(x) * m.gamma.view(-1, 1, 1)).to(DEVICE, torch.float16)
    stock.gamma.data.fill_(0.01)
    models, x = (normfuse.fuse(copy.deepcopy(stock)), stock), randn(4, 4, 8, 8, dtype=torch.float16)
    ours, eager = (torch.autograd.grad(m(x), m.gn.bias, torch.full_like(x, 512)) for m in models)
    torch.testing.assert_close(ours, eager)


def test_a_gradient_penalty_on_a_single_sample():
    found, x = [], batch(1).requires_grad_()
    for model in pair(Norms(lambda m, x: m.conv2(m.bn(m.inorm(m.conv(x)).tanh())))):
        [dx] = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        found.append((dx, torch.autograd.grad(dx.square().sum(), model.conv.weight)))
    torch.testing.assert_close(*found)


def test_a_float32_stream_stays_in_float32_and_convolutions_get_half(traces):
    def wiring(m, x):
        stream = m.frozen(m.conv(x)).relu()
        return (m.frozen(m.conv2(m.frozen(m.conv2(stream)).relu())) + stream).relu()

    stock, x = Norms(wiring).to(DEVICE), randn(4, 4, 6, 6)
    fused, exact = normfuse.fuse(copy.deepcopy(stock)), copy.deepcopy(stock).double()
    with torch.autocast(DEVICE, torch.bfloat16):
        outputs = [fused(x), stock(x), exact(x.double())]
    grads = [
        torch.autograd.grad(out.square().sum(), m.conv.weight)[0]
        for out, m in zip(outputs, (fused, stock, exact), strict=True)
    ]
    assert outputs[0].dtype == outputs[1].dtype == torch.float32
    for ours, eager, right in (outputs, grads):
        assert (ours - right).norm() <= 2 * (eager - right).norm()
    specs = [fusion.spec for fusion in fusions(traces[0].graph)]
    assert [(spec.dtype, spec.fork_dtype) for spec in specs] == [(None, "bfloat16"), ("bfloat16", None), (None, None)]


@pytest.mark.parametrize("wiring", [diffusion_block, modulated, PATTERNS[2][0], PATTERNS[6][0]])
def test_the_backend_runs_the_same_kernels(wiring, monkeypatch, launches):
    monkeypatch.setattr(torch._inductor, "compile", without_inductor)
    torch._dynamo.reset()
    stock = Norms(wiring).to(DEVICE, torch.float64)
    model = copy.deepcopy(stock)
    model.compile(backend="normfuse", dynamic=wiring is diffusion_block)
    assert_same_step(model, stock, batch(5))
    assert any("backward" in launch.kernel.__name__ for launch in launches)


def test_normfuses_own_group_norm_stays_whole_under_fuse_and_compile(launches):
    fused, stock = pair(Norms(lambda m, x: normfuse.group_norm(x, 2, m.gamma, residual=x).tanh()))
    x = channels_last(batch())
    assert_same_step(fused, stock, x)
    assert normfuse.explain(fused, x).fused[0].ops == ("group_norm", "add", "tanh")
    launches.clear()
    torch.testing.assert_close(torch.compile(stock, backend="aot_eager", fullgraph=True)(x), stock(x))
    assert [launch.kernel.__name__ for launch in launches] == ["group_forward_kernel"] * 2


def test_a_head_with_no_norm_is_a_region_of_its_own():
    head = nn.Sequential(*[nn.Conv2d(4, 4, 1) for _ in range(3)])
    model = normfuse.fuse(nn.ModuleDict({"head": head, "one": nn.Sequential(nn.Conv2d(4, 4, 1))}).to(DEVICE))
    model.head(model.one(randn(2, 4, 3, 3)))
    assert "head" in normfuse.status(model) and "one" not in normfuse.status(model).split()


def test_a_head_with_nothing_to_fuse_is_recomputed_as_it_was_computed(monkeypatch):
    monkeypatch.setattr(rules, "padded_channels", lambda conv, *_: (8, 8))
    fused, stock = pair(nn.Sequential(*[nn.Conv2d(4, 4, 3, padding=1) for _ in range(3)]))
    x, found = batch().requires_grad_(), []
    for model in (fused, fused, stock):
        found += torch.autograd.grad(checkpoint(model, x, use_reentrant=False).square().sum(), x)
    torch.testing.assert_close(found[:2], found[2:] * 2)
