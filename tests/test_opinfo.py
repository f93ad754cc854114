"""The sample inputs of PyTorch's own operator database."""

import importlib.util
import sys
import types
import unittest

import pytest
import torch
from support import DEVICE

import normfuse


@pytest.mark.parametrize("name", ["normalize", "leaky_relu", "soft_margin_loss"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_samples_give_pytorchs_results(monkeypatch, launches, name, dtype):
    if "expecttest" not in sys.modules and not importlib.util.find_spec("expecttest"):
        # The database imports this package for a base class that the samples do not use.
        monkeypatch.setitem(sys.modules, "expecttest", types.SimpleNamespace(TestCase=unittest.TestCase))
    with torch.backends.__allow_nonbracketed_mutation():  # Importing it freezes PyTorch's global flags.
        from torch.testing._internal.common_methods_invocations import op_db

    [info] = (info for info in op_db if info.name == f"nn.functional.{name}")
    for sample in info.sample_inputs(DEVICE, dtype, requires_grad=True):
        arguments = (sample.input, *sample.args)
        ours, theirs = (function(*arguments, **sample.kwargs) for function in (getattr(normfuse, name), info.op))
        grad = torch.randn_like(theirs)
        torch.testing.assert_close(*((out, torch.autograd.grad(out, sample.input, grad)) for out in (ours, theirs)))
    assert launches
