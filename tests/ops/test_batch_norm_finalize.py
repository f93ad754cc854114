import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import DEVICE, DTYPES, arranged, assert_values, randn, tensor

from normfuse import batch_norm, batch_norm_finalize


@pytest.fixture(params=["triton", "torch"])
def backend(request, monkeypatch):
    monkeypatch.setenv("NORMFUSE_BACKEND", request.param)
    return request.param


@given(
    channels=st.sampled_from([1, 5, 300]),
    nhwc=st.booleans(),
    gap=st.sampled_from([1, 2]),
    training=st.booleans(),
    unbiased=st.booleans(),
    count_on_device=st.booleans(),
    dtype=st.sampled_from(DTYPES),
)
def test_it_follows_its_formulas(backend, launches, channels, nhwc, gap, training, unbiased, count_on_device, dtype):
    torch.manual_seed(0)
    shape, data = (1, 1, 1, channels) if nhwc else (channels,), 30 + randn(7, channels)
    values = (
        data.sum(0),
        data.square().sum(0),
        randn(channels),
        randn(channels).abs(),
        randn(channels),
        randn(channels),
    )
    given = [arranged(value.view(shape), gap=gap) for value in values]
    sums, squares, old_mean, old_variance, weight, bias = (value.double() for value in given)
    count = torch.tensor(7, device=DEVICE) if count_on_device else 7
    launches.clear()
    result = batch_norm_finalize(*given[:2], count, *given[2:], training, 0.25, 1e-3, unbiased=unbiased, dtype=dtype)
    assert len(launches) == (backend == "triton")

    mean, variance = (sums / 7, squares / 7 - (sums / 7) ** 2) if training else (old_mean, old_variance)
    invstd = (variance + 1e-3).rsqrt()
    expected = [mean.float(), invstd.float(), (weight * invstd).to(dtype), (bias - mean * weight * invstd).to(dtype)]
    torch.testing.assert_close(list(result), expected)
    if training:
        old_mean = 0.75 * old_mean + 0.25 * mean
        old_variance = 0.75 * old_variance + 0.25 * variance * (7 / 6 if unbiased else 1)
    torch.testing.assert_close(given[2:4], [old_mean.float(), old_variance.float()])


def test_it_agrees_with_batch_norm(backend):
    x, ours, theirs = randn(50, 3), [tensor([0] * 3), tensor([1] * 3)], [tensor([0] * 3), tensor([1] * 3)]
    result = batch_norm_finalize(x.sum(0), x.square().sum(0), 50, *ours, training=True)
    torch.testing.assert_close((x * result.scale + result.shift, ours), (batch_norm(x, *theirs, training=True), theirs))
    assert ours[0]._version > 0


def test_folding_needs_no_sums_and_returns_new_tensors(backend):
    mean = tensor([1])
    result = batch_norm_finalize(None, None, None, mean, tensor([4]), tensor([2], grad=True), eps=0.0)
    assert_values(torch.cat(result), [1, 0.5, 1, -1])
    assert result.mean.data_ptr() != mean.data_ptr() and not result.scale.requires_grad and mean._version == 0


def test_a_negative_variance_becomes_zero_and_nan_stays(backend):
    result = batch_norm_finalize(tensor([4, 4]), tensor([7, torch.nan]), 2, None, None, training=True, eps=0.25)
    assert_values(result.invstd, [2, torch.nan])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda: {"count": 1}, ValueError, "count is 1, but must be at least 2"),
        (lambda: {"count": 2.5}, TypeError, "count is 2.5"),
        (lambda: {"sum": None}, TypeError, "sum is a NoneType"),
        (lambda: {"weight": randn(3)}, RuntimeError, r"weight has shape \(3,\)"),
        (lambda: {"dtype": torch.int32}, TypeError, "dtype is torch.int32"),
        (lambda: {"running_var": None, "training": False}, RuntimeError, "running_var is None"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(change, error, message):
    mean = tensor([0, 0])
    arguments = {"sum": randn(2), "sum_of_squares": randn(2), "count": 4, "running_mean": mean, "running_var": randn(2)}
    with pytest.raises(error, match=message):
        batch_norm_finalize(**(arguments | {"training": True} | change()))
    assert not mean.any()
