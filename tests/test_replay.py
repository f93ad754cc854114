"""Replaying a fused model as CUDA graphs changes nothing that its caller can see.

Without a GPU, a stand-in runs each recorded step again in place of its replay.
"""

import copy
import gc
import threading
import types

import pytest
import torch
import torch.nn.functional as F
from fuse_support import assert_same_step, batch, pair, step, without_inductor
from support import DEVICE, channels_last, randn
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import normfuse
from normfuse.graph import recording, replay
from normfuse.runtime import cuda_graphs


class Net(nn.Module):
    def __init__(self, ending=lambda m, x, y: y, dropout=0.25):
        super().__init__()
        self.conv, self.bn, self.bn2 = nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.BatchNorm2d(4)
        self.head, self.unused, self.ending = nn.Linear(24, 5), nn.Linear(1, 1), ending
        if DEVICE == "cpu":  # The interpreter then runs one program, not one for each channel.
            self.conv.to(memory_format=torch.channels_last)
        self.dropout = nn.Dropout(dropout)
        self.register_buffer("mask", torch.rand(24))

    def forward(self, x):
        y = F.silu(self.bn2(self.dropout(F.relu(self.bn(self.conv(x))))) + x)
        return self.ending(self, x, self.head(y.flatten(1) * self.mask))


class RunsAgain:
    device, generator = torch.device("cpu"), torch.default_generator
    is_current, synchronize, allocated, room = (lambda self, value=value: value for value in (True, None, 0, 1 << 30))

    def capture(self, steps):
        return types.SimpleNamespace(steps=steps, nbytes=1)


@pytest.fixture(autouse=True)
def replays(monkeypatch):
    """One entry for each forward pass that was replayed."""
    monkeypatch.setenv("NORMFUSE_REPLAY", "1")
    monkeypatch.setattr(recording, "HOST_SHARE", 0)  # Other tests share the device.
    monkeypatch.setattr(replay, "ORDINARY_CALLS", 1)
    monkeypatch.setattr(replay, "_other_threads", False)
    main = threading.current_thread()
    monkeypatch.setattr(threading, "main_thread", lambda: main)
    if DEVICE == "cpu":
        monkeypatch.setattr(cuda_graphs, "recorder", lambda device: RunsAgain())
    seen, call = [], recording.Recording.__call__

    def counted(self, arguments):
        outputs = call(self, arguments)
        seen.extend([1] * (outputs is not None))
        return outputs

    monkeypatch.setattr(recording.Recording, "__call__", counted)
    return seen


@pytest.fixture
def warm(replays):
    """A fused model whose training step has been recorded, and its stock copy."""
    models = pair(Net())
    for _ in range(2):
        assert_same_step(*models, batch())
    assert replays.pop() and not replays
    return models


def alike(models, use):
    """Runs `use(model, x)` on both, and compares all that it returns or leaves behind."""
    x, results = batch(), []
    for model in models:
        torch.manual_seed(2)
        model.zero_grad()
        leaf = x.clone().requires_grad_()
        found = use(model, leaf * 1)
        state = [leaf.grad, [p.grad for p in model.parameters()], model.state_dict()]
        results.append((found, state, torch.rand(3, device=DEVICE)))
    torch.testing.assert_close(*results, rtol=1e-9, atol=1e-9)


def trains(model, x):
    optimizer, outputs = torch.optim.SGD(model.parameters(), 0.01, 0.9, weight_decay=0.1), []
    for scale in (1, 2, 3):
        optimizer.zero_grad(set_to_none=scale == 1)
        outputs.append(model(x * scale))
        outputs[-1].square().sum().backward(inputs=list(model.parameters()))
        optimizer.step()
    return outputs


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
        (two_forwards_first, 1),
        (overwrites_its_output, 1),
        (drops_an_output, 2),
        (goes_backward_twice, 1),
        (penalizes_gradients, 1),
        (steps_between_two_backward_passes, 1),
        (freezes_before_backward, 1),
        (changes_a_setting_before_backward, 1),
        (hooks_a_parameter, 1),
        (replaces_a_parameter, 2),
        (loads_a_state, 1),
        (is_checkpointed, 0),
    ],
)
def test_a_replayed_model_does_what_eager_does(warm, replays, use, count):
    alike(warm, use)
    assert len(replays) == count
    assert_same_step(*warm, batch())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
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


def test_a_repeated_forward_pass_sees_the_buffers_that_the_first_saw(replays):
    def use(model, x):
        for _ in range(2):
            model.eval()(x.detach().requires_grad_() * 1).sum().backward()
        out = model(x)
        if normfuse.graph.install.is_fused(model):  # Stock batch norm would read them again, and be wrong.
            model.bn.running_var.data += 1
        found = torch.autograd.grad(out, x, randn(2, *out.shape, dtype=out.dtype), is_grads_batched=True)
        model.bn.running_var.fill_(1)
        return found

    alike(pair(Net()), use)
    assert len(replays) == 2


@pytest.mark.parametrize("changed", ["head.weight", "mask"])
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


def test_a_repeated_forward_pass_notices_a_write_that_left_no_version(warm):
    out = warm[0](batch().requires_grad_() * 1)
    warm[0].head.bias.data += 1
    with pytest.raises(RuntimeError, match="NORMFUSE_REPLAY=0"):
        out.sum().backward(retain_graph=True)


def test_a_repeated_forward_pass_chooses_the_same_attention(replays):
    def use(model, x):
        for last in (False, False, True):
            with sdpa_kernel(SDPBackend.MATH):  # Only this one has second derivatives.
                out = model(given := x.detach().requires_grad_() * 1)
                if not last:
                    out.sum().backward()
        torch.autograd.grad(out.sum(), given, create_graph=True)[0].square().sum().backward()

    alike(pair(Net(lambda m, x, y: F.scaled_dot_product_attention(*[y[None, None]] * 3))), use)
    assert len(replays) == 2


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


@pytest.mark.gpu
def test_moving_a_model_off_the_device_frees_its_recording(warm):
    warm[0].cpu()
    assert not warm[0]._compiled_call_impl.runner.replays.outcomes()


def test_each_shape_has_its_recording_and_idle_ones_are_dropped(warm, replays, monkeypatch):
    monkeypatch.setattr(replay, "IDLE_CALLS", 2)
    for size in (2, 3, 2, 3, 4, 4, 4, 4, 4, 4, 4, 4, 4, 4):
        assert_same_step(*warm, batch(size))
    assert len(replays) >= 9
    assert len(warm[0]._compiled_call_impl.runner.replays.outcomes()) == 1


@pytest.mark.parametrize(
    ("ending", "reason"),
    [
        (lambda m, x, y: (y, y * 2), "more than one"),
        (lambda m, x, y: y[:, [0, 2]], "getitem is not known"),
        (lambda m, x, y: y + x.detach().mul_(1).sum(), "writes to an input"),
        (lambda m, x, y: y * torch.ones(()), None if DEVICE == "cpu" else "one device"),
        (lambda m, x, y: y[:, ::2], "has gaps"),
    ],
)
def test_what_cannot_be_replayed_runs_as_before(replays, ending, reason):
    fused, stock = pair(Net(ending))
    for x in [batch() for _ in range(3)]:
        with torch.set_grad_enabled("input" not in (reason or "")):
            torch.testing.assert_close(*((torch.manual_seed(0), model(x.clone()))[1] for model in (fused, stock)))
    assert bool(replays) == (reason is None)
    reasons = [*normfuse.explain(fused, batch()).replay, *fused._compiled_call_impl.runner.replays.outcomes()]
    assert reason is None or any(reason in line for line in reasons)


@pytest.mark.parametrize("limit", ["NORMFUSE_REPLAY", "HOST_SHARE", "COPIED_BYTES_PER_SECOND", "memory", "threads"])
def test_it_does_not_replay_where_that_is_off_or_would_not_pay(monkeypatch, replays, limit):
    models = pair(Net())
    if limit == "NORMFUSE_REPLAY":
        monkeypatch.setenv(limit, "0")
    elif limit == "memory":
        monkeypatch.setattr(RunsAgain if DEVICE == "cpu" else cuda_graphs.Recorder, "room", lambda self: 0)
    elif limit == "threads":
        assert_same_step(*models, x := batch())
        for model in models:
            (thread := threading.Thread(target=step, args=(model, x))).start()
            thread.join()
    else:
        monkeypatch.setattr(recording, limit, 2 if limit == "HOST_SHARE" else 0)
    for _ in range(3):
        assert_same_step(*models, batch())
    assert not replays


@pytest.mark.parametrize(("mode", "count"), [(None, 2), ("max-autotune-no-cudagraphs", 0)])
def test_the_backend_replays_unless_its_mode_says_otherwise(monkeypatch, replays, mode, count):
    torch.compiler.reset()
    if DEVICE == "cpu" or mode:  # Inductor would spend its time on C++, or on tuning.
        monkeypatch.setattr(torch._inductor, "compile", without_inductor)
    ours, stock = pair(Net(dropout=0))  # Inductor draws other masks.
    normfuse.unfuse(ours).compile(backend="normfuse", mode=mode)
    alike((ours, stock), trains)
    assert len(replays) == count


def test_it_waits_for_a_thread_that_uses_pytorch_to_end(replays):
    models, done = pair(Net()), threading.Event()
    (thread := threading.Thread(target=lambda: done.wait())).start()
    try:
        for _ in range(2):
            assert_same_step(*models, batch())
        assert not replays
    finally:
        done.set()
        thread.join()
    assert_same_step(*models, batch())
    assert replays


def test_a_bad_setting_is_refused(warm, monkeypatch):
    monkeypatch.setenv("NORMFUSE_REPLAY", "yes")
    with pytest.raises(ValueError, match="NORMFUSE_REPLAY is 'yes'"):
        step(warm[0], batch())


@pytest.mark.gpu
def test_a_capture_that_fails_warns_and_leaves_all_working(monkeypatch, replays):
    capture = cuda_graphs.Recorder.capture
    failing = [lambda: torch.rand(1, device=DEVICE).item()]
    monkeypatch.setattr(cuda_graphs.Recorder, "capture", lambda self, steps: capture(self, [*steps, *failing]))
    models = pair(Net())
    with pytest.warns(RuntimeWarning, match="could not be recorded"):
        for _ in range(3):
            assert_same_step(*models, batch())
    assert not replays
    failing.clear()
    alike(pair(Net()), trains)
    assert replays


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
