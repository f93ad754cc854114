"""Replaying a fused model as CUDA graphs changes nothing that its caller can see."""

import copy
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from fuse_support import assert_same_step, batch, pair, step, without_inductor
from replay_support import Net, alike, both_ways, reasons, trains
from support import DEVICE, channels_last, randn
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import normfuse
from normfuse.graph.replay import clock, kinds, replayers
from normfuse.ops.chain import stages
from normfuse.runtime import cuda_graphs
from normfuse.runtime.launch import Launch

pytestmark = pytest.mark.usefixtures("replays")


def accumulates(model, x):
    for scale in (1, 2):
        model(x.detach().requires_grad_() * scale).sin().sum().backward()


def two_forwards_first(model, x):
    (model(x) * model(x * 2)).sum().backward()


def overwrites_its_output(model, x):
    model(x).relu_().sum().backward()


def drops_an_output(model, x):
    model(x)
    model(x).sum().backward()


def goes_backward_twice(model, x):
    out = model(x)
    out.sum().backward(retain_graph=True)
    model(x * 3).sum().backward(retain_graph=True)
    out.square().sum().backward()


def penalizes_gradients(model, x):
    [dx] = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
    dx.square().sum().backward()


def steps_between_two_backward_passes(model, x):
    out, body = model(x), [*model.conv.parameters(), *model.bn.parameters()]
    out.sum().backward(inputs=body, retain_graph=True)
    torch.optim.SGD(body, 0.5).step()
    model.bn2.weight.data.mul_(2)
    x.data += 1
    out.square().sum().backward(inputs=list(model.head.parameters()))


def freezes_before_backward(model, x):
    out = model(x)
    model.head.requires_grad_(False)
    found = torch.autograd.grad(out.sum(), x, retain_graph=True)
    model.head.requires_grad_(True)
    return found


def changes_a_setting_before_backward(model, x):
    out = model(x)
    with torch.backends.cudnn.flags(enabled=False, allow_tf32=False):
        out.sum().backward()


def writes_through_data_before_backward(model, x):
    out = model(x)
    model.head.weight.data.mul_(2)
    model.bn2.weight.data = model.bn2.weight.data.clone()
    out.sum().backward(retain_graph=True)


def hooks_a_parameter(model, x):
    seen = []
    with model.conv.weight.register_hook(seen.append):
        model(x).sum().backward()
    return seen


def replaces_a_parameter(model, x):
    model.head.weight.data = model.head.weight.data * 2
    for _ in range(4):
        model(x.detach().requires_grad_() * 1).sum().backward()


def loads_a_state(model, x):
    model.load_state_dict({name: value * 2 for name, value in model.state_dict().items()})
    model(x).sum().backward()


def is_checkpointed(model, x):
    for reentrant in (True, False):
        checkpoint(model, x.detach().requires_grad_() * 1, use_reentrant=reentrant).sum().backward()


@pytest.mark.parametrize(
    ("use", "count"),
    [
        (trains, 3),
        (accumulates, 2),
        (two_forwards_first, 2),
        (overwrites_its_output, 1),
        (drops_an_output, 2),
        (goes_backward_twice, 2),
        (penalizes_gradients, 1),
        (steps_between_two_backward_passes, 1),
        (freezes_before_backward, 1),
        (changes_a_setting_before_backward, 1),
        (writes_through_data_before_backward, 1),
        (hooks_a_parameter, 1),
        (replaces_a_parameter, 3),
        (loads_a_state, 1),
        (is_checkpointed, 0),
    ],
)
@both_ways
def test_a_replayed_model_does_what_eager_does(warm, replays, use, count):
    alike(warm, use)
    assert len(replays) == count
    assert_same_step(*warm, batch())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@both_ways
def test_inference_is_replayed_and_follows_the_statistics(replays, mode):
    def infers(model, x):
        outputs = []
        for scale in range(1, 5):
            model.bn.running_mean += 1
            with mode():
                outputs.append(model.eval()(x.detach() * scale))
        return outputs

    alike(pair(Net()), infers)
    assert len(replays) == 3


@both_ways
def test_a_batched_backward_pass_sees_the_buffers_that_forward_saw(replays):
    def use(model, x):
        for _ in range(2):
            model.eval()(x.detach().requires_grad_() * 1).sum().backward()
        out = model(x)
        if model is models[0]:  # Stock batch norm would read them again, and be wrong.
            model.bn.running_var.data += 1
        found = torch.autograd.grad(out, x, randn(2, *out.shape, dtype=out.dtype), is_grads_batched=True)
        model.bn.running_var.fill_(1)
        return found

    alike(models := pair(Net()), use)
    assert len(replays) == 2


@pytest.mark.parametrize("changed", ["head.weight", "mask"])
@both_ways
def test_what_changes_before_backward_raises_as_in_eager(warm, replays, changed):
    for model in warm:
        out = model(batch().requires_grad_() * 1)
        model.state_dict()[changed].add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            out.sum().backward()
        out = None
        loss = model(batch().requires_grad_() * 1).sum()
        loss.backward()
        with pytest.raises(RuntimeError, match="a second time"):
            loss.backward()
    assert replays  # Autograd's thread may still hold the failed call when the second starts.


@both_ways
def test_a_late_retain_graph_needs_no_reproducible_forward_pass(replays):
    """On a GPU, `index_add` gives other bits in each run."""
    index = torch.zeros(64, dtype=torch.long, device=DEVICE)
    ending = lambda m, x, y: torch.zeros_like(y).index_add(0, index, y).sin()  # noqa: E731
    model, x = normfuse.fuse(Net(ending, dropout=0).to(DEVICE)), batch(64).float()
    for keep in (False, False, True):
        with torch.autocast(DEVICE, torch.bfloat16 if DEVICE == "cuda" else torch.float16):
            out = model(x)
        kept = torch.autograd.grad(out.sum(), model.head.weight, retain_graph=keep)
    torch.testing.assert_close(torch.autograd.grad(out.sum(), model.head.weight), kept)
    assert len(replays) == 2


@pytest.mark.parametrize(
    "change",
    [
        lambda m: m.conv.requires_grad_(True),
        lambda m: m.head.requires_grad_(False),
        lambda m: setattr(m.head.weight, "data", m.head.weight.data.view(24, 5).t()),
    ],
    ids=["unfrozen", "frozen", "other strides at the same address"],
)
@both_ways
def test_a_recording_checks_its_tensors_even_where_dynamo_does_not(replays, change):
    models = pair(Net())
    for model in models:
        model.conv.requires_grad_(False)
    for _ in range(2):
        assert_same_step(*models, batch())
    for model in models:
        change(model)
    with torch.compiler.set_stance(skip_guard_eval_unsafe=True):
        for _ in range(2):
            assert_same_step(*models, batch())
    assert len(replays) == 2


@pytest.mark.parametrize(
    "register",
    [
        lambda m: m.register_forward_hook(lambda module, args, kwargs, out: out * 2, with_kwargs=True),
        lambda m: m.register_forward_pre_hook(lambda module, args, kwargs: ((args[0] * 2,), kwargs), with_kwargs=True),
    ],
    ids=["after", "before"],
)
def test_a_hook_with_keywords_that_is_added_later_runs(warm, register):
    for model in warm:
        register(model.head)
    assert_same_step(*warm, batch())


def test_a_model_that_reads_the_options_of_hooks_sees_them_change(replays):
    models = pair(Net(lambda m, x, y: y * (1 + len(m.head._forward_hooks_with_kwargs))))
    for _ in range(2):
        assert_same_step(*models, batch())
    for model in models:
        model.head._forward_hooks_with_kwargs[0] = True
    assert_same_step(*models, batch())


def test_unfreezing_a_resnet_gives_every_parameter_a_gradient(monkeypatch):
    import torchvision

    if DEVICE == "cpu":  # The interpreter would take minutes, and only the gradients' presence counts.
        monkeypatch.setattr(Launch, "__call__", lambda *args, **named: None)
    model = normfuse.fuse(torchvision.models.resnet18().to(DEVICE).requires_grad_(False))
    for trainable, count in ((model.fc, 2), (model, 62)):
        trainable.requires_grad_(True)
        for _ in range(3):
            model.zero_grad()
            model(randn(2, 3, 32, 32)).sum().backward()
            assert sum(parameter.grad is not None for parameter in model.parameters()) == count
        assert reasons(model) == "replayed"


@both_ways
def test_a_second_derivative_uses_the_attention_that_forward_chose(replays):
    def use(model, x):
        for last in (False, False, True):
            with sdpa_kernel(SDPBackend.MATH):  # Only this one has second derivatives.
                out = model(given := x.detach().requires_grad_() * 1)
                if not last:
                    out.sum().backward()
        torch.autograd.grad(out.sum(), given, create_graph=True)[0].square().sum().backward()

    alike(pair(Net(lambda m, x, y: F.scaled_dot_product_attention(*[y[None, None]] * 3))), use)
    assert len(replays) == 2


@pytest.mark.parametrize(
    ("reentrant", "dropout", "replayed"), [(False, 0, True), (True, 0, False), (False, 0.25, False)]
)
def test_a_checkpoint_inside_is_right_and_replayed_where_it_can_be(replays, reentrant, dropout, replayed):
    class Checkpointed(Net):
        def block(self, x):
            return Net.forward(self, x)

        def forward(self, x):
            return checkpoint(self.block, x.sin(), use_reentrant=reentrant).cos()

    models = pair(Checkpointed(dropout=dropout))
    for use in [accumulates] + [accumulates, goes_backward_twice, trains] * (not reentrant):
        alike(models, use)
    assert (reasons(models[0]) == "replayed") == replayed == bool(replays)


@both_ways
def test_a_number_that_changes_once_does_not_end_replay(warm, replays):
    for model in warm:
        model.bn.momentum, model.bn2.eps, model.dropout.p = 0.3, 0.01, 0.5
    for _ in range(2):
        assert_same_step(*warm, batch())
    for model in warm:
        model.bn.momentum, model.dropout.p = 0.4, 0.1
    for _ in range(2):
        assert_same_step(*warm, batch())
    assert len(replays) == 2


@both_ways
def test_third_derivatives(replays):
    def use(model, x, order=1):
        value = model.eval()(x).sin().sum()
        for _ in range(order - 1):
            value = value + torch.autograd.grad(value, x, create_graph=True)[0].square().sum()
        value.backward()

    alike(models := pair(Net()), use)
    alike(models, lambda model, x: use(model, x, 3))
    assert replays


@both_ways
def test_a_script_that_always_keeps_its_graph_is_never_recorded(replays):
    models = pair(Net())
    for _ in range(3):
        alike(models, penalizes_gradients)
    assert not replays


def test_an_input_that_is_part_of_a_buffer_sees_its_update(replays):
    def use(model, x):
        with torch.no_grad():
            return [model(model.mask.view(1, 4, 2, 3)) for _ in range(3)]

    alike(pair(Net(lambda m, x, y: y + m.mask.mul_(0.5).sum() + x.sum())), use)


def test_a_shared_weight_gets_the_same_bits_replayed_or_not(monkeypatch, replays):
    model, x, results = Net(lambda m, x, y: y + m.head(x.flatten(1))).to(DEVICE), batch().float(), []
    for setting in "01":
        monkeypatch.setenv("NORMFUSE_REPLAY", setting)
        fused = normfuse.fuse(copy.deepcopy(model))
        for _ in range(2):
            torch.manual_seed(0)
            with torch.autocast(DEVICE, torch.float16):
                out = fused(x)
            out.sin().sum().backward()
        results.append(fused.head.weight.grad)
    assert replays and torch.equal(*results)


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
@pytest.mark.parametrize("name", ["resnet18", "mobilenet_v2", "efficientnet_b0"])
def test_replayed_training_has_the_same_bits_as_ordinary_training(monkeypatch, replays, name):
    import torchvision

    model = torchvision.models.get_model(name, num_classes=10).to(DEVICE, memory_format=torch.channels_last)
    batches, results = [channels_last(randn(8, 3, 64, 64)) for _ in range(4)], []
    for setting in "01":
        monkeypatch.setenv("NORMFUSE_REPLAY", setting)
        fused = normfuse.fuse(copy.deepcopy(model))
        optimizer = torch.optim.SGD(fused.parameters(), 0.01)
        torch.manual_seed(0)
        for x in batches:
            optimizer.zero_grad()
            with torch.backends.cudnn.flags(enabled=True, deterministic=True):
                with torch.autocast(DEVICE, torch.bfloat16):
                    loss = fused(x).float().square().mean()
                loss.backward()
            optimizer.step()
        results.append(fused.state_dict())
    assert len(replays) == 3
    torch.testing.assert_close(*results, rtol=0, atol=0)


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
