"""Python in `forward` does what it does in eager, whether it is traced or not."""

import itertools
import random
import sys
import textwrap
import types
import warnings

import numpy as np
import pytest
import torch
from idioms import OTHERS, TRACED
from support import DEVICE

import normfuse
from normfuse.graph.capture import install, shortcut

FILE = """
import collections, contextlib, contextvars, copy, dataclasses, enum, functools, gc, heapq, io, itertools, logging
import math, os, random, sys, threading, time, types, warnings, weakref
import numpy as np, torch, torch.nn.functional as F
from torch import nn

class Net(nn.Module):
    def forward(self, x):
        y = self.block(x).tanh()
{body}

m, x, log = Net(), torch.randn(3, 4, device=DEVICE), []
m.block = {block}.to(DEVICE)
"""
# A `forward` that calls a norm itself is captured between its graph breaks. Any other runs as plain Python.
BLOCKS = {"own norm": "nn.BatchNorm1d(4)", "child's norm": "nn.Sequential(nn.BatchNorm1d(4))"}
_numbers = itertools.count()


@pytest.fixture(autouse=True)
def takes_shortcuts(monkeypatch):
    """An edit must then get past neither the snapshot nor Dynamo's own guards."""
    monkeypatch.setattr(shortcut, "PATIENCE", 0)


def modes():
    nesting = torch.autocast_increment_nesting() and torch.autocast_decrement_nesting()
    autocast = torch.is_autocast_enabled(DEVICE), torch.get_autocast_dtype(DEVICE), nesting
    attention = torch.backends.cuda.flash_sdp_enabled()
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast, attention


def call(model, x):
    """Its result and its input's gradient, or its exception."""
    x = x.clone().requires_grad_()
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always", UserWarning)
        try:
            out = model(x)
        except Exception as error:
            return f"{type(error).__name__}: {error}"
    if isinstance(out, torch.Tensor) and out.requires_grad:
        out.square().sum().backward()
    return out, x.grad, sum("careful" in str(warning.message) for warning in warned)


def script(idiom, block, prepare):
    """All that five calls leave behind."""
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(0)
    with pytest.MonkeyPatch.context() as patches, torch.enable_grad(), torch.autograd.set_detect_anomaly(False):
        file = types.ModuleType(f"model_{next(_numbers)}")
        patches.setitem(sys.modules, file.__name__, file)
        names = vars(file)
        names.update(DEVICE=DEVICE, patch=patches.setattr, patch_item=patches.setitem)
        text = FILE.format(body=textwrap.indent(idiom.body, " " * 8), block=block) + idiom.setup
        exec(compile(text, "model.py", "exec"), names)
        model, found = prepare(names["m"]), []
        try:
            for step in range(5):
                exec(idiom.edit * (step == 3), names)
                found.append((call(model, names["x"]), modes()))
        finally:
            torch.set_default_dtype(torch.float32)
            torch.set_num_threads(1)
    draws = torch.rand(1), torch.rand(1, device=DEVICE), random.random(), np.random.rand()
    return model, [found, names["log"], model.state_dict(), draws]


def assert_same(ours, eager):
    assert type(ours) is type(eager), (ours, eager)
    if isinstance(eager, dict):
        assert_same(list(ours.items()), list(eager.items()))
    elif isinstance(eager, list | tuple):
        assert len(ours) == len(eager), (ours, eager)
        for pair in zip(ours, eager, strict=True):
            assert_same(*pair)
    elif isinstance(eager, torch.Tensor):
        torch.testing.assert_close(ours, eager, rtol=1e-3, atol=1e-3, equal_nan=True)
    else:
        assert ours == eager


def compare(idiom, block):
    model, ours = script(idiom, block, normfuse.fuse)
    assert_same(ours, script(idiom, block, lambda model: model)[1])
    return model


@pytest.mark.parametrize("name", TRACED)
def test_this_is_traced_exactly(launches, name):
    model = compare(TRACED[name], BLOCKS["child's norm"])
    regions = install.regions(model)
    assert launches and regions[""].latest.startswith("1 fused,"), regions[""].latest


@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.parametrize("name", OTHERS)
def test_this_does_what_it_does_in_eager(launches, name, block):
    compare(OTHERS[name], BLOCKS[block])
    assert launches
