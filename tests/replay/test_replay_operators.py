"""Which operators are replayed. Any other runs as before."""

import copy

import pytest
import torch
import torch.nn.functional as F
from fuse_support import batch, pair
from replay_support import Net, alike, both_ways, reasons, trains
from support import DEVICE, randn
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import normfuse

pytestmark = pytest.mark.usefixtures("replays")


def rebinds(m, x, y):
    m.mask = m.mask.type_as(y)
    return y + m.mask[:5]


def assigns(m, x, y):
    out = y.clone()
    out[:, 1:3] = y[:, 3:].logcumsumexp(1)
    return out


@pytest.mark.parametrize(
    "ending",
    [
        rebinds,
        assigns,
        lambda m, x, y: y[:, m.mask[:5].argsort()] + y.tril().topk(2).values.prod(),
        lambda m, x, y: F.rms_norm(y, (5,)) + F.unfold(x, 2).mean() + torch.outer(y[0], y[1]).diagonal(),
        lambda m, x, y: y + torch.mul(m.spare, 0.9, out=m.spare) + torch.empty_like(y).exponential_(),
        lambda m, x, y: F.scaled_dot_product_attention(*[y[None]] * 3, dropout_p=0.5),
    ],
)
@both_ways
def test_any_operator_that_stays_on_the_device_is_replayed(replays, ending):
    alike(pair(Net(ending)), trains)
    assert len(replays) == 2


def has_cudnns_attention(stock):
    try:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            stock(randn(4, 128, 128, dtype=torch.float16))
    except RuntimeError as error:
        if "No available kernel" not in str(error):
            raise
        return False
    return True


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
@both_ways
def test_attention_with_dropout_is_replayed_with_eagers_numbers(replays, kernel):
    layer = nn.TransformerEncoderLayer(128, 2, 256, 0.3, batch_first=True)
    stock = nn.Sequential(layer, copy.deepcopy(layer)).to(DEVICE, torch.float16)
    fused = normfuse.fuse(copy.deepcopy(stock), inductor=False)
    if kernel == "CUDNN_ATTENTION" and not has_cudnns_attention(stock):
        pytest.skip("eager has no such kernel with this cuDNN")
    for seed, length in enumerate((128, 128, 128, 64, 64, 128, 64)):
        x, found = randn(4, length, 128, dtype=torch.float16), []
        for model in (fused, stock):
            torch.manual_seed(seed)
            with sdpa_kernel(getattr(SDPBackend, kernel)):
                out = model(x)
                grads = torch.autograd.grad(out, list(model.parameters()), x)
            found.append((out, torch.cat([grad.flatten() for grad in grads]), torch.rand(3, device=DEVICE)))
        for ours, eager in zip(*found, strict=True):
            assert (ours - eager).float().norm() <= 2e-3 * eager.float().norm()
    assert len(replays) >= 4, reasons(fused)


def under_other_modes(m, x, y):
    with torch.no_grad():
        scale = y.abs().sum()
    with torch.autocast(DEVICE, torch.bfloat16):
        return m.head(x.flatten(1)) * y / scale


@pytest.mark.parametrize(
    ("ending", "reason"),
    [
        (lambda m, x, y: (y, y.t()), "a view of"),
        (lambda m, x, y: y + torch.linalg.det(y.T @ y), "may need the CPU"),
        (lambda m, x, y: y.clone().index_put_((y > 0,), y[0, 0]), "may need the CPU"),
        (lambda m, x, y: y + torch.tensor([1, 2, 3, 4, 5], device=y.device), "tensor is not known"),
        (lambda m, x, y: y + x.data.cumsum_(0).sum(), "writes to an input"),
        (lambda m, x, y: F.rrelu(y, training=True), "draws numbers and writes"),
        (lambda m, x, y: y.max(1)[0] + y.argmax(1), None),
        (lambda m, x, y: y * torch.rand(5, device=y.device) + torch.randn_like(y).bernoulli_(0.5), None),
        (under_other_modes, None),
        (lambda m, x, y: F.cross_entropy(y, y.argmax(1), label_smoothing=0.1) + F.mse_loss(y, y.sin()), None),
        (lambda m, x, y: y[:, [0, 2]], "getitem is not known"),
        (lambda m, x, y: y + x.detach().mul_(1).sum(), "writes to an input"),
        (lambda m, x, y: y * torch.ones(()), None if DEVICE == "cpu" else "one device"),
        (lambda m, x, y: y[:, ::2], "not dense in memory"),
    ],
)
def test_what_cannot_be_replayed_runs_as_before(replays, ending, reason):
    fused, stock = pair(Net(ending))
    for x in [batch() for _ in range(3)]:
        with torch.no_grad():
            torch.testing.assert_close(*((torch.manual_seed(0), model(x.clone()))[1] for model in (fused, stock)))
    assert bool(replays) == (reason is None) and (reason or "replayed") in reasons(fused)


class Plain(nn.Module):
    """It has nothing to fuse."""

    def __init__(self, ending):
        super().__init__()
        self.weight, self.ending = nn.Parameter(torch.randn(3, 4)), ending
        self.register_buffer("index", torch.tensor([0, 2]))

    def forward(self, x, k=None):
        y = x
        for _ in range(6):
            y = y.sin() + x
        return self.ending(self, x, y, k)


@torch.no_grad()
def test_an_input_that_is_part_of_a_parameter_sees_its_update():
    models = pair(Plain(lambda m, x, y, k: (torch._foreach_mul_([m.weight], 0.5), y + x)[1]))
    for _ in range(4):
        torch.testing.assert_close(*[model(model.weight.detach()) for model in models])


@torch.no_grad()
def test_integers_that_are_equal_as_floats_have_their_own_recordings(replays):
    models, x = pair(Plain(lambda m, x, y, k: y * m.weight + ((m.index + k) % 7).sum())), batch()[..., 0, 0].clone()
    for k in (3, 4, 2**60, 2**60, 2**60, 2**60 + 1):
        torch.testing.assert_close(*[model(x, k) for model in models])
    assert replays


def test_a_sparse_gradient_is_not_recorded(replays):
    model, _ = pair(Plain(lambda m, x, y, k: y + torch.gather(m.weight, 0, m.index[None], sparse_grad=True).sum()))
    for _ in range(3):
        model(batch()[..., 0, 0].clone()).sum().backward()
    assert model.weight.grad.is_sparse and not replays
