"""Chains read and write slices of wider channels-last tensors in place."""

import batch_norm_support
import product_support
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support import DEVICE, assert_accurate, channels_last, randn

from normfuse.ops.chain import dispatch, plan
from normfuse.ops.chain.norms import Norm
from normfuse.ops.chain.operands import Operands
from normfuse.ops.chain.spec import ChainSpec, Conv
from normfuse.ops.routes.batch_norm import tuning
from normfuse.ops.routes.batch_norm.layout import as_columns
from normfuse.ops.shared.memory import row_pitch

HALF = torch.bfloat16 if DEVICE == "cuda" else torch.float16
DTYPES = st.sampled_from([torch.float32, HALF, torch.float64])
VECTORS = st.integers(1, 5).map(lambda count: 8 * count)


def among_nans(values, before=8, after=16):
    nans = values.new_full((len(values), before + values.shape[1] + after, *values.shape[2:]), torch.nan)
    return channels_last(nans)[:, before : before + values.shape[1]].copy_(values)


def untouched_around(view):
    return int(view._base.isnan().sum()) == view._base.numel() - view.numel()


@pytest.fixture
def no_copy(monkeypatch):
    conform = plan.conform

    def checked(tensor, strides):
        assert conform(tensor, strides) is tensor
        return tensor

    monkeypatch.setattr(plan, "conform", checked)


@pytest.fixture(params=[1, 2, 3, "folded"])
def each_schedule(request, monkeypatch, fresh_plans):
    """Small tensors take the launches and layouts of large ones."""
    choose, folded = tuning.choose_schedule, request.param == "folded"

    def schedule(*arguments):
        tiles = tuning.Pass(256, 4, 3, programs=1 if request.param == 1 else 6)
        return choose(*arguments)._replace(launches=3 if folded else request.param, reduce=tiles, apply=tiles)

    monkeypatch.setattr(tuning, "choose_schedule", lambda *given: schedule(*given)._replace(block_columns=16))
    if folded:
        monkeypatch.setattr(tuning, "choose_layout", lambda rows, channels, *_: as_columns(rows, channels, 1, 2))


def test_only_whole_vectors_of_whole_rows_are_slices():
    wide = channels_last(torch.empty(2, 32, 4, 6))
    pitches = {
        name: row_pitch(view, channels_last(view.clone()).stride())
        for name, view in {
            "channels": wide[:, 8:24],
            "all": wide,
            "odd": wide[:, :12],
            "every other": wide[:, ::2],
            "cropped": wide[:, :8, :, :4],
            "transposed": wide[:, :8].transpose(2, 3),
            "broadcast": wide[:1, :8].expand(2, -1, -1, -1),
            "contiguous": wide.contiguous()[:, :8],
        }.items()
    }
    assert {name: pitch for name, pitch in pitches.items() if pitch} == {"channels": 32}


@given(VECTORS, st.integers(2, 9), DTYPES, st.sampled_from(["relu", "silu", None]), st.integers(0, 15))
def test_batch_norm_reads_slices(launches, no_copy, channels, height, dtype, activation, flags):
    fork, added, training, sliced = (bool(flags >> bit & 1) for bit in range(4))
    x, residual = (channels_last(randn(3, channels, height, 5, dtype=dtype)) for _ in range(2))
    options = {"activation": activation, "residual": residual if added else None, "training": training, "fork": fork}
    batch_norm_support.compare(among_nans(x) if sliced else x, launches, arrange_grad=among_nans, **options)


@pytest.mark.parametrize("added", [False, True])
def test_slices_in_each_schedule(launches, no_copy, each_schedule, added):
    x, residual = (channels_last(randn(4, 24, 7, 5) + 100) for _ in range(2))
    options = {"residual": residual - 100 if added else None, "fork": True}
    batch_norm_support.compare(among_nans(x), launches, arrange_grad=among_nans, **options)


@pytest.mark.parametrize("route", ["gram", "epilogue"])
@pytest.mark.parametrize(("activation", "fork"), [("relu", False), ("silu", True)])
def test_products_read_slices_of_gradients(launches, no_copy, force_route, route, activation, fork):
    force_route(route)
    tensors = product_support.branch(randn(300, 32, dtype=HALF), product_support.weights(40, 32, dtype=HALF))
    product_support.compare(tensors, launches, route, activation=activation, fork=fork, arrange_grad=among_nans)


@pytest.mark.parametrize("route", ["gram", "epilogue", "library"])
def test_a_chain_writes_its_destination_and_nothing_else(launches, force_route, route):
    force_route(route)
    spec = ChainSpec(Norm("batch", True), Conv("conv"), activation="silu")
    x, weight = channels_last(randn(3, 16, 7, 9, dtype=HALF)), product_support.weights(24, 16, 1, 1, dtype=HALF)
    t = Operands(x.requires_grad_(), weight, eps=1e-5)
    dense, destination = dispatch.run(spec, t), among_nans(torch.full((3, 24, 7, 9), torch.nan).to(x))
    out = dispatch.run(spec, t._replace(destination=destination.data))
    assert product_support.KERNELS[route] in {launch.kernel.__name__ for launch in launches}
    assert out.data_ptr() == destination.data_ptr() and torch.equal(out, dense) and untouched_around(destination)


def test_a_destination_in_each_schedule(launches, each_schedule):
    spec, t = ChainSpec(Norm("batch", True)), Operands(channels_last(randn(4, 24, 7, 5)), eps=1e-5)
    destination = among_nans(t.x * torch.nan)
    dispatch.run(spec, t._replace(destination=destination))
    assert launches and torch.equal(destination, dispatch.run(spec, t)) and untouched_around(destination)


def test_a_chain_that_pytorch_finishes_leaves_its_destination_alone(launches):
    """PyTorch may save the norm's own result, which the concatenation would then overwrite."""
    x = channels_last(randn(2, 8, 3, 3))
    destination = among_nans(x * torch.nan)
    spec = ChainSpec(Norm("batch", True), residual=True, activation="silu")
    dispatch.run(spec, Operands(x, residual=x.contiguous(), eps=1e-5, destination=destination))
    assert launches and destination.isnan().all()


def compare_relay(launches, x, known, training):
    """Two norms, of the first channels and of all. Each has a second gradient for its input."""
    spec = ChainSpec(Norm("batch", training), activation="silu", passes_input=True)
    parts, wide = [x[:, :known], x], torch.promote_types(x.dtype, torch.float32)
    grads = [among_nans(randn(*part.shape, dtype=x.dtype)) for part in parts for _ in range(2)]
    state = [randn(4, part.shape[1], dtype=wide).abs() + 0.5 for part in parts]

    def fused(x, mean, variance, weight, bias, moments):
        named = {"weight": weight, "bias": bias, "running_mean": mean, "running_var": variance, "moments": moments}
        return dispatch.run(spec, Operands(x, **named, momentum=0.3, eps=1e-4))

    def stock(x, mean, variance, weight, bias, moments):
        return F.silu(F.batch_norm(x, mean, variance, weight, bias, training, 0.3, 1e-4)), x, None

    def run(function, convert=lambda tensor: tensor):
        results, moments = [], None
        for number, part in enumerate(parts):
            mean, variance, weight, bias = (row.clone() for row in convert(state[number]))
            leaves = [tensor.detach().requires_grad_() for tensor in (convert(part), weight, bias)]
            *outputs, moments = function(leaves[0], mean, variance, *leaves[1:], moments)
            found = torch.autograd.grad(outputs, leaves, list(map(convert, grads[2 * number : 2 * number + 2])))
            results += [outputs[0].detach(), mean, variance, *found]
        return results

    launches.clear()
    ours = run(fused)
    named = [dict(zip(launch.kernel.arg_names[::-1], launch.fixed[::-1], strict=False)) for launch in launches]
    assert any(one.get("RELAYS") for one in named) and any(one.get("known") == known for one in named) == training
    assert DEVICE != "cuda" or all(map(torch.equal, ours, run(fused)))
    terms = (x.numel() / x.shape[1]) ** 0.5
    for number, values in enumerate(zip(ours, run(stock), run(stock, torch.Tensor.double), strict=True)):
        assert_accurate(f"result {number}", *values, terms if number % 6 > 3 else 1)


@given(VECTORS, VECTORS, st.integers(2, 9), DTYPES, st.booleans(), st.booleans())
def test_a_relay_adds_a_gradient_and_shares_its_moments(launches, no_copy, known, new, height, dtype, training, sliced):
    x = channels_last(randn(3, known + new, height, 5, dtype=dtype) + 3)
    compare_relay(launches, among_nans(x) if sliced else x, known, training)


@pytest.mark.parametrize("training", [True, False])
def test_a_relay_in_each_schedule(launches, no_copy, each_schedule, training):
    compare_relay(launches, among_nans(randn(4, 40, 7, 5) + 100), 24, training)


@pytest.mark.gpu
@pytest.mark.parametrize(("known", "new", "side"), [(64, 32, 56), (480, 32, 28), (992, 48, 7)])
def test_a_relay_at_a_dense_blocks_sizes(launches, no_copy, known, new, side):
    compare_relay(launches, among_nans(randn(32, known + new, side, side, dtype=HALF) + 1), known, True)
