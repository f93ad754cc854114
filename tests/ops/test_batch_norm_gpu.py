"""What only a GPU can show: streams, graphs, compile counts and 64-bit offsets."""

import pytest
import torch
import torch.nn.functional as F
from support import channels_last, randn
from torch import nn

import normfuse
from normfuse.nn import BatchNormAct
from normfuse.runtime import launch

pytestmark = pytest.mark.gpu


def forward_and_backward(module, x, grad):
    x = x.detach().requires_grad_()
    out = module(x)
    return out.detach(), *torch.autograd.grad(out, (x, *module.parameters()), grad)


def test_side_streams_run_side_by_side(launches):
    module = BatchNormAct(nn.BatchNorm2d(64, track_running_stats=False), "relu").cuda()
    data = [[channels_last(randn(16, 64, 28, 28)) for _ in range(2)] for _ in range(3)]
    expected = [forward_and_backward(module, *pair) for pair in data]
    torch.cuda.synchronize()
    found = []
    for x, grad in data:
        with torch.cuda.stream(torch.cuda.Stream()):
            late = torch.zeros_like(x)
            torch.cuda._sleep(20_000_000)  # A kernel on another stream would run now, and read zeros.
            found.append(forward_and_backward(module, late.copy_(x), grad))
    torch.cuda.synchronize()
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_tensor_on_another_gpu_runs_there():
    x = torch.randn(100, 8, device="cuda:1")
    for _ in range(2):
        torch.testing.assert_close(
            normfuse.batch_norm(x, None, None, training=True), F.batch_norm(x, None, None, training=True)
        )


def test_graph_replays_update_the_statistics_as_calls_do():
    replayed, called = (BatchNormAct(nn.BatchNorm1d(64), "relu").cuda() for _ in range(2))
    x, grad = randn(5000, 64), randn(5000, 64)
    forward_and_backward(BatchNormAct(nn.BatchNorm1d(64), "relu").cuda(), x, grad)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = forward_and_backward(replayed, x, grad)
    for _ in range(3):
        x.normal_()
        graph.replay()
        expected = forward_and_backward(called, x, grad)
        torch.testing.assert_close((results, replayed.state_dict()), (expected, called.state_dict()), rtol=0, atol=0)


def test_changing_row_counts_need_a_handful_of_compiles(monkeypatch, fresh_plans):
    module = BatchNormAct(nn.BatchNorm1d(128), "relu").cuda()
    monkeypatch.setattr(launch, "_launched", set())
    for rows in range(100, 201):
        forward_and_backward(module, randn(rows, 128), randn(rows, 128))
    assert 0 < len(launch._launched) <= 4


@pytest.mark.large
@pytest.mark.parametrize("shape", [(2**23 + 16, 256), (2**11 + 2, 16, 2**16), (2**30 + 64, 2)], ids=str)
def test_more_than_2_to_the_31_elements(shape):
    """The tensor repeats a small one many times, so it has the same statistics and the same results throughout."""
    period = 16 if len(shape) == 2 else 2
    small = [randn(period, *shape[1:], dtype=torch.bfloat16) for _ in range(3)]
    x, residual, grad = (part.expand(shape[0] // period, *part.shape).reshape(shape) for part in small)
    out = normfuse.batch_norm(
        x.requires_grad_(), None, None, training=True, residual=residual.requires_grad_(), activation="relu"
    )
    found = (out, *torch.autograd.grad(out, (x, residual), grad))
    x, residual, grad = (part.double().requires_grad_() for part in small)
    out = F.relu(F.batch_norm(x, None, None, training=True) + residual)
    for ours, exact in zip(found, (out, *torch.autograd.grad(out, (x, residual), grad)), strict=True):
        repeats = ours.detach().view(-1, *exact.shape)
        assert (repeats == repeats[0]).all()
        assert (repeats[-1] - exact).norm() < 2**-8 * exact.norm()
