"""Inputs and comparisons that the tests share."""

import os
import subprocess
import sys

import torch
from hypothesis import strategies as st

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


def compare_function(ours, reference, inputs, launches, *, arrange_grad=arranged, scales=None):
    """Checks the output, and the gradients of the inputs that require one, against PyTorch and float64.

    `scales` maps "out" or an input's position to the size of the terms of a result that cancels.
    """
    out = reference(*inputs)
    grad = arrange_grad(randn(*out.shape, dtype=out.dtype))

    def run(function, convert=lambda t: t):
        leaves = [convert(t).detach().requires_grad_(t.requires_grad) for t in inputs]
        out, wanted = function(*leaves), {i: t for i, t in enumerate(leaves) if t.requires_grad}
        found = torch.autograd.grad(out, list(wanted.values()), convert(grad)) if wanted else ()
        return {"out": out.detach()} | dict(zip(wanted, found, strict=True))

    before = [t.clone() for t in (*inputs, grad)]
    launches.clear()
    results = run(ours)
    assert len(launches) >= 1 + (len(results) > 1)
    if out.is_cuda:  # The second call takes the direct launcher.
        assert all(torch.equal(again, results[name]) for name, again in run(ours).items())
    assert all(map(torch.equal, (*inputs, grad), before))
    pytorch, exact = run(reference), run(reference, lambda t: t.double())
    assert placed_alike(results["out"], pytorch["out"])
    for name, value in results.items():
        assert_accurate(name, value, pytorch[name], exact[name], (scales or {}).get(name, 0))


@st.composite
def arrangements(draw, dims):
    """Arguments for `arranged`: mostly dense and aligned."""
    return draw(st.permutations(range(dims))), draw(st.sampled_from([1, 1, 2])), draw(st.sampled_from([0, 0, 1]))


def run_python(*args, **environment):
    """Runs Python as a user would: without the tests' settings."""
    inherited = {
        k: v
        for k, v in os.environ.items()
        if k not in ("TRITON_INTERPRET", "NORMFUSE_BACKEND", "NORMFUSE_REPLAY", "NORMFUSE_LAUNCH_LISTS")
    }
    inherited["PYTHONPATH"] = os.pathsep.join(filter(None, (os.getenv("PYTHONPATH"), os.path.dirname(__file__))))
    return subprocess.run([sys.executable, *args], env=inherited | environment, capture_output=True, text=True)
