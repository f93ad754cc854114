"""A call that does not go through Dynamo still sees every change to the model."""

import collections
import gc
import weakref

import pytest
import torch
from fuse_support import batch
from support import DEVICE
from torch import nn

import normfuse
from normfuse.graph.capture import shortcut
from normfuse.runtime.compat import dynamo
from normfuse.runtime.python import without_collections


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(4, 4, 1, bias=False), nn.BatchNorm2d(4), nn.LeakyReLU())
        self.factor, self.factors, self.table = 1, [1.0], {"shift": 0.0}
        self.extras = {}

    def forward(self, x):
        return self.body(x) * self.extras.get("sign", 1) * self.factor * self.factors[0] + self.table["shift"]


class Negated(nn.LeakyReLU):
    def forward(self, x):
        return -x


EDITS = """
conv.weight.data = conv.weight.data.transpose(0, 1)
conv.weight.data = conv.weight.data.float()
conv.weight.requires_grad_(False)
conv.bias = nn.Parameter(norm.weight.detach())
norm.weight = norm.bias
norm.weight = None
del norm.running_mean
norm.running_var = norm.running_var[:1].expand(4)
norm.eps = 1.0
norm.train()
norm.__dict__ = vars(norm) | {"eps": 1.0}
norm.forward = torch.neg
norm.register_forward_hook(lambda *_: None)
norm.register_forward_pre_hook(lambda *_: None)
norm.register_full_backward_hook(lambda *_: None)
norm._forward_hooks = collections.OrderedDict({0: print})
m.body[2].__class__ = Negated
m.body[2] = nn.Tanh()
m.body.append(nn.Tanh())
m.body._modules["0"] = m.body._modules.pop("0")
m.factor = 1.0
m.factors[0] = 2.0
m.table["shift"] = 1.0
m.extras.update({"sign": -1})
patch(nn.LeakyReLU, "forward", Negated.forward)
patch(nn.functional, "leaky_relu", torch.neg)
m, old = Net.__new__(Net), m; vars(m).update(vars(old), factor=2)
x = x[:1]
""".strip().splitlines()


@pytest.fixture
def taken(monkeypatch):
    """The calls that took the shortcut."""
    calls, run = [], dynamo.run_untraced
    monkeypatch.setattr(dynamo, "run_untraced", lambda *args: calls.append(None) or run(*args))
    return calls


def fused():
    return normfuse.fuse(Net().to(DEVICE, torch.float64).eval())


def test_every_edit_sends_the_next_call_through_dynamo(monkeypatch):
    first, x = fused(), batch()
    first(x)
    real = first._fused_call.region.runner._tracer(None).captured
    monkeypatch.setattr(real, "call", lambda *_: "through Dynamo")
    monkeypatch.setattr(shortcut, "PATIENCE", 0)
    for edit in EDITS:
        m, way = fused(), shortcut.Shortcut()
        first._fused_call.region.runner._shortcut, m._fused_call.region = way, first._fused_call.region
        assert isinstance(m(x), torch.Tensor)
        with pytest.MonkeyPatch.context() as patches:
            names = {"m": m, "conv": m.body[0], "norm": m.body[1], "part": m.body[2], "x": x, "patch": patches.setattr}
            exec(edit, globals() | {"collections": collections}, names)
            assert isinstance(names["m"](names["x"]), str), edit


def test_a_replayed_model_takes_it_and_sees_new_values_and_tensors(replays, taken):
    model, x = fused(), batch()
    with torch.no_grad():
        for _ in range(shortcut.PATIENCE + 4):
            model(x)
        taken.clear()
        for edit in (lambda t: t.mul_(2), lambda t: nn.Parameter(t + 1), lambda t: setattr(t, "data", t + 1) or t):
            model.body[1].weight = edit(model.body[1].weight)
            found = model(x)
            with normfuse.disabled():
                torch.testing.assert_close(found, model(x))
    assert len(taken) == 3


def test_it_keeps_nothing_alive(monkeypatch, taken):
    monkeypatch.setattr(shortcut, "PATIENCE", 0)
    model, x = fused(), batch()
    with torch.no_grad():
        model(x), model(x)
    assert taken
    buffer, weight = weakref.ref(model.body[1].running_var), weakref.ref(model.body[0].weight)
    gc.collect()  # The trace has left cycles.
    with without_collections():
        model.body[1].running_var = None
        assert buffer() is None
        del model.body[0]
        assert weight() is None
