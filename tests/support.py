"""Inputs and comparisons that the tests share."""

import os
import subprocess
import sys

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.float64]
ROUNDING_UNITS = 4


def tensor(values, dtype=torch.float32, grad=False):
    return torch.tensor(values, dtype=dtype, device=DEVICE, requires_grad=grad)


def column(*values, dtype=torch.float32, grad=False):
    return tensor([[value] for value in values], dtype, grad)


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=torch.float64, device=DEVICE).to(dtype)


def arranged(values, order=None, gap=1, offset=0):
    """A copy with its dimensions in memory in `order`, outermost first, and optionally gaps and a storage offset."""
    strides, size = [0] * values.dim(), gap
    for dim in reversed(range(values.dim()) if order is None else order):
        strides[dim] = size
        size *= max(values.shape[dim], 1)
    return values.new_full((size + offset,), 77).as_strided(values.shape, strides, offset).copy_(values)


def channels_last(values):
    return arranged(values, [0, *range(2, values.dim()), 1])


def assert_values(actual, expected, rtol=2e-5, atol=1e-6):
    expected = torch.tensor(expected, dtype=torch.float64).flatten()
    actual = actual.detach().cpu().double().flatten()
    torch.testing.assert_close(actual, expected, rtol=rtol, atol=atol, equal_nan=True)


def assert_accurate(name, ours, pytorch, exact, scale=0.0):
    """The contract: at most twice PyTorch's error against float64, plus a few units of rounding.

    It must hold for the largest error and for the RMS. Units are of the result's size, or of `scale`, the size of the
    terms, where a result is a sum that cancels.
    """
    assert (ours.shape, ours.dtype) == (pytorch.shape, pytorch.dtype), name
    assert ours.isfinite().all(), name
    unit = torch.finfo(ours.dtype).eps
    # In float64 the reference has rounding errors of its own.
    units = ROUNDING_UNITS * (8 if ours.dtype == torch.float64 else 1)
    for norm in (lambda t: t.abs().max().item(), lambda t: t.square().mean().sqrt().item()):
        allowed = 2 * norm(pytorch.double() - exact) + units * unit * max(norm(exact), scale)
        error = norm(ours.double() - exact)
        assert error <= allowed, f"{name}: error {error:.3g}, allowed {allowed:.3g}"


def placed_alike(one, other):
    return all(size == 1 or a == b for size, a, b in zip(one.shape, one.stride(), other.stride(), strict=True))


def run_python(*args, **environment):
    """Runs Python as a user would: without the tests' settings."""
    inherited = {k: v for k, v in os.environ.items() if k not in ("TRITON_INTERPRET", "NORMFUSE_BACKEND")}
    return subprocess.run([sys.executable, *args], env=inherited | environment, capture_output=True, text=True)
