"""The sample inputs of PyTorch's own operator database."""

import copy
import importlib.util
import itertools
import sys
import types
import unittest

import pytest
import torch
from support import DEVICE, randn

import normfuse


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *itertools.product(["normalize", "leaky_relu", "soft_margin_loss"], [torch.float32, torch.float64]),
        # Their samples cancel, so two right float32 results can differ.
        *itertools.product(["batch_norm", "group_norm", "instance_norm", "layer_norm", "rms_norm"], [torch.float64]),
    ],
    ids=str,
)
def test_samples_give_pytorchs_results(monkeypatch, launches, name, dtype):
    if "expecttest" not in sys.modules and not importlib.util.find_spec("expecttest"):
        # The database imports this package for a base class that the samples do not use.
        monkeypatch.setitem(sys.modules, "expecttest", types.SimpleNamespace(TestCase=unittest.TestCase))
    with torch.backends.__allow_nonbracketed_mutation():  # Importing it freezes PyTorch's global flags.
        from torch.testing._internal.common_methods_invocations import op_db

    [info] = (info for info in op_db if info.name == f"nn.functional.{name}" and not info.variant_test_name)
    for sample in info.sample_inputs(DEVICE, dtype, requires_grad=True):
        results = []
        for function in (getattr(normfuse, name), info.op):
            arguments = copy.deepcopy(sample.args)  # Batch norm moves its running statistics.
            out = function(sample.input, *arguments, **sample.kwargs)
            torch.manual_seed(0)
            results.append((out, torch.autograd.grad(out, sample.input, randn(*out.shape, dtype=dtype)), arguments))
        torch.testing.assert_close(*results)
    assert launches
