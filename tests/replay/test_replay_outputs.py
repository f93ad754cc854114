"""A replayed model with several outputs, of which a backward pass may use any."""

import pytest
import torch
import torch.nn.functional as F
from fuse_support import pair
from replay_support import Net, alike, both_ways, reasons
from torch import nn

from normfuse.graph.replay import call, kinds


class Pyramid(Net):
    """Returns two features, a head on the second with a skip around both, a head of its own, and a size."""

    def __init__(self):
        super().__init__()
        self.apart = nn.Linear(24, 2)

    def forward(self, x):
        trunk = self.conv(x).sin()
        low = F.silu(self.bn(trunk))
        high = F.silu(self.bn2(low * trunk))
        return low, high, self.head((high + low + trunk).flatten(1)), self.apart(self.mask).sin(), len(x)


def loss(*outputs):
    return sum(output.sin().sum() for output in outputs)


def uses(*indices):
    def use(model, x):
        outputs = model(x.detach())
        loss(*(outputs[index] for index in indices)).backward()
        return outputs

    return use


def watches_the_features(model, x):
    low, high, head, apart, _ = model(x.detach())
    seen = []
    low.retain_grad()
    high.register_hook(lambda grad: seen.append(grad) or grad * 2)
    loss(low, head, apart).backward()
    return low.grad, seen


def differentiates_by_a_feature(model, x):
    low, high, head, *_ = model(x.detach())
    return torch.autograd.grad(loss(low, head), [low, high, model.conv.weight])


def penalizes_a_features_gradient(model, x):
    _, high, head, *_ = model(x.detach())
    (torch.autograd.grad(loss(head), high, create_graph=True)[0].square().sum() + loss(head)).backward()


def goes_backward_from_each(model, x):
    _, _, head, apart, _ = model(x.detach())
    loss(head).backward()
    loss(apart).backward()


def differentiates_the_head_alone_first(model, x):
    _, high, head, *_ = model(x.detach())
    found = torch.autograd.grad(loss(head), model.head.weight)
    loss(high).backward()
    return found


def goes_through_the_trunk_twice(model, x):
    low, _, head, *_ = model(x.detach())
    loss(head).backward()
    with pytest.raises(RuntimeError, match="a second time"):
        loss(low).backward()


@pytest.fixture
def eager_passes(monkeypatch):
    seen, run = [], call._Call._run_eagerly
    monkeypatch.setattr(call._Call, "_run_eagerly", lambda *arguments: seen.append(1) or run(*arguments))
    return seen


@pytest.mark.parametrize("recorded", [(0, 1, 2, 3), (2,)], ids=str)
@both_ways
def test_any_use_of_the_outputs_gives_eagers_gradients(replays, eager_passes, recorded):
    models = pair(Pyramid())
    others = [uses(0), uses(3), uses(1, 2), uses(2, 3), watches_the_features, differentiates_by_a_feature]
    others += [penalizes_a_features_gradient, goes_backward_from_each, goes_through_the_trunk_twice]
    others += [differentiates_the_head_alone_first]
    alike(models, uses(*recorded))
    for use in others:
        eager_passes.clear()
        alike(models, uses(*recorded))
        assert not eager_passes
        alike(models, use)
    assert len(replays) == 2 * len(others)


@both_ways
def test_what_an_unused_output_alone_depends_on_is_left_alone(replays):
    def hooks_the_unused_head(model, x):
        with model.apart.weight.register_hook(lambda grad: grad * 2):
            uses(2)(model, x)

    def steps_the_unused_head_in_backward(model, x):
        with model.apart.weight.register_post_accumulate_grad_hook(lambda p: p.data.sub_(p.grad) and None):
            uses(2)(model, x)

    def feeds_a_gradient_back(model, x):
        _, _, head, apart, _ = model(x)
        loss(apart).backward()
        loss(head).backward()

    models = pair(Pyramid())
    for use in [
        uses(2),
        uses(2),
        hooks_the_unused_head,
        steps_the_unused_head_in_backward,
        feeds_a_gradient_back,
        feeds_a_gradient_back,
    ]:
        alike(models, use)
    assert len(replays) == 1


def test_a_script_that_changes_its_loss_for_good_is_recorded_anew(monkeypatch, replays, eager_passes):
    monkeypatch.setattr(kinds, "RETRY_CALLS", -3)
    models = pair(Pyramid())
    for use in [uses(2)] + [uses(3)] + [uses(2, 3)] * 10:
        eager_passes.clear()
        alike(models, use)
    assert reasons(models[0]) == "replayed" and not eager_passes
