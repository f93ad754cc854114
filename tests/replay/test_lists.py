"""Launch lists. The other tests of this folder that are marked `both_ways` cover them too."""

import copy
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import torchvision
from fuse_support import assert_same_step, batch, pair
from replay_support import Net, alike, reasons, trains
from support import DEVICE, randn
from torch import nn

import normfuse
from normfuse.graph.replay import policy, replayers
from normfuse.graph.replay.lists import tracer
from normfuse.graph.replay.lists.policy import LISTED
from normfuse.ops.chain.dispatch import ChainOp
from normfuse.runtime.compat.tensors import tree_map_only

pytestmark = pytest.mark.parametrize("replays", ["lists"], indirect=True)


def test_a_listed_call_asks_no_dispatcher(warm, replays, monkeypatch):
    monkeypatch.setattr(ChainOp, "decide", None)
    assert_same_step(*warm, batch())
    assert replays and reasons(warm[0]).endswith(LISTED)


def test_the_variable_switches_lists_off(warm, replays, monkeypatch):
    monkeypatch.setenv("NORMFUSE_LAUNCH_LISTS", "0")
    assert_same_step(*warm, batch())
    assert not replays


def test_a_list_serves_what_would_hold_too_much_memory_as_a_recording(replays, monkeypatch):
    monkeypatch.setenv("NORMFUSE_REPLAY", "1")
    monkeypatch.setattr(replayers._Replayer, "_why_not_worth_it", lambda *_: replayers._MEMORY)
    models = pair(Net())
    for _ in range(3):
        assert_same_step(*models, batch())
    assert replays and reasons(models[0]) == f"{replayers._MEMORY}; {LISTED}"


def test_a_list_keeps_no_tensor_of_the_call_that_made_it(replays, monkeypatch):
    storages, add = [], tracer.Tracer.add

    def noting(self, root, is_writable=False, constant=None):
        if constant is None:
            storages.append(weakref.ref(root.untyped_storage()))
        return add(self, root, is_writable, constant)

    monkeypatch.setattr(tracer.Tracer, "add", noting)
    models = pair(Net(lambda m, x, y: (y, y.sigmoid().flatten())))
    for _ in range(2):
        assert_same_step(*models, batch())
    gc.collect()
    assert replays and len(storages) > 20 and not any(storage() for storage in storages)


def test_an_input_that_changes_before_backward_raises_as_in_eager(warm, replays):
    for model in warm:
        x = batch().requires_grad_() * 1
        out = model(x)
        x.add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            out.sum().backward()
    assert replays


def test_an_output_that_backward_reads_is_not_the_callers(replays):
    models = pair(Net(lambda m, x, y: y.tanh()))
    for _ in range(2):
        assert_same_step(*models, batch())
    x, found = batch().requires_grad_(), []
    for model, overwrites in zip(models, (True, False), strict=True):
        torch.manual_seed(0)
        out = model(x * 1)
        loss = out.sum()
        out.data.mul_(0 if overwrites else 1)
        found.append(torch.autograd.grad(loss, [x, *model.conv.parameters()]))
    torch.testing.assert_close(*found)


class Shifted(Net):
    """Autograd gives both shifts the very tensor that the output gets."""

    def __init__(self):
        super().__init__()
        self.shifts = nn.ParameterList(torch.randn(3, 5) for _ in range(2))

    def forward(self, x):
        return super().forward(x) + self.shifts[0] + self.shifts[1]


def test_gradients_share_no_memory_with_each_other_or_the_incoming_one(replays):
    def accumulates(model, x):
        grad = randn(3, 5, dtype=torch.float64)
        for _ in range(3):
            model(x.detach()).backward(grad)
        return grad

    models = pair(Shifted())
    for _ in range(2):
        alike(models, accumulates)
    assert len(replays) == 5


@pytest.mark.parametrize("form", [lambda g: g[:1, :1].expand(3, 5), lambda g: g.view(5, 3).t(), torch._neg_view])
def test_an_incoming_gradient_may_have_any_form(warm, replays, form):
    alike(warm, lambda model, x: model(x).backward(form(randn(16, dtype=torch.float64)[1:].view(3, 5))))
    assert replays


def test_an_input_that_is_not_aligned_runs_ordinarily(warm, replays):
    alike(warm, lambda model, x: model(F.pad(x.flatten(), (1, 0))[1:].view_as(x)).sum().backward())
    assert not replays


def test_pieces_are_steps_of_a_list(replays):
    fused, stock = pair(Net(lambda m, x, y: (y.sin() * y).softmax(1) + y.cos()))
    normfuse.fuse(fused, inductor=True)
    alike((fused, stock), trains)
    assert len(replays) == 2 and "compiled by Inductor" in normfuse.status(fused)


def draws(m, x, y):
    dropped, mask = torch.native_dropout(y.t(), 0.5, True)
    order = torch.randint(5, (5,), device=y.device)
    return (dropped * mask).t().index_select(1, order) + torch.rand_like(y) + torch.empty_like(y).normal_()


@pytest.mark.parametrize("other_strides", [False, True])
def test_a_list_draws_eagers_numbers_and_rewinds_no_generator(replays, monkeypatch, other_strides):
    blank, trace = tracer.blank_results, policy.Lists._trace

    def transposed(*arguments):
        return tree_map_only(
            torch.Tensor, lambda t: t.new_empty(t.shape[::-1]).permute([*range(t.dim())][::-1]), blank(*arguments)
        )

    def without_setters(*arguments):
        with mock.patch("torch.set_rng_state", None), mock.patch("torch.cuda.set_rng_state", None):
            trace(*arguments)

    monkeypatch.setattr(tracer, "blank_results", transposed if other_strides else blank)
    monkeypatch.setattr(policy.Lists, "_trace", without_setters)
    alike(pair(Net(draws)), trains)
    assert len(replays) == 2


def test_a_servers_threads_share_a_list(replays, threaded):
    def serve(x):
        with torch.inference_mode():
            return fused(x)

    fused, stock = (model.eval() for model in pair(Net()))
    requests = [batch() for _ in range(12)]
    with ThreadPoolExecutor(4) as pool:
        serve(requests[0])  # While it traces, other threads run in eager.
        torch.testing.assert_close(list(pool.map(serve, requests)), [stock(x).detach() for x in requests])
    assert replays


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["resnet50", "mobilenet_v3_large", "densenet121"])
def test_listed_training_has_the_bits_and_the_memory_of_ordinary_training(replays, monkeypatch, name):
    monkeypatch.delenv("NORMFUSE_BACKEND")
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    stock, x, found, peaks = torchvision.models.get_model(name).cuda(), randn(16, 3, 128, 128), [], []
    for setting in "01":
        monkeypatch.setenv("NORMFUSE_LAUNCH_LISTS", setting)
        torch.manual_seed(0)
        model = normfuse.fuse(copy.deepcopy(stock))
        for _ in range(4):
            model.zero_grad()
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            with torch.autocast("cuda", torch.bfloat16):
                out = model(x)
            out.float().square().mean().backward()
        peaks.append(torch.cuda.max_memory_allocated() - before)
        found.append((out, model.state_dict(), [parameter.grad for parameter in model.parameters()]))
    torch.testing.assert_close(*found, rtol=0, atol=0)
    assert len(replays) == 3 and peaks[1] <= 1.1 * peaks[0]


def test_zero_has_two_signs(replays):
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(*[nn.BatchNorm2d(4) for _ in range(4)])

        def forward(self, x, factor):
            return self.layers(x).exp() * factor

    model = normfuse.fuse(Scaled().to(DEVICE, torch.float64))
    with torch.no_grad():
        signs = [model(batch(), factor).signbit().all().item() for factor in (1.0, 2.0, 0.0, 0.0, 0.0, -0.0)]
    assert replays and signs == [False] * 5 + [True]
