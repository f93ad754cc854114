"""A large elementwise loss gets Inductor though the `forward` that calls it runs as plain Python."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from fuse_support import Model, two_blocks
from support import DEVICE, assert_accurate, randn
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from torchvision.ops import sigmoid_focal_loss

import normfuse
from normfuse.graph.capture import losses
from normfuse.ops.pieces import pieces
from normfuse.ops.pieces.plan import Plan


@pytest.fixture(autouse=True)
def calls(monkeypatch, fresh_plans):
    """For each call of a compiled loss, whether its plan serves any number of rows."""
    seen, call = [], Plan.__call__

    def noting(plan, arguments):
        if arguments[0].dim() == 2:
            seen.append(plan.rows is not None)
        return call(plan, arguments)

    torch._dynamo.reset()  # It remembers which of a function's sizes vary.
    monkeypatch.setattr(losses, "FEWEST_BYTES", 1)
    monkeypatch.setattr(pieces, "_failures", failures := [])
    monkeypatch.setattr(Plan, "__call__", noting)
    yield seen
    assert not failures


@pytest.fixture
def uncompiled(monkeypatch):
    """Inductor's graphs run as they are, which saves the seconds of a compilation."""
    monkeypatch.setattr(torch._inductor, "compile", lambda graph, *_: graph.forward)


def focal(logits, targets):
    return sigmoid_focal_loss(logits, targets, reduction="sum")


def dice(logits, targets):
    p = logits.sigmoid()
    return (1 - 2 * (p * targets).sum(0) / (p + targets).sum(0)).mean() + F.logsigmoid(logits).mean()


def by_row(logits, targets):
    return ((logits.softmax(1) - targets) ** 2).mean(1)


class Detector(nn.Module):
    """Its loss takes as many rows as `count` says."""

    def __init__(self, loss):
        super().__init__()
        self.backbone, self.loss = Model(two_blocks), loss

    def forward(self, x, count):
        rows = self.backbone(x).movedim(1, -1).flatten(0, 2)
        return select(self.loss, rows, int(count.item()))


def select(loss, rows, count):
    chosen = rows[torch.arange(len(rows), device=rows.device) < count]
    return loss(chosen, (chosen.detach() > 0.5).to(chosen.dtype))


def pair(loss, dtype=torch.float64, **options):
    stock = Detector(loss).to(DEVICE, dtype)
    return normfuse.fuse(copy.deepcopy(stock), **{"inductor": True} | options), stock


def assert_same(models, count, penalty=False):
    found, x = [], randn(2, 4, 4, 5, dtype=torch.float64)
    for model in models:
        random.seed(x.sum().item())
        model.zero_grad()
        out = model(leaf := x.clone().requires_grad_(), torch.tensor(count)).sin().sum()
        if penalty:
            out = torch.autograd.grad(out, leaf, create_graph=True)[0].square().sum()
        out.backward()
        found.append((out, leaf.grad, model.backbone.conv.weight.grad))
    torch.testing.assert_close(*found, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("loss", [focal, dice, by_row])
@pytest.mark.parametrize("penalty", [False, True])
def test_a_loss_is_compiled_for_any_number_of_rows(uncompiled, calls, traces, loss, penalty):
    models = pair(loss)
    for count in (30, 30, 7, 8, 9, 10, 40, 2, 30, 1, 0 if loss is focal else 3):
        assert_same(models, count, penalty)
    assert calls[:7] == [False, False, True, True, True, True, False] and len(traces) <= 6


def test_inductors_kernels_are_right_for_rows_that_they_were_not_compiled_for(calls):
    models = pair(focal)
    for count in (5, 6, 7, 32, 33, 3, 40):
        assert_same(models, count)
    assert calls == [False, True, True, True, True]
    assert "plain Python, with 1 of its losses' pieces compiled by Inductor" in normfuse.status(models[0])


def test_in_half_precision_the_loss_is_eagers_and_its_gradient_as_accurate(calls):
    class Head(nn.Module):
        def __init__(self):
            super().__init__()
            self.unused = nn.Sequential(nn.BatchNorm1d(2))

        def forward(self, logits, targets):
            return targets.min().item() + focal(logits, targets)

    stock = Head().to(DEVICE)
    fused = normfuse.fuse(copy.deepcopy(stock), inductor=True)
    for rows, objects in ((5000, 0), (4001, 0), (3002, 0), (6003, 0), (20004, 500)):
        # As at the start of training, where the rounding of `1 - p` has a bias.
        x, targets = (0.01 * randn(rows, 91) - 4.6).bfloat16(), randn(rows, 91).bfloat16().zero_()
        targets[:objects, 0], values, gradients = 1, [], []
        for model, dtype in ((fused, torch.bfloat16), (stock, torch.bfloat16), (stock, torch.float64)):
            with torch.autocast(DEVICE, torch.bfloat16, enabled=dtype != torch.float64):
                values.append(model(leaf := x.to(dtype, copy=True).requires_grad_(), targets.to(dtype)))
            gradients.append(torch.autograd.grad(values[-1], leaf, torch.full_like(values[-1], 0.7))[0])
        if not objects:  # Their few large terms may each differ by a rounding unit.
            assert abs(values[0] / values[1] - 1) < 1e-4 and abs(values[1] / values[2] - 1) > 0.1
        assert abs(values[0] / values[1] - 1) < torch.finfo(torch.bfloat16).eps
        assert_accurate("dx", *gradients)
    assert calls == [False, True, True]


def test_an_argument_that_eager_does_not_save_may_be_overwritten_before_backward(uncompiled, calls):
    def overwriting(logits, targets):
        result = soft(logits, targets.clone())
        logits.detach().mul_(len(logits) * float(result > -1e30))
        return result

    def soft(logits, targets):
        return (logits.sigmoid() * targets).sum()

    models = pair(overwriting)
    for _ in range(2):
        assert_same(models, 20)
    assert calls == [False, False]


def test_a_checkpoint_around_a_loss_recomputes_what_it_computed(uncompiled, calls):
    def twice(logits, targets):
        return focal(logits, targets) * len(logits.nonzero()) + checkpoint(focal, logits, targets, use_reentrant=False)

    models = pair(twice)
    for _ in range(3):
        assert_same(models, 20)
    assert calls == [False] * 3


@pytest.mark.parametrize("options", [{"inductor": False}, {"inductor": None}], ids=["off", "too small"])
def test_a_loss_with_nothing_to_gain_is_traced_once_at_most(calls, traces, options):
    models = pair(focal, **options)
    assert_same(models, 20)
    first = len(traces)
    for count in (21, 22):
        assert_same(models, count)
    assert not calls and len(traces) == first and "Inductor" not in normfuse.status(models[0])


def test_a_loss_may_be_a_module_in_the_models_own_file(uncompiled, calls):
    class Focal(nn.Module):
        def forward(self, logits, targets):
            return focal(logits, targets) / 3

    models = pair(Focal())
    for _ in range(2):
        assert_same(models, 20)
    assert calls == [False, False]


class Target(nn.Module):
    def __init__(self, values):
        super().__init__()
        self.values = values.detach()

    def forward(self, logits):
        return (logits.sigmoid() - self.values).square().mean()


def builds_a_module(logits, targets):
    return Target(logits * len(targets.nonzero()))(logits)


def catches_an_error(logits, targets):
    try:
        extra = torch.linalg.cholesky(-logits.t() @ logits).sum()
    except RuntimeError:
        extra = 0
    return focal(logits, targets) + extra


def has_a_tangent(logits, targets):
    first = focal(logits, targets) * len(targets.nonzero())
    with forward_ad.dual_level():
        return first + forward_ad.unpack_dual(focal(forward_ad.make_dual(logits, targets), targets)).tangent


def samples(logits, targets):
    return sum(logits[:, index].sigmoid().sum() for index in random.sample(range(4), 2))


def shuffles(logits, targets):
    random.shuffle(order := [0, 1, 2, 3])
    return logits[:, order[0]].sigmoid().sum() + logits[:, order[1]].tanh().sum()


@pytest.mark.parametrize("loss", [builds_a_module, catches_an_error, has_a_tangent, samples, shuffles])
def test_a_loss_that_is_more_than_arithmetic_does_what_it_does_in_eager(uncompiled, loss):
    models = pair(loss)
    for _ in range(4):
        assert_same(models, 20)


def test_layers_that_a_helper_runs_are_no_loss(uncompiled):
    def run(x, layers):
        return layers[0](x).sigmoid().square()

    class WithHelper(Detector):
        def forward(self, x):
            return run(x * x.max().item(), [self.backbone])

    fused = normfuse.fuse(WithHelper(None).to(DEVICE), inductor=True)
    fused(randn(2, 4, 4, 5).requires_grad_())
    assert "backbone 1 2 fused" in " ".join(normfuse.status(fused).split())


def test_bad_input_to_a_loss_raises_eagers_error(uncompiled):
    fused, _ = pair(lambda logits, targets: focal(logits, targets[1:]))
    with pytest.raises(ValueError, match="Target size"):
        fused(randn(2, 4, 4, 5, dtype=torch.float64), torch.tensor(9))
