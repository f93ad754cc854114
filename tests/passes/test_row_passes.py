"""`fuse` finds layer norms and RMS norms however they are spelled, with the sums, factors and biases around them."""

import copy

import pytest
import timm
import torch
import torch.nn.functional as F
from fuse_support import assert_same_step, pair, step, without_inductor
from replay_support import both_ways
from support import DEVICE, arranged, assert_accurate, channels_last, randn
from torch import nn

import normfuse
from normfuse.graph import backend as compile_backend
from normfuse.graph.ir import effects
from normfuse.graph.ir.fusion import fusions
from normfuse.graph.passes.rows import values
from normfuse.ops.layout.heads import dense, scores
from normfuse.ops.layout.parts.parts import take_apart
from normfuse.ops.small.linear import linear
from normfuse.runtime.compat.fx import example_value

WIDTH = 12


@pytest.fixture(autouse=True)
def any_size(monkeypatch):
    monkeypatch.setattr(values, "SMALLEST", 1)


class Block(nn.Module):
    def __init__(self, wiring):
        super().__init__()
        self.wiring, self.norm, self.rms = wiring, nn.LayerNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.a, self.b, self.qkv = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.gain, self.shift = (nn.Parameter(torch.randn(WIDTH)) for _ in range(2))

    def forward(self, x):
        return self.wiring(self, x)


def tokens(dtype=torch.float64):
    return randn(3, 8, WIDTH, dtype=dtype)


def mean(x):
    return x.mean(-1, keepdim=True)


def pre_norm(m, x):
    x = x + m.a(m.norm(x))
    x = x + m.b(F.gelu(m.a(m.rms(x))))
    return m.norm(x)


def post_norm(m, x):
    y = m.norm(F.dropout(m.a(x), 0.3) + x * 2)
    return m.norm(m.b(y) + y)


def scaled(m, x):
    y = m.a(x) * m.gain
    return m.norm(x + y * y.new_empty((len(y), 1, 1)).bernoulli_(0.7).div_(0.7))


def modulated(m, x):
    scale, shift, gate = m.qkv(x[:, 0]).chunk(3, 1)
    x = gate.unsqueeze(1) * m.a(x) + x
    return m.b(m.norm(x) * (1 + scale[:, None]) + shift[:, None]) * x


def windows(m, x):
    x = x.view(3, 2, 4, WIDTH)
    y = m.a(x.transpose(1, 2)).transpose(1, 2).contiguous().roll((1, 1), (1, 2))
    x = (x + y).reshape(3, -1, WIDTH)
    return m.b(m.norm(x)) * x


def rolled_channels(m, x):
    return m.norm(x + m.a(x).roll(1, 2))


def permuted(m, x):
    images = x.view(3, 2, 4, WIDTH).permute(0, 3, 1, 2)
    for layer in (m.a, m.b):
        y = m.gain.view(-1, 1, 1) * layer(images.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        y += images
        images = y
    return m.norm(images.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def attend(q, k, v):
    return (q @ k.transpose(-1, -2)).softmax(-1) @ v


def unbound(m, x):
    return attend(*m.qkv(x).reshape(3, 8, 3, 2, -1).permute(2, 0, 3, 1, 4).unbind(0))


def indexed(m, x):
    qkv = m.qkv(x).reshape(3, 8, 3, 2, -1).permute(2, 0, 3, 1, 4)
    return attend(qkv[0], qkv[1], qkv[2])


def chunked(m, x):
    y = torch.addmm(m.qkv.bias, x.view(-1, WIDTH), m.qkv.weight.t()).view(3, 8, -1)
    q, k, _ = y.split(WIDTH, dim=2)
    return attend(q, k, x)


def by_head(m, x):
    return attend(*m.qkv(x).view(3, 8, 2, -1).transpose(1, 2).chunk(3, -1))


def three_linears(m, x):
    y = m.norm(x)
    q, k, v = (linear(y).view(3, 8, 3, 4).transpose(1, 2) for linear in (m.a, m.b, lambda y: F.linear(y, m.a.weight)))
    return m.b(attend(q, k, v).transpose(1, 2).reshape(x.shape).relu_()).tanh_()


def centred(m, x):
    variance = (x - mean(x)).pow(2).mean(-1, keepdim=True)
    return m.gain * ((x - mean(x)) / torch.sqrt(variance + 1e-3)) + m.shift


def over_channels(m, x, dim=1):
    x = (x + m.a(x)).view(3, 2, 4, WIDTH).permute(0, 3, 1, 2)
    centre = x.mean(dim, keepdim=True)
    y = (x - centre) / torch.sqrt((x - centre).pow(2).mean(dim, keepdim=True) + 1e-3)
    return F.gelu(m.gain[:, None, None] * y + m.shift[:, None, None])


def mixes_tokens(m, x):
    mixed = F.linear(m.norm(x).transpose(1, 2), m.a.weight[:8, :8], m.a.bias[:8]).transpose(1, 2)
    return m.b(m.norm(x + mixed))


def transposed_stream(m, x, ending=lambda m, x: m.norm(x)):
    x = x.view(3, WIDTH, 8).transpose(1, 2)
    x = x + m.a(m.norm(x))
    return ending(m, x + m.b(m.norm(x)))


def leaves_transposed(m, x):
    return transposed_stream(m, x, lambda m, x: x)


def joins_biases(m, x):
    y = F.linear(x, weight=m.qkv.weight, bias=torch.cat((m.gain, m.shift.detach(), m.shift)))
    return attend(*y.reshape(3, 8, 3, 2, -1).permute(2, 0, 3, 1, 4).unbind(0))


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


BLOCKS = [pre_norm, post_norm, scaled, modulated, windows, permuted, unbound, chunked, three_linears, centred]
BLOCKS += [over_channels, mixes_tokens, transposed_stream, joins_biases, leaves_transposed]


@pytest.mark.parametrize("wiring", BLOCKS)
def test_second_derivatives(wiring):
    results = []
    for model in pair(Block(wiring)):
        torch.manual_seed(0)
        leaves = [tokens().requires_grad_(), *model.parameters()]
        grads = torch.autograd.grad(model(leaves[0]).sin().sum(), leaves, create_graph=True, allow_unused=True)
        penalty = sum(grad.square().sum() for grad in grads if grad is not None)
        results.append(torch.autograd.grad(penalty, leaves, materialize_grads=True))
    torch.testing.assert_close(*results, rtol=1e-8, atol=1e-8)


@pytest.mark.parametrize("stream", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("wiring", BLOCKS)
@pytest.mark.filterwarnings("ignore:Mismatch dtype")
def test_under_autocast_it_is_as_accurate_as_eager(wiring, stream):
    stock, x = Block(wiring).to(DEVICE).eval(), tokens(torch.bfloat16).to(stream)
    results = []
    for model, given in (
        (normfuse.fuse(copy.deepcopy(stock)), x),
        (stock, x),
        (copy.deepcopy(stock).double(), x.double()),
    ):
        with torch.autocast(DEVICE, torch.bfloat16):
            one = step(model, given)
        results.append({"out": one["outputs"][0], "dx": one["dx"], **one["gradients"]})
    ours, eager, exact = results
    assert {name: getattr(value, "dtype", None) for name, value in ours.items()} == {
        name: getattr(value, "dtype", None) for name, value in eager.items()
    }
    for name, value in ours.items():
        if value is not None and wiring not in (post_norm, scaled):  # Random numbers may depend on the dtype.
            assert_accurate(name, value.bfloat16(), eager[name].bfloat16(), exact[name])
        elif value is not None:
            assert (value - eager[name]).norm() <= 0.02 * eager[name].norm(), name


def test_a_norm_over_channels_follows_a_convolution_into_channels_last(traces):
    def wiring(m, x):
        y = m.first(x)
        y = y * torch.rsqrt(y.pow(2).mean(1, keepdim=True) + 1e-3) * m.gain.view(1, -1, 1, 1)
        return m.second(y)

    stock = Block(wiring)
    stock.first, stock.second = nn.Conv2d(3, WIDTH, 3), nn.Conv2d(WIDTH, 5, 3)
    assert_same_step(*pair(stock), randn(2, 3, 7, 8, dtype=torch.float64))
    assert found(traces) == ["rms_norm"]


def test_linears_of_one_input_add_its_gradient_up_themselves(traces, launches):
    assert_same_step(*pair(Block(three_linears)), tokens())
    nodes = traces[0].graph.nodes
    assert [node.args[3] for node in nodes if node.target is linear] == [True, True, False]
    assert sum(node.target is dense for node in nodes) == 4
    assert sum(launch.kernel.__name__ == "bias_kernel" for launch in launches) == 3


def test_linears_that_serve_different_outputs_stay_apart():
    for model in (models := pair(Block(lambda m, x: (m.a(x), m.b(x))))):
        torch.manual_seed(0)
        for out in model(tokens().requires_grad_()):
            out.sin().sum().backward()
    torch.testing.assert_close(*[[parameter.grad for parameter in model.parameters()] for model in models])


@pytest.mark.parametrize("inductor", [False, True])
@pytest.mark.parametrize(("length", "keys"), [(33, 40), (40, 40), (9, 9)])
def test_keys_get_rows_of_zeros_where_that_aligns_the_scores(length, keys, inductor, traces):
    def wiring(m, x):
        q, k, v = m.qkv(x).view(3, length, 3, 2, -1).permute(2, 0, 3, 1, 4)
        weights = ((q * 0.5) @ k.transpose(2, 3) + x[0, :, 0]).softmax(-1)
        return (weights @ v).transpose(1, 2).reshape(x.shape)

    stock, x = Block(wiring).to(DEVICE), randn(3, length, WIDTH, dtype=torch.float32)
    with torch.autocast(DEVICE, torch.float16):
        ours, eager = step(normfuse.fuse(copy.deepcopy(stock), inductor=inductor), x), step(stock, x)
    torch.testing.assert_close(ours, eager, rtol=0.02, atol=0.02)
    [product] = traces[0].graph.find_nodes(op="call_function", target=scores)
    assert example_value(product).shape[3] == keys


def test_a_mask_for_packed_sequences_is_dropped_if_the_positions_are_plain(traces):
    def wiring(m, x):
        y, places = m.norm(x)[:, None], positions(x)
        sequence = (torch.diff(places, prepend=places[:1] - 1) != 1).cumsum(0)
        mask = (places[:, None] >= places) & sequence[places[:, None]].__eq__(sequence[places])
        return F.scaled_dot_product_attention(y, y, y, mask)

    assert_same_step(*pair(Block(wiring)), tokens())
    [node] = traces[0].graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention)
    assert node.args[3] is None and node.kwargs["is_causal"]


def test_heads_are_copied_in_wide_elements():
    x = randn(8, 64, 3, 4, 64, dtype=torch.float64)[:, :, 1].transpose(1, 2).requires_grad_()
    y, grad = dense(x, returns_alike=True), randn(*x.shape, dtype=x.dtype)
    [dx] = torch.autograd.grad(y, x, grad)
    assert y.is_contiguous() and dx.transpose(1, 2).is_contiguous() and torch.equal(y, x) and torch.equal(dx, grad)


@pytest.mark.parametrize("layout", [arranged, channels_last])
@pytest.mark.parametrize(
    ("ending", "side", "is_product"),
    [
        (lambda m, y: m.norm(y.flatten(2).transpose(1, 2)), 8, True),
        (lambda m, y: m.norm(y.permute(0, 2, 3, 1)), 8, True),
        (lambda m, y: m.norm(y.permute(0, 3, 2, 1)), 8, False),
        (lambda m, y: m.norm(y.permute(0, 2, 3, 1)), 9, False),
        (lambda m, y: y.flatten(2).transpose(1, 2) * 2, 8, False),
    ],
)
def test_a_convolution_over_patches_is_a_product(ending, side, is_product, layout, traces):
    stock = Block(lambda m, x: ending(m, m.patches(x)))
    stock.patches = nn.Conv2d(3, WIDTH, (4, 8), (4, 8))
    stock, x = stock.to(DEVICE, torch.float16), layout(randn(2, 3, side, 24, dtype=torch.float16))
    ours, eager = step(normfuse.fuse(copy.deepcopy(stock)), x), step(stock, x)
    torch.testing.assert_close(ours, eager, rtol=0.02, atol=0.02)
    assert ours["outputs"][0].stride() == eager["outputs"][0].stride()
    assert any("conv" in effects.name(node) for node in traces[0].graph.nodes) != is_product


def positions(x):
    return torch.arange(x.shape[1], device=x.device)


def written_to(x):
    mask = positions(x)[:, None] >= positions(x)
    mask[0] = True
    return mask


@pytest.mark.parametrize(
    ("mask", "dropout", "is_kept"),
    [
        (lambda x: positions(x)[:, None] >= positions(x), 0.0, False),
        (lambda x: (positions(x)[:, None] >= 0).expand(3, 1, 8, 8), 0.0, False),
        (lambda x: positions(x)[:, None] >= positions(x), 0.5, True),
        (lambda x: positions(x)[:, None] >= positions(x) - 1, 0.0, True),
        (lambda x: (positions(x)[:, None] >= positions(x)) | (x[0, :, :8] > 9), 0.0, True),
        (lambda x: torch.randint(1, (8, 8), device=x.device) == 0, 0.0, True),
        (written_to, 0.0, True),
    ],
)
def test_a_mask_that_is_plain_for_any_input_is_dropped(mask, dropout, is_kept, traces):
    def wiring(m, x):
        y = m.norm(x)[:, None]
        return F.scaled_dot_product_attention(y, y, y, mask(x), dropout)

    assert_same_step(*pair(Block(wiring)), tokens())
    [node] = traces[0].graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention)
    assert (node.args[3] is not None) == is_kept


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


def test_a_transposed_stream_that_is_returned_keeps_its_strides():
    models, x = pair(Block(lambda m, x: transposed_stream(m, x, lambda m, x: (x, m.norm(x))))), tokens()
    torch.testing.assert_close(*[model(x) for model in models], check_stride=True)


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


def test_returned_keys_may_be_overwritten():
    def wiring(m, x):
        qkv = m.qkv(m.norm(x)).reshape(3, 8, 3, 2, -1).permute(2, 0, 3, 1, 4)
        return qkv[0], qkv[1], qkv[2]

    x = tokens()
    torch.testing.assert_close(*[model(x)[1].mul_(2) for model in pair(Block(wiring))])


@pytest.mark.parametrize("wiring", [pre_norm, unbound, three_linears])
def test_batched_gradients(wiring):
    x, results = tokens().requires_grad_(), []
    for model in pair(Block(wiring)):
        torch.manual_seed(0)
        out = model(x)
        results.append(torch.autograd.grad(out, x, randn(2, *out.shape, dtype=out.dtype), is_grads_batched=True))
    torch.testing.assert_close(*results)


@both_ways
def test_a_new_cache_of_keys_does_not_prevent_replay(replays):
    models = pair(Block(lambda m, x: torch.cat([torch.tensor([], dtype=x.dtype, device=x.device), pre_norm(m, x)], -2)))
    for _ in range(3):
        assert_same_step(*models, tokens())
    assert len(replays) == 2


@pytest.mark.parametrize("trained", ["bias", "weight", "norm", "gain"])
@pytest.mark.parametrize("wiring", [pre_norm, scaled, unbound, three_linears])
def test_only_some_parameters_are_trained(wiring, trained):
    results = []
    for model in pair(Block(lambda m, x: wiring(m, x) * m.norm.bias.sum() * m.gain.sum() * m.a.weight.sum())):
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(trained in name)
        torch.manual_seed(0)
        model(tokens()).sin().sum().backward()
        results.append([parameter.grad for parameter in model.parameters()])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("wiring", [pre_norm, modulated, unbound])
def test_other_sizes(wiring):
    fused, stock = pair(Block(wiring if wiring is not unbound else lambda m, x: attend(*m.qkv(x).chunk(3, -1))))
    for shape in ((3, 8), (4, 9), (2, 17), (1, 1)):
        assert_same_step(fused, stock, randn(*shape, WIDTH, dtype=torch.float64))


@both_ways
@pytest.mark.parametrize("wiring", [pre_norm, modulated, unbound, three_linears])
def test_a_block_is_replayed(wiring, replays):
    models = pair(Block(lambda m, x: m.norm(wiring(m, x).reshape(x.shape)).sin().cos()))
    for _ in range(3):
        assert_same_step(*models, tokens())
    assert len(replays) == 2


@pytest.mark.parametrize("wiring", [pre_norm, modulated, centred])
def test_the_backend_finds_them_too(wiring, monkeypatch, launches):
    monkeypatch.setattr(compile_backend, "compile_with_inductor", without_inductor)
    monkeypatch.setattr(compile_backend, "compile_keeping_saved_tensors", without_inductor)
    torch.compiler.reset()
    stock = Block(wiring).to(DEVICE, torch.float64)
    model = copy.deepcopy(stock)
    model.compile(backend="normfuse")
    assert_same_step(model, stock, tokens())
    assert any(launch.kernel.__name__ == "rows_backward_kernel" for launch in launches)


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


def layer(m, x):
    x = x + m.a(m.norm(x))
    return x + m.b(m.norm(x))


def calls(graph, name):
    return [node for node in graph.nodes if effects.is_call(node) and effects.name(node) == name]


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


def heads(x):
    return x.view(len(x), -1, 3, WIDTH // 3).transpose(1, 2)


def merged(m, y):
    return m.b(y.transpose(1, 2).contiguous().view(len(y), -1, WIDTH))


def attention(m, x, ending=merged, factor=0.5, **options):
    q, k, v = (heads(value).contiguous() for value in (m.a(x) * factor, m.b(x), m.a(m.norm(x))))
    return ending(m, F.scaled_dot_product_attention(q, k, v, **options))


def split_attention(m, x):
    q, k, v = map(heads, m.qkv(x).split(WIDTH, 2))
    q = q * m.gain[:4] + torch.cat((-q[..., 2:], q[..., :2]), -1)
    return merged(m, F.scaled_dot_product_attention(q.contiguous(), k.contiguous(), v.contiguous(), is_causal=True))


def keys(m, x, use):
    source = m.a(x)
    k = heads(source).contiguous()
    return use(merged(m, F.scaled_dot_product_attention(heads(m.b(x)), k, k)), source, k)


def queries(m, x, use):
    source = m.a(x)
    q, k = heads(source * 0.25).contiguous(), heads(m.b(x))
    return use(merged(m, F.scaled_dot_product_attention(q, k, k)), source)


def columns_as_keys(m, x):
    k = m.a(x).view(len(x), 3, WIDTH // 3, -1).transpose(2, 3).contiguous()
    return F.scaled_dot_product_attention(heads(m.b(x)), k, k)


ATTENTIONS = {
    "plain": (attention, 0, True),
    "with a scale": (lambda m, x: attention(m, x, scale=1.5), 0, True),
    "a factor that rounds": (lambda m, x: attention(m, x, factor=0.3), 0, False),
    "a negative factor": (lambda m, x: attention(m, x, factor=-0.5), 0, False),
    "dropout": (lambda m, x: attention(m, x, dropout_p=0.3), 3, True),
    "reshaped": (lambda m, x: attention(m, x, lambda m, y: m.b(y.transpose(1, 2).flatten(2))), 0, True),
    "returned": (lambda m, x: attention(m, x, lambda m, y: y), 1, True),
    "viewed": (lambda m, x: attention(m, x, lambda m, y: y.view(-1, WIDTH) * 2), 1, True),
    "seen later": (lambda m, x: attention(m, x, lambda m, y: y.transpose(1, 2) * 2), 1, True),
    "its copy is returned": (lambda m, x: attention(m, x, lambda m, y: y.transpose(1, 2).contiguous()), 1, True),
    "split and rotated": (split_attention, 0, False),
    "keys alone": (lambda m, x: keys(m, x, lambda y, source, k: y), 0, False),
    "keys are returned": (lambda m, x: keys(m, x, lambda y, source, k: (y, k)), 1, False),
    "their source is returned": (lambda m, x: keys(m, x, lambda y, source, k: (y, source)), 1, False),
    "their source is overwritten": (lambda m, x: keys(m, x, lambda y, source, k: y + source.mul_(2)), 1, False),
    "the factor's operand is overwritten": (lambda m, x: queries(m, x, lambda y, q: y + q.mul_(2)), 0, False),
    "the factor's operand is read": (lambda m, x: queries(m, x, lambda y, q: y + q), 0, True),
    "keys in columns": (columns_as_keys, 1, False),
}


@pytest.mark.parametrize("case", ATTENTIONS)
def test_attention_reads_its_operands_where_they_lie(case, traces):
    wiring, copies, folds = ATTENTIONS[case]
    models, x = pair(Block(wiring)), tokens()
    assert_same_step(*models, x)
    [node] = calls(traces[0].graph, "scaled_dot_product_attention")
    assert sum(operand.target == "contiguous" for operand in node.all_input_nodes) == copies
    assert (node.kwargs.get("scale") not in (None, 1.5)) == folds
    results = []
    for model in models:
        torch.manual_seed(0)
        results.append([model(x), model(x[:2, :5].contiguous())])
    torch.testing.assert_close(*results, check_stride=True)


def test_a_copy_of_the_attentions_result_may_be_overwritten():
    def ending(m, y):
        return m.b(y.transpose(1, 2).contiguous().mul_(2).flatten(2))

    assert_same_step(*pair(Block(lambda m, x: attention(m, x, ending))), tokens())


def test_attention_in_half_precision_runs_eagers_kernel_on_eagers_numbers():
    stock = Block(attention).to(DEVICE)
    fused, x, kernels, results = normfuse.fuse(copy.deepcopy(stock)), tokens(torch.float32), [], []
    for model in (fused, stock):
        with torch.autocast(DEVICE, torch.bfloat16):
            model(x)
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
                results.append(model(x))
        kernels.append({event.name for event in profile.events() if "_scaled_dot_product" in event.name})
    assert kernels[0] == kernels[1] != set()
    torch.testing.assert_close(*results)
