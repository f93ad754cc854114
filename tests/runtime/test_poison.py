"""The tests rely on `poison.py` to show output that a kernel leaves unwritten."""

import importlib
import sys

import pytest
import torch
from support import randn

import normfuse
from normfuse.runtime.launch import Launch

SOURCE = """
import torch
from torch import empty_like

alias = torch.empty_like

def allocate(x):
    return [
        torch.empty(3, device=x.device),
        torch.empty_like(x, dtype=torch.bfloat16),
        torch.empty_strided((3,), (2,), dtype=torch.float64, device=x.device),
        x.new_empty(3, dtype=torch.float16),
        (x + 1).new_empty_strided((3,), (2,)),
        empty_like(x),
        alias(x),
    ]

def copy(x):
    return torch.empty_like(x).copy_(x) + x.new_empty(x.shape).copy_(x)
"""


@pytest.fixture
def new_module(tmp_path, monkeypatch):
    (tmp_path / "any_name.py").write_text(SOURCE)
    monkeypatch.setattr(normfuse.ops, "__path__", [*normfuse.ops.__path__, str(tmp_path)])
    yield importlib.import_module("normfuse.ops.any_name")
    del sys.modules["normfuse.ops.any_name"], normfuse.ops.any_name


def test_every_way_to_allocate_is_poisoned_in_a_module_of_any_name(new_module):
    assert [tensor.isnan().all().item() for tensor in new_module.allocate(randn(3))] == [True] * 7


def test_poisoned_code_can_be_traced_and_transformed(new_module):
    x = randn(2, 3)
    for function in (torch.compile(new_module.copy, backend="aot_eager", fullgraph=True), torch.vmap(new_module.copy)):
        assert torch.equal(function(x), 2 * x)


def test_a_kernel_that_writes_nothing_leaves_nan(monkeypatch):
    monkeypatch.setattr(Launch, "__call__", lambda *_, **named: None)
    x, weight = randn(4, 3).requires_grad_(), randn(3).requires_grad_()
    out = normfuse.batch_norm(x, None, None, weight, training=True)
    assert all(tensor.isnan().all() for tensor in (out, *torch.autograd.grad(out.sum(), [x, weight])))
