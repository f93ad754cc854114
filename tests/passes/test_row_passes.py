"""`fuse` finds layer norms and RMS norms however they are spelled, with the sums, factors and biases around them."""

import copy

import pytest
import timm
import torch
import torch.nn.functional as F
from fuse_support import assert_same_step, pair
from row_support import (
    WIDTH,
    Block,
    attend,
    centred,
    chunked,
    joins_biases,
    mean,
    mixes_tokens,
    modulated,
    over_channels,
    permuted,
    post_norm,
    pre_norm,
    scaled,
    three_linears,
    tokens,
    transposed_stream,
    unbound,
    windows,
)
from support import DEVICE, randn
from torch import nn

import normfuse
from normfuse.graph.ir.fusion import fusions
from normfuse.ops.layout.parts.parts import take_apart

pytestmark = pytest.mark.usefixtures("any_rows")


def rolled_channels(m, x):
    return m.norm(x + m.a(x).roll(1, 2))


def indexed(m, x):
    qkv = m.qkv(x).reshape(3, 8, 3, 2, -1).permute(2, 0, 3, 1, 4)
    return attend(qkv[0], qkv[1], qkv[2])


def by_head(m, x):
    return attend(*m.qkv(x).view(3, 8, 2, -1).transpose(1, 2).chunk(3, -1))


def uses_the_variance(m, x):
    variance = mean(x * x)
    return x * torch.rsqrt(variance + 1e-3) + variance


def overwrites_the_sum(m, x):
    x = x + m.a(x)
    y = (x - mean(x)) * torch.rsqrt(x.detach().var(-1, False, True) + 1e-3)
    return y * x.mul_(2)


def overwrites_what_eager_does_not_save(m, x):
    x = x + m.a(x)
    d = x - mean(x)
    return d * (mean(d.square()) + 1e-3).rsqrt() * m.gain, x.mul_(2)


PATTERNS = [
    (pre_norm, ["layer_norm", "bias add rms_norm", "bias gelu", "bias add layer_norm"]),
    (post_norm, ["add layer_norm", "bias add layer_norm"]),
    (scaled, ["bias scale drop_path add layer_norm"]),
    (modulated, ["bias scale add layer_norm scale_shift"]),
    (windows, ["bias add layer_norm"]),
    (rolled_channels, ["add layer_norm"]),
    (permuted, ["bias scale add", "bias scale add layer_norm"]),
    (unbound, ["parts"]),
    (indexed, ["parts"]),
    (chunked, ["parts"]),
    (by_head, []),
    (three_linears, ["layer_norm"]),
    (centred, ["layer_norm"]),
    (lambda m, x: (x - mean(x)) * torch.rsqrt(x.var(-1, unbiased=False, keepdim=True) + 1e-3), ["layer_norm"]),
    (lambda m, x: (x - mean(x)) * torch.rsqrt(x.var(-1, keepdim=True) + 1e-3), []),
    (lambda m, x: (x - mean(x)) / (mean((x - mean(x)) ** 2).sqrt() + 0.1), []),
    (lambda m, x: x * torch.rsqrt(mean(x.pow(2)) + 1e-3) * (1 + m.gain), ["rms_norm"]),
    (lambda m, x: x * torch.rsqrt(mean((x - mean(x)).pow(2)) + 1e-3), []),
    (lambda m, x: x * torch.rsqrt(x.pow(2).mean(1, keepdim=True) + 1e-3), []),
    (over_channels, ["bias add", "layer_norm gelu"]),
    (lambda m, x: over_channels(m, x, -3) * 2, ["bias add", "layer_norm gelu"]),
    (lambda m, x: over_channels(m, x, -1), ["bias add"]),
    (mixes_tokens, ["layer_norm", "add layer_norm"]),
    (transposed_stream, ["layer_norm", "bias add layer_norm", "bias add layer_norm"]),
    (
        lambda m, x: transposed_stream(m, x, lambda m, x: F.dropout(x)),
        ["layer_norm", "bias add layer_norm", "bias add"],
    ),
    (joins_biases, ["parts"]),
    (uses_the_variance, []),
    (overwrites_the_sum, ["bias add"]),
    (overwrites_what_eager_does_not_save, ["bias add", "layer_norm"]),
    (lambda m, x: F.silu(m.norm(x) * m.gain + m.shift), ["layer_norm silu"]),
    (lambda m, x: m.norm(x.view(3, WIDTH, 8).transpose(1, 2)).relu_(), ["layer_norm relu"]),
    (lambda m, x: F.layer_norm(x, (8, WIDTH)), []),
    (lambda m, x: m.norm(m.a(x) + m.shift), ["layer_norm"]),
    (lambda m, x: (m.norm(y := x + m.a(x)), y), ["bias add", "layer_norm"]),
    (lambda m, x: F.silu(m.a(x)) * m.b(x), []),
]
IDS = [f"{number} {wiring.__name__}" for number, (wiring, _) in enumerate(PATTERNS)]


def found(traces):
    [graph] = [module.graph for module in traces]
    parts = ["parts" for node in graph.nodes if node.target is take_apart]
    return [" ".join(fusion.spec.stage_names) for fusion in fusions(graph)] + parts


@pytest.mark.parametrize(("wiring", "chains"), PATTERNS, ids=IDS)
def test_it_is_matched_and_gives_eagers_step(wiring, chains, traces, launches):
    assert_same_step(*pair(Block(wiring)), tokens())
    assert found(traces) == chains and (launches or not chains)


def test_a_norm_over_channels_follows_a_convolution_into_channels_last(traces):
    def wiring(m, x):
        y = m.first(x)
        y = y * torch.rsqrt(y.pow(2).mean(1, keepdim=True) + 1e-3) * m.gain.view(1, -1, 1, 1)
        return m.second(y)

    stock = Block(wiring)
    stock.first, stock.second = nn.Conv2d(3, WIDTH, 3), nn.Conv2d(WIDTH, 5, 3)
    assert_same_step(*pair(stock), randn(2, 3, 7, 8, dtype=torch.float64))
    assert found(traces) == ["rms_norm"]


def llama(m, x):
    wide = x.to(torch.float32)
    return m.gain * (wide * torch.rsqrt(mean(wide.pow(2)) + 1e-6)).to(x.dtype)


def gemma(m, x):
    wide = x.float()
    return (wide * torch.rsqrt(mean(wide.pow(2)) + 1e-6) * (1.0 + m.gain.float())).type_as(x)


def t5(m, x):
    return m.gain * (x * torch.rsqrt(mean(x.to(torch.float32).pow(2)) + 1e-6)).to(m.gain.dtype)


@pytest.mark.parametrize("weights", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("wiring", [llama, gemma, t5])
def test_each_spelling_rounds_where_it_does(wiring, weights, traces):
    stock, x = Block(wiring).to(DEVICE, weights), tokens(torch.float16) * 1000
    ours, eager = normfuse.fuse(copy.deepcopy(stock))(x), stock(x)
    assert found(traces) == ["rms_norm"] and ours.dtype == eager.dtype
    assert ((ours - eager).abs() > 1e-6 * eager.abs()).float().mean() < 0.02


def test_squares_in_float16_overflow_as_they_do_in_eager():
    stock = Block(lambda m, x: x * torch.rsqrt(mean(x * x) + 1e-6)).to(DEVICE)
    x = tokens(torch.float16) * 1000
    assert torch.equal(normfuse.fuse(copy.deepcopy(stock))(x), stock(x))


def test_a_half_precision_stream_may_be_overwritten_where_eager_saves_a_copy():
    def wiring(m, x):
        x = x + x.sin()
        x += m.a(llama(m, x).to(x.dtype))
        return x

    stock, x = Block(wiring).to(DEVICE, torch.bfloat16), tokens(torch.bfloat16)
    assert_same_step(normfuse.fuse(copy.deepcopy(stock)), stock, x, tolerance=0.1)


def test_a_hook_on_a_returned_stream_sees_all_of_its_gradient():
    def wiring(m, x):
        x = x + m.a(x)
        return x, m.b(m.norm(x)) + x

    results = []
    for model in pair(Block(wiring)):
        torch.manual_seed(0)
        stream, out = model(tokens())
        results.append(torch.autograd.grad(out.sin().sum(), stream))
    torch.testing.assert_close(*results)


def written_after_a_cast(m, x):
    x = m.a(x)
    y = x.float()
    x += m.shift
    return F.layer_norm(y, (WIDTH,))


def cast_without_gradients(m, x):
    with torch.no_grad():
        y = x.float()
    return F.layer_norm(y, (WIDTH,)) * m.gain.float() + x


def large_factors(m, x):
    return F.layer_norm(x.float(), (WIDTH,)) * (m.norm.weight * 300).detach() * (m.rms.weight * 300).detach() / 1e5


@pytest.mark.parametrize("wiring", [written_after_a_cast, cast_without_gradients, large_factors])
def test_a_cast_to_float32_keeps_its_meaning(wiring):
    stock = Block(wiring).to(DEVICE, torch.float16)
    assert_same_step(normfuse.fuse(copy.deepcopy(stock)), stock, tokens(torch.float16), tolerance=0.01)


def permuted_without_gradients(m, x):
    x = x.view(3, 2, 4, WIDTH)
    with torch.no_grad():
        stream = x.permute(0, 3, 1, 2)
    return m.norm((stream + m.a(x).permute(0, 3, 1, 2)).permute(0, 2, 3, 1))


def indexed_without_gradients(m, x):
    qkv = m.qkv(x).reshape(3, 8, 3, 2, -1).permute(2, 0, 3, 1, 4)
    with torch.no_grad():
        q = qkv[0] * 2
    return attend(q, qkv[1], qkv[2])


def shift_is_overwritten(m, x):
    shift = x.detach()[0, 0] * 2
    y = (F.layer_norm(x, (WIDTH,)) + shift) * m.gain
    return y + shift.add_(1)


def reshaped_by_keyword(m, x):
    return m.norm((x + m.a(x)).reshape(shape=(3, 2, 4, WIDTH)))


@pytest.mark.parametrize(
    "wiring", [permuted_without_gradients, indexed_without_gradients, shift_is_overwritten, reshaped_by_keyword]
)
def test_what_lies_between_the_stages_counts(wiring, traces):
    assert_same_step(*pair(Block(wiring)), tokens())
    assert traces


@pytest.mark.parametrize("returned", range(3))
def test_a_returned_permutation_gets_all_of_its_gradient(returned):
    def wiring(m, x):
        x = x.view(3, 2, 4, WIDTH)
        stream = x.permute(0, 3, 1, 2)
        total = stream + m.a(x).permute(0, 3, 1, 2)
        rows = total.permute(0, 2, 3, 1)
        return m.norm(rows), (stream, total, rows)[returned]

    x, results = tokens().requires_grad_(), []
    for model in pair(Block(wiring)):
        out, feature = model(x)
        results.append(torch.autograd.grad(out.sin().sum() + feature.sin().sum(), feature))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("written", ["factor", "branch"])
def test_the_streams_gradient_does_not_need_what_only_the_branch_saved(written):
    results = []
    for model in pair(Block(lambda m, x: m.norm(x[0] * 2 + (x[1] if written == "branch" else m.a(x[1])) * m.gain))):
        torch.manual_seed(0)
        stream, branch = tokens().requires_grad_(), tokens()
        out = model((stream, branch))
        (branch if written == "branch" else model.gain.detach()).mul_(2)
        results.append(torch.autograd.grad(out.sin().sum(), stream))
    torch.testing.assert_close(*results)


def test_backward_reads_the_weight_that_forward_read():
    x, results = tokens().requires_grad_(), []
    for model in pair(Block(lambda m, x: m.norm(m.a(m.norm(x)).sin()))):
        out = model(x)
        model.a.weight.data = model.a.weight.data * 2
        results.append(torch.autograd.grad(out.sin().sum(), x))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("vit_tiny_patch16_224", {"depth": 2, "embed_dim": 24, "img_size": 32, "init_values": 0.5}),
        (
            "swin_tiny_patch4_window7_224",
            {"depths": (2,), "num_heads": (2,), "embed_dim": 8, "img_size": 32, "window_size": 4},
        ),
        ("convnext_atto", {"depths": (1, 2, 1, 1), "dims": (8, 8, 16, 16), "conv_mlp": False, "ls_init_value": 0.5}),
    ],
)
def test_a_stock_model_has_every_layer_norm_fused(name, options):
    fused, stock = pair(timm.create_model(name, num_classes=5, drop_path_rate=0.3, **options))
    x = randn(2, 3, 32, 32, dtype=torch.float64)
    assert_same_step(fused, stock, x, tolerance=1e-8)
    norms = [name for name, module in stock.named_modules() if isinstance(module, nn.LayerNorm)]
    assert {entry.name for entry in normfuse.explain(stock, x).entries if entry.route} == set(norms)
