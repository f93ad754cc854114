"""A change to a model after it was recorded counts from the next call on."""

import pytest
import torch
from fuse_support import assert_same_step, batch, pair
from replay_support import Net, both_ways, reasons
from support import DEVICE, randn

import normfuse
from normfuse.runtime.launch import Launch

pytestmark = pytest.mark.usefixtures("replays")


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
