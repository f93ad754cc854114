"""Passes can be logged and switched off, and under the default backend they follow its size rules."""

import copy
import logging

import pytest
import torch
from support import DEVICE, randn
from torch import nn

import normfuse
from normfuse.graph.passes.pipeline import OPTIONAL, PASSES
from normfuse.runtime import backend


class Net(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.dense, self.depthwise = nn.Conv2d(width, width, 1), nn.Conv2d(width, width, 3, padding=1, groups=width)
        self.norms = nn.ModuleList([nn.BatchNorm2d(width), nn.BatchNorm2d(width), nn.GroupNorm(2, 2 * width)])

    def forward(self, x):
        y = self.norms[0](self.dense(x)).relu_()
        z = self.norms[2](torch.cat([self.norms[1](self.depthwise(y)) + y, y], 1))
        return z * z.sigmoid()


def compare(x, tolerance):
    stock, grad = Net(x.shape[1]).to(DEVICE), randn(len(x), 2 * x.shape[1], *x.shape[2:], dtype=torch.float32)
    found = []
    for model in (normfuse.fuse(copy.deepcopy(stock), inductor=False), stock):
        out = model(x)
        found.append([out, *torch.autograd.grad(out, [model.dense.weight, model.depthwise.weight], grad)])
    for ours, eager in zip(*found, strict=True):
        assert (ours - eager).norm() <= tolerance * eager.norm()


@pytest.mark.parametrize("name", OPTIONAL)
def test_a_model_is_right_without_any_one_pass(monkeypatch, caplog, launches, name):
    monkeypatch.setenv("NORMFUSE_SKIP_PASSES", name)
    with caplog.at_level(logging.DEBUG, "normfuse.passes"):
        compare(randn(2, 8, 4, 4, dtype=torch.float32), 1e-4)
    logged = [record.args[0] for record in caplog.records if record.name == "normfuse.passes"]
    expected = [one.name for one in PASSES if one.name not in (name, "compile_pieces")]  # Its option is off.
    assert logged == expected and (launches or name == "find_norms")


def test_a_pass_that_does_not_exist_is_an_error(monkeypatch):
    monkeypatch.setenv("NORMFUSE_SKIP_PASSES", "respell, lower")
    with pytest.raises(ValueError, match="NORMFUSE_SKIP_PASSES has 'lower'"):
        normfuse.fuse(Net().to(DEVICE))(randn(2, 8, 4, 4, dtype=torch.float32))


@pytest.mark.parametrize(("side", "large"), [(4, False), (64, True)])
def test_the_default_backend_takes_kernels_by_size(monkeypatch, fresh_plans, launches, side, large):
    profile = backend.kernel_profile(torch.device(DEVICE, 0) if DEVICE == "cuda" else torch.device("cpu"))
    monkeypatch.delenv("NORMFUSE_BACKEND")
    monkeypatch.setattr(backend, "kernel_profile", lambda *_: profile)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    compare(randn(1, 64, side, side, dtype=torch.float32), 5e-2 if DEVICE == "cuda" else 1e-2)
    kernels = {launch.kernel.__name__ for launch in launches}
    assert {"forward_kernel", "group_forward_kernel"} <= kernels
    assert ("convert_kernel" in kernels) == large and "depthwise_forward_kernel" not in kernels
