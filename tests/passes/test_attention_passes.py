"""The passes around a transformer's products: Linears, patches, heads, masks and attention."""

import copy

import pytest
import torch
import torch.nn.functional as F
from fuse_support import assert_same_step, pair, step
from row_support import WIDTH, Block, calls, three_linears, tokens
from support import DEVICE, arranged, channels_last, randn
from torch import nn

import normfuse
from normfuse.graph.ir import effects
from normfuse.ops.layout.heads import dense, scores
from normfuse.ops.small.linear import linear
from normfuse.runtime.compat.fx import example_value

pytestmark = pytest.mark.usefixtures("any_rows")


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


def test_returned_keys_may_be_overwritten():
    def wiring(m, x):
        qkv = m.qkv(m.norm(x)).reshape(3, 8, 3, 2, -1).permute(2, 0, 3, 1, 4)
        return qkv[0], qkv[1], qkv[2]

    x = tokens()
    torch.testing.assert_close(*[model(x)[1].mul_(2) for model in pair(Block(wiring))])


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
