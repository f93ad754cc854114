import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support import DEVICE, DTYPES, arranged, arrangements, assert_values, compare_function, randn, tensor

import normfuse
from normfuse import leaky_relu


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("numel", [1, 13, 4096, 10007])
@pytest.mark.parametrize("inplace", [False, True])
def test_it_agrees_with_float64(launches, dtype, numel, inplace):
    x = randn(numel, dtype=dtype).requires_grad_()
    compare_function(lambda x: leaky_relu(x.clone(), 0.3, inplace), lambda x: F.leaky_relu(x, 0.3), [x], launches)


@given(data=st.data(), shape=st.lists(st.integers(1, 9), max_size=4), dtype=st.sampled_from(DTYPES), grad=st.booleans())
def test_any_shape_and_strides(launches, data, shape, dtype, grad):
    x = arranged(randn(*shape, dtype=dtype), *data.draw(arrangements(len(shape)))).requires_grad_(grad)
    other = data.draw(arrangements(len(shape)))
    compare_function(normfuse.nn.LeakyReLU(), F.leaky_relu, [x], launches, arrange_grad=lambda t: arranged(t, *other))


@pytest.mark.usefixtures("either_backend")
@pytest.mark.parametrize(("slope", "last"), [(0.01, -math.inf), (-2, math.inf), (0, math.nan)])
def test_edges(slope, last):
    x = tensor([0, math.inf, -math.inf, math.nan], grad=True)
    out = leaky_relu(x, slope)
    out.sum().backward()
    assert_values(out, [0, math.inf, last, math.nan])
    assert_values(x.grad, [slope, 1, slope, slope])


def test_it_saves_one_bit_an_element_and_its_output_may_change():
    x, saved = randn(1001).requires_grad_(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda kept: saved.append(kept.nbytes) or kept, lambda kept: kept):
        with torch.no_grad():
            leaky_relu(x)
        out = leaky_relu(x, 0.5)
    out += 1
    out.sum().backward()
    assert sum(saved) == 126 and torch.equal(x.grad, torch.where(x > 0, 1, 0.5))


@pytest.mark.parametrize("view", [lambda t: t, lambda t: t[1:], lambda t: t[:, ::2], lambda t: t.t()])
@pytest.mark.parametrize("grad", [False, True])
def test_in_place_writes_the_view_alone_and_bumps_the_version(launches, view, grad):
    x, incoming, found = randn(4, 6).requires_grad_(grad), randn(4, 6), []
    for function in (leaky_relu, F.leaky_relu):
        base = x.clone()
        part = view(base)
        assert function(part, 0.2, inplace=True) is part and base._version > 0
        found.append((base, torch.autograd.grad(base, x, incoming) if grad else None))
    assert launches
    torch.testing.assert_close(*found)


def inference_tensor():
    with torch.inference_mode():
        return tensor([-1, -1])


@pytest.mark.parametrize(
    "make",
    [
        lambda: tensor([-1, -1], grad=True),
        lambda: tensor([-1, -1], grad=True).view(2),
        lambda: (tensor([-1, -1, -1], grad=True) * 1).split(2)[0],
        lambda: tensor([-1]).expand(2),
    ],
    ids=["leaf", "view of a leaf", "one of several views", "expanded"],
)
def test_a_refused_in_place_call_writes_nothing(make):
    x = make()
    with pytest.raises(RuntimeError):
        leaky_relu(x, inplace=True)
    assert_values(x, [-1, -1])


def test_an_inference_tensor_is_not_updated_outside_inference_mode():
    with pytest.raises(RuntimeError, match="nference"):
        leaky_relu(inference_tensor(), inplace=True)


def test_second_derivatives_are_pytorchs():
    x = randn(11, dtype=torch.float64).requires_grad_()
    assert torch.autograd.gradgradcheck(leaky_relu, x, fast_mode=True, check_batched_grad=True)
    [dx] = torch.autograd.grad(leaky_relu(x).sum(), x, create_graph=True)
    assert not torch.autograd.grad(dx.sum(), x)[0].any()


def test_bad_input_is_named():
    with pytest.raises(RuntimeError, match=r"input has dtype torch\.int64"):
        leaky_relu(torch.ones(2, dtype=torch.int64, device=DEVICE))
    with pytest.raises(TypeError, match="negative_slope is None"):
        leaky_relu(randn(2), None)
    assert leaky_relu(randn(0, 3)).shape == (0, 3)


@pytest.mark.gpu
def test_auto_leaves_only_small_tensors_to_pytorch(monkeypatch, launches):
    monkeypatch.setenv("NORMFUSE_BACKEND", "auto")
    leaky_relu(randn(64, 512).requires_grad_())
    assert not launches
    compare_function(leaky_relu, F.leaky_relu, [randn(2**24 + 3, dtype=torch.bfloat16).requires_grad_()], launches)


@pytest.mark.large
def test_more_than_2_to_the_31_elements():
    x = torch.randn(2**31 + 77, dtype=torch.bfloat16, device=DEVICE, requires_grad=True)
    grad = torch.randn_like(x)
    ours, theirs = ((out, *torch.autograd.grad(out, x, grad)) for out in (leaky_relu(x), F.leaky_relu(x)))
    assert all(map(torch.equal, ours, theirs))


def test_by_default_a_small_tensor_goes_to_pytorch_with_the_same_checks(monkeypatch, launches):
    monkeypatch.delenv("NORMFUSE_BACKEND")
    x = randn(5)
    assert torch.equal(normfuse.leaky_relu(x, 0.3), F.leaky_relu(x, 0.3))
    assert normfuse.leaky_relu(x, 0, inplace=True) is x and (x >= 0).all() and not launches
    with pytest.raises(RuntimeError, match=r"input has dtype torch\.int64"):
        normfuse.leaky_relu(x.long())
    with pytest.raises(TypeError, match="negative_slope is 'steep'"):
        normfuse.leaky_relu(x, "steep")
