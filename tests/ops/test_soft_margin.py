import functools
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support import DEVICE, DTYPES, arranged, arrangements, assert_values, compare_function, randn, tensor

import normfuse
from normfuse import soft_margin_loss

REDUCTIONS = ["none", "sum", "mean"]
both = pytest.mark.usefixtures("either_backend")


def compare(x, target, reduction, launches, **options):
    def reference(x, target):
        losses = torch.log1p(torch.exp(-x * target.to(x.dtype)))
        return losses if reduction == "none" else getattr(losses, reduction)()

    compare_function(normfuse.nn.SoftMarginLoss(reduction), reference, [x, target], launches, **options)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("numel", [1, 4096, 5001, 40001, pytest.param(2**22 + 1, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_it_agrees_with_float64(launches, dtype, numel, reduction):
    x, target = randn(numel, dtype=dtype), randn(numel, dtype=dtype).sign()
    if numel > 2**16 and dtype == torch.float16:  # Keeps the sum, and the mean's gradient, within float16.
        reduction = "none"
    compare(x.requires_grad_(), target, reduction, launches)


@given(data=st.data(), shape=st.lists(st.integers(1, 7), max_size=4), dtype=st.sampled_from(DTYPES))
def test_any_strides_and_broadcast_target(launches, data, shape, dtype):
    torch.manual_seed(0)
    smaller = [data.draw(st.sampled_from([size, 1])) for size in shape][data.draw(st.integers(0, len(shape))) :]
    x, target = (arranged(randn(*s, dtype=dtype), *data.draw(arrangements(len(s)))) for s in (shape, smaller))
    wanted = data.draw(st.sampled_from([(True, False), (False, True), (True, True)]))
    reduction = data.draw(st.sampled_from(REDUCTIONS))
    compare(x.requires_grad_(wanted[0]), target.requires_grad_(wanted[1]), reduction, launches, scales={1: 0.1})


@both
def test_the_range_of_large_and_tiny_losses():
    x = tensor([-100, 20, 0], grad=True)
    losses = soft_margin_loss(x, tensor([1, 1, 1]), reduction="none")
    losses.sum().backward()
    assert_values(losses, [100, 2.06115e-9, math.log(2)], rtol=2e-6, atol=0)
    assert_values(x.grad, [-1, -2.06115e-9, -0.5], rtol=2e-6, atol=0)


@both
def test_every_loss_is_accurate_to_a_few_units():
    x = torch.linspace(-80, 80, 3001, device=DEVICE)
    exact = torch.log1p(torch.exp(-x.double()))
    torch.testing.assert_close(soft_margin_loss(x, tensor(1), reduction="none").double(), exact, rtol=2**-21, atol=0)


@both
@pytest.mark.parametrize(("value", "dtype"), [(-3e38, torch.float32), (-6e4, torch.float16), (80, torch.float32)])
def test_a_mean_neither_overflows_nor_underflows(value, dtype):
    loss = soft_margin_loss(torch.full((40000,), value, dtype=dtype, device=DEVICE), tensor(1))
    assert_values(loss, [-value if value < 0 else math.exp(-value)], atol=0)


@both
def test_infinities_and_nan():
    losses = soft_margin_loss(tensor([math.inf, -math.inf, math.nan]), tensor(1), reduction="none")
    assert_values(losses, [0, math.inf, math.nan])


@both
@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int32, torch.int64, torch.bool], ids=str)
def test_an_integer_target_counts_as_float(dtype):
    x, target = randn(3), tensor([1, 0, -1 if dtype.is_signed else 1], dtype)
    torch.testing.assert_close(soft_margin_loss(x, target), F.soft_margin_loss(x, target.float()))


@both
@pytest.mark.parametrize("autocast", [False, True])
def test_the_dtype_is_pytorchs(autocast):
    x, target = randn(5, dtype=torch.bfloat16).requires_grad_(), randn(5).sign()
    with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
        loss = soft_margin_loss(x, target)
        assert loss.dtype == F.soft_margin_loss(x, target).dtype
    torch.testing.assert_close(*(torch.autograd.grad(y, x) for y in (loss, F.soft_margin_loss(x.float(), target))))


def test_empty_input():
    assert_values(
        torch.stack([soft_margin_loss(randn(0), randn(0), reduction=r) for r in ("sum", "mean")]), [0, math.nan]
    )


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_second_derivatives(reduction):
    inputs = [tensor([0, 1, -2], torch.float64, True), randn(3, dtype=torch.float64).requires_grad_()]
    assert torch.autograd.gradgradcheck(
        functools.partial(soft_margin_loss, reduction=reduction), inputs, fast_mode=True
    )


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="reduction is 'avg'"):
        soft_margin_loss(randn(2), randn(2), reduction="avg")
    with pytest.raises(RuntimeError, match=r"target has shape \(3, 2\)"):
        soft_margin_loss(randn(2), randn(3, 2))
    with pytest.raises(TypeError, match="target is a int"):
        soft_margin_loss(randn(2), 1)


@pytest.mark.gpu
def test_a_mean_needs_no_temporary_of_the_inputs_size():
    x, target = randn(2048, 4096)[:, ::2].requires_grad_(), randn(2048).sign().long()
    torch.cuda.reset_peak_memory_stats()
    soft_margin_loss(x, target)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < x.nbytes / 100


@pytest.mark.large
def test_more_than_2_to_the_31_elements():
    x = torch.full((2**31 + 77,), 100, dtype=torch.bfloat16, device=DEVICE)
    x[-100:] = -8
    loss = soft_margin_loss(x.requires_grad_(), tensor(1), reduction="sum")
    loss.backward()
    assert loss == 800 and (x.grad[-100:] == -1).all() and (x.grad[:-100].abs() < 1e-30).all()
