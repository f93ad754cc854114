"""Fused transformer blocks under autocast, second derivatives, frozen parameters, replay and the backend."""

import copy

import pytest
import torch
from fuse_support import assert_same_step, pair, step, without_inductor
from replay_support import both_ways
from row_support import (
    WIDTH,
    Block,
    attend,
    centred,
    chunked,
    joins_biases,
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
from support import DEVICE, assert_accurate, randn

import normfuse
from normfuse.graph import backend as compile_backend

pytestmark = pytest.mark.usefixtures("any_rows")


def leaves_transposed(m, x):
    return transposed_stream(m, x, lambda m, x: x)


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
