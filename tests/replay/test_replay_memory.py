"""Recordings share their memory, and give it back."""

import gc
import itertools
import weakref

import pytest
import torch
from fuse_support import assert_same_step, batch, pair
from replay_support import alike, recordings, trains
from support import DEVICE, randn, run_python
from torch import nn

from normfuse.graph.replay import budget
from normfuse.runtime import cuda_graphs
from normfuse.runtime.python import without_collections

pytestmark = pytest.mark.usefixtures("replays")


@pytest.mark.gpu
def test_moving_a_model_off_the_device_frees_its_recording(warm):
    warm[0].cpu()
    assert not recordings(warm[0])


def test_shapes_and_modes_share_a_pool_unless_their_calls_overlap(warm, replays):
    for size, training in itertools.product((2, 3, 4) * 2, (True, False)):
        alike([model.train(training) for model in warm], lambda model, x, size=size: trains(model, x[[0, 1] * size]))
    found = recordings(warm[0])
    assert len(found) == 7 and len({recording.pool for recording in found}) == 1

    def overlapping(model, x):
        first, second = model(x[[0, 1] * 2]), model(x[[0, 1] * 3])
        with torch.no_grad():
            third = model(x[[0, 1] * 4])
        return [torch.autograd.grad(out.sin().sum(), model.conv.weight) for out in (first, second)], third

    for _ in range(3):
        replays.clear()
        alike(warm, overlapping)
    assert len(replays) == 3 and len({recording.pool for recording in recordings(warm[0])}) == 3


def test_beside_a_gradient_penalty_a_region_keeps_to_one_pool(warm, replays, monkeypatch):
    monkeypatch.setattr(budget, "SMALL_BYTES", -4)
    monkeypatch.setattr(budget.Budget, "make_way", lambda *_: None)
    monkeypatch.setattr(budget, "GROWTH", float("inf"))

    def penalized(model, x):
        x = x[[0, 1] * 3].requires_grad_()
        [slopes] = torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(slopes.square().sum(), model.conv.weight)

    def overlapping(model, x):
        return [torch.autograd.grad(out.sin().sum(), model.conv.weight) for out in (model(x), model(x * 2))]

    for step in (penalized, *[overlapping] * 4):
        replays.clear()
        alike(warm, step)
    assert len(replays) == 1 and len({recording.pool for recording in recordings(warm[0])}) == 1


def test_a_pool_is_freed_at_once_when_idle_too_small_or_in_the_way(warm, replays, monkeypatch):
    recorder, allocated = type(cuda_graphs.recorder(batch().device)), itertools.count(0, 1 << 30)
    monkeypatch.setattr(budget, "SMALL_BYTES", 0)
    monkeypatch.setattr(recorder, "room", lambda self: 1 << 40)

    def frees(*sizes):
        pools = [weakref.ref(recording.pool) for recording in recordings(warm[0])]
        with without_collections():
            for size in sizes:
                assert_same_step(*warm, batch(size))
            return pools and all(pool() is None for pool in pools)

    monkeypatch.setattr(recorder, "allocated", lambda self: next(allocated))
    with monkeypatch.context() as patched:
        patched.setattr(budget.Budget, "make_way", lambda *_: None)
        assert not frees(4) and frees(4) and not frees(2, 2)
    assert frees(5) and not frees(5, 2, 4) and len(recordings(warm[0])) == 3
    monkeypatch.setattr(budget, "IDLE_CALLS", 2)
    monkeypatch.setenv("NORMFUSE_REPLAY", "0")
    assert frees(*[2] * 19)


def test_shapes_that_seldom_come_again_are_recorded_ever_later(monkeypatch):
    monkeypatch.setattr(budget, "MOST_ORDINARY_CALLS", 16)
    account = budget.Budget("")
    for _ in range(100):
        account.note_recording()
        account.note_call(was_replayed=True)
    assert account.patience() > 3
    for _ in range(300):
        account.note_call(was_replayed=True)
    assert account.patience() == 1


@pytest.mark.gpu
def test_a_dozen_shapes_hold_little_more_than_the_largest(replays):
    blocks = (m for _ in range(6) for m in (nn.Linear(512, 512), nn.BatchNorm1d(512), nn.SiLU()))
    models, held = pair(nn.Sequential(*blocks)), []
    for rows in [*[8192] * 3, *[*range(7600, 1000, -600)] * 3]:
        assert_same_step(*models, randn(rows, 512, dtype=torch.float64))
        held.append(models[0]._compiled_call_impl.region.runner.replays.held())
    assert len(recordings(models[0])) >= 11 and 0 < max(held) < 1.3 * held[2]


RUNS_OUT = """
import copy, torch, normfuse
from normfuse.graph.replay import clock, kinds
from normfuse.runtime import cuda_graphs
clock.CPU_SHARE, kinds.RETRY_CALLS = 0, 0
total, failed = torch.cuda.mem_get_info()[1], []

def capped(function):
    def call(*arguments):
        if not failed:
            torch.cuda.empty_cache()
            torch.cuda.set_per_process_memory_fraction(torch.cuda.memory_reserved() / total)
        result = function(*arguments)
        if not failed and function.__name__ == "cut":  # What follows a cut may fit into blocks that the pool has.
            torch.empty(2**28, device="cuda")
        return result
    return call

def postpone(kind, reason, costly, postpone=kinds.Kind.postpone):
    failed.append(reason)
    torch.cuda.set_per_process_memory_fraction(1.0)
    postpone(kind, reason, costly)

kinds.Kind.postpone = postpone
{target} = capped({target})
layers = [torch.nn.Linear(512, 512), torch.nn.BatchNorm1d(512), torch.nn.SiLU(), torch.nn.Dropout()]
stock = torch.nn.Sequential(*layers, torch.nn.Linear(512, 8)).cuda().double()
fused, x = normfuse.fuse(copy.deepcopy(stock)), torch.randn(4096, 512).cuda().double()
for seed in range(12):
    for model in (fused, stock):
        torch.manual_seed(seed)
        model(x).sin().sum().backward()
torch.testing.assert_close(fused[0].weight.grad, stock[0].weight.grad)
assert failed == ["memory ran out while it was recorded"] and cuda_graphs.recorder(x.device).held(), failed
"""


@pytest.mark.gpu
@pytest.mark.parametrize("target", ["Recorder.capture", "begin_graph", "Capture.cut"])
def test_running_out_of_memory_while_recording_only_puts_it_off(target):
    result = run_python("-c", RUNS_OUT.format(target=f"cuda_graphs.{target}"))
    assert result.returncode == 0, result.stderr[-2000:]


@pytest.mark.gpu
def test_recordings_outlive_each_other_and_free_their_memory(replays):
    def layers():
        return nn.Sequential(*(m for _ in range(4) for m in (nn.Linear(512, 512), nn.BatchNorm1d(512), nn.ReLU())))

    kept, dropped = pair(layers()), pair(layers())
    x, recorder = randn(2048, 512, dtype=torch.float64), cuda_graphs.recorder(torch.device("cuda", 0))
    gc.collect()
    before = recorder.held()
    for models in (dropped, kept, dropped, kept):
        assert_same_step(*models, x)
    both = recorder.held() - before
    del dropped, models
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    litter = [torch.full((1 << 22,), 7.0, device=DEVICE) for _ in range(16)]
    assert_same_step(*kept, x)
    assert len(replays) == 3 and 0 < recorder.held() - before < both and all((t == 7).all() for t in litter)


UNDER_A_CAP = """
import gc, torch, torchvision, normfuse

def train(prepare):
    model = prepare(torchvision.models.resnet18().cuda())
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, 0.9)
    for step, batch in enumerate([16] * 6 + [8, 16, 96, 16, 8, 96] * 3):
        with torch.autocast("cuda", torch.bfloat16), torch.set_grad_enabled(step != 15):
            loss = model(torch.randn(batch, 3, 224, 224, device="cuda")).square().mean()
        if loss.requires_grad:
            optimizer.zero_grad(), loss.backward(), optimizer.step()
    return model

train(lambda model: model)
gc.collect(), torch.cuda.empty_cache()
torch.cuda.set_per_process_memory_fraction(torch.cuda.max_memory_reserved() / torch.cuda.mem_get_info()[1])
assert normfuse.status(train(lambda model: normfuse.fuse(model, replay=True))).regions[0].state == "fused"
"""


@pytest.mark.gpu
def test_a_model_that_trains_under_a_memory_cap_trains_fused_under_it():
    result = run_python("-c", UNDER_A_CAP)
    assert result.returncode == 0, result.stderr[-2000:]
