"""When a call is recorded, and what may happen while it is."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from fuse_support import assert_same_step, batch, pair, step, without_inductor
from replay_support import Net, alike, both_ways, penalizes_gradients, reasons, trains
from support import DEVICE
from torch import nn

import normfuse
from normfuse.graph.replay import clock, kinds, replayers
from normfuse.ops.chain import stages
from normfuse.runtime import cuda_graphs

pytestmark = pytest.mark.usefixtures("replays")


@both_ways
def test_a_script_that_always_keeps_its_graph_is_never_recorded(replays):
    models = pair(Net())
    for _ in range(3):
        alike(models, penalizes_gradients)
    assert not replays


@pytest.mark.parametrize(
    ("limit", "reason"),
    [
        ("NORMFUSE_REPLAY", "is 0"),
        ("CPU_SHARE", "GPU-bound"),
        ("COPIED_BYTES_PER_SECOND", "copying"),
        ("room", "too much memory"),
    ],
)
def test_it_does_not_replay_where_that_is_off_or_would_not_pay_until_that_changes(monkeypatch, replays, limit, reason):
    models = pair(Net())
    monkeypatch.setattr(kinds, "RETRY_CALLS", 1)
    with monkeypatch.context() as limited:
        if limit == "NORMFUSE_REPLAY":
            limited.setenv(limit, "0")
        elif limit == "room":
            limited.setattr(type(cuda_graphs.recorder(batch().device)), "room", lambda self: -(1 << 40))
        else:
            limited.setattr(*((clock, limit, 1e9) if limit == "CPU_SHARE" else (replayers, limit, 0)))
        for _ in range(2):
            assert_same_step(*models, batch())
    assert not replays and reason in reasons(models[0])
    for _ in range(2):
        assert_same_step(*models, batch())
    assert replays


@pytest.mark.parametrize(("mode", "count"), [(None, 2), ("max-autotune-no-cudagraphs", 0)])
def test_the_backend_replays_unless_its_mode_says_otherwise(monkeypatch, replays, mode, count):
    torch.compiler.reset()
    if DEVICE == "cpu" or mode:  # Inductor would spend its time on C++, or on tuning.
        monkeypatch.setattr(torch._inductor, "compile", without_inductor)
    ours, stock = pair(Net(dropout=0))  # Inductor draws other masks.
    normfuse.unfuse(ours).compile(backend="normfuse", mode=mode)
    alike((ours, stock), trains)
    assert len(replays) == count


@pytest.mark.parametrize("dropout", [0, 0.25])
def test_another_thread_draws_numbers_and_synchronizes_during_a_recording(monkeypatch, replays, dropout):
    fused, _ = pair(Net(dropout=dropout))
    drawn, waits, cut = [], [], cuda_graphs.Capture.cut

    def draw():
        return torch.rand(4, device=DEVICE, dtype=torch.float64).tolist()

    def interrupted(capture):
        drawn.append(draws.submit(draw).result())
        waits.append(others.submit(torch.cuda.synchronize if DEVICE == "cuda" else int))
        time.sleep(0.05)
        return cut(capture)

    monkeypatch.setattr(cuda_graphs.Capture, "cut", interrupted)
    with ThreadPoolExecutor(1) as draws, ThreadPoolExecutor(1) as others:
        for _ in range(3):
            fused(batch()).sum().backward()
            drawn.append(draws.submit(draw).result())
    assert waits and not any(wait.exception() for wait in waits)
    assert len(replays) == 2 and len(set(map(tuple, drawn))) == len(drawn)


@pytest.mark.gpu
def test_a_busy_thread_does_not_disturb_recordings(replays):
    done, models = threading.Event(), [pair(Net(dropout=0)) for _ in range(3)]

    def work():
        weight = torch.ones(64, 64, device=DEVICE, requires_grad=True)
        while not done.is_set():
            (torch.rand(64, 64, device=DEVICE) @ weight).sum().backward()
            torch.cuda.synchronize()
            torch.empty(1000).pin_memory()

    for fused, stock in models:  # Tracing saves and restores the generator.
        assert_same_step(fused, stock, batch())
    with ThreadPoolExecutor(1) as pool:
        worker = pool.submit(work)
        try:
            for fused, stock in models * 2:
                x = batch().requires_grad_()
                found = [torch.autograd.grad(m(x * 1).sin().sum(), [x, m.conv.weight]) for m in (fused, stock)]
                torch.testing.assert_close(*found)
        finally:
            done.set()
    assert worker.exception() is None and len(replays) == 6


def test_a_bad_setting_is_refused(warm, monkeypatch):
    monkeypatch.setenv("NORMFUSE_REPLAY", "yes")
    with pytest.raises(ValueError, match="NORMFUSE_REPLAY is 'yes'"):
        step(warm[0], batch())


@pytest.mark.gpu
def test_a_capture_that_fails_warns_and_leaves_all_working(monkeypatch, replays):
    cut, failing = cuda_graphs.Capture.cut, [lambda: torch.ones(1, device=DEVICE).item()]
    monkeypatch.setattr(cuda_graphs.Capture, "cut", lambda self: ([step() for step in failing], cut(self))[1])
    models = pair(Net())
    with pytest.warns(RuntimeWarning, match="recording it failed"):
        for _ in range(3):
            assert_same_step(*models, batch())
    assert not replays
    failing.clear()
    alike(pair(Net()), trains)
    assert replays


@pytest.mark.gpu
@pytest.mark.parametrize("momentum", [0.1, None])
def test_the_callers_own_graph_updates_the_statistics_as_eager_does(momentum):
    models = pair(Net())
    for model in models:
        model.bn.momentum = momentum
    fused, stock = models
    x, stream, graph = batch(), torch.cuda.Stream(), torch.cuda.CUDAGraph()

    def train(model):
        model.zero_grad()
        out = model(x)
        out.square().sum().backward()
        return out.detach(), [parameter.grad for parameter in model.parameters()], list(model.buffers())

    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for model in (fused, stock) * 3:
            torch.manual_seed(0)
            train(model)
    with torch.cuda.graph(graph):
        results = train(fused)
    for seed in range(3):
        x.copy_(batch())
        torch.manual_seed(seed)
        graph.replay()
        torch.manual_seed(seed)
        torch.testing.assert_close(results, train(stock))


def test_a_recording_does_not_add_a_bias_that_the_norm_cancels(replays, monkeypatch):
    monkeypatch.setattr(stages, "_added_bias", None)
    layers = [layer for _ in range(2) for layer in (nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4))]
    models = pair(nn.Sequential(*layers))
    for _ in range(3):
        assert_same_step(*models, batch())
    assert replays


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_slices_of_a_dataset_share_their_traces_and_recordings(replays, traces, mode):
    models, data = pair(Net().eval()), batch(12)
    for first, size in [(5, 4), (2, 3), (0, 3), (7, 3), (1, 2), (0, 2), (9, 3)]:
        with mode():
            torch.testing.assert_close(*(model(data[first : first + size]) for model in models))
    assert len(traces) == 2 and len(replays) == 4
