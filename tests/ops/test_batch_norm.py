"""Every layout, route, activation and dtype of the batch norm kernels, against float64."""

import pytest
import torch
from batch_norm_support import ACTIVATIONS, INPUTS, compare
from hypothesis import given, settings
from hypothesis import strategies as st
from support import DTYPES, arranged, arrangements, channels_last, randn

import normfuse
from normfuse.ops.routes.batch_norm import layout, tuning
from normfuse.ops.routes.batch_norm.tuning import Pass, Schedule

LAYOUTS = {
    "rows": ((37, 24, 3, 1), channels_last, lambda *sizes: layout.as_columns(*sizes[:3])),
    "odd rows": ((150, 19), arranged, lambda *sizes: layout.as_columns(*sizes[:3])),
    "folded": ((8 * 37, 3), arranged, lambda *sizes: layout.as_columns(*sizes[:3], fold=8)),
    "columns": ((70, 4, 3, 3), arranged, lambda *sizes: layout.as_columns(*sizes[:3], fold=2)),
    "planes": ((11, 3, 10, 12), arranged, lambda *sizes: layout.as_planes(*sizes[:3])),
    "odd planes": ((23, 2, 7, 7), arranged, lambda *sizes: layout.as_planes(*sizes[:3])),
    "ragged": ((24, 3, 5, 7), arranged, lambda *sizes: layout.as_planes(*sizes[:3], wanted=8)),
    "ragged by fours": ((22, 3, 3, 6), arranged, lambda *sizes: layout.as_planes(*sizes[:3], wanted=4)),
}
ROUTES = [(name, n) for name in LAYOUTS for n in (1, 2, 3) if n > 1 or name not in ("folded", "columns")]


@pytest.fixture
def force(monkeypatch, fresh_plans):
    """Forces a layout and a number of launches, with tiles so small that every loop runs and ends raggedly."""

    def forced(name, launches, dtype=torch.float32):
        shape, arrange, choose_layout = LAYOUTS[name]

        def choose_schedule(layout, *_):
            block = layout.vector if layout.by_channel else 16
            reduce = Pass(256, 1, 3, programs=1 if launches == 1 else 3 * layout.blocks(block))
            return Schedule(launches, block, reduce, Pass(256, 1, 1, run=2) if launches == 3 else reduce)

        monkeypatch.setattr(tuning, "choose_layout", choose_layout)
        monkeypatch.setattr(tuning, "choose_schedule", choose_schedule)
        return arrange(3 + 2 * randn(*shape, dtype=dtype)), arrange(randn(*shape, dtype=dtype))

    return forced


@pytest.mark.parametrize(("name", "count"), ROUTES)
@pytest.mark.parametrize("mode", ["plain", "residual and fork", "eval"])
def test_every_route_agrees_with_float64(force, launches, name, count, mode):
    x, residual = force(name, count)
    full = mode == "residual and fork"
    compare(x, launches, residual=residual if full else None, fork=full, training=mode != "eval")
    assert len(launches) // (1 + x.is_cuda) == (min(count, 2) + 1 if mode == "eval" else 2 * count)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("with_residual", [False, True])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_activation_and_dtype_agrees_with_float64(force, launches, activation, with_residual, dtype):
    x, residual = force("rows", 2, dtype)
    compare(x, launches, activation=activation, residual=residual if with_residual else None)


@pytest.mark.parametrize("wanted", [["x"], ["weight"], ["bias"], ["residual"], ["x", "residual"], INPUTS[1:]], ids=str)
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("count", [1, 3])
def test_frozen_inputs_leave_the_other_gradients_right(force, launches, wanted, training, count):
    x, residual = force("rows", count)
    compare(x, launches, residual=residual, training=training, wanted=wanted)


@pytest.mark.parametrize("activation", [None, "silu"])
@pytest.mark.parametrize("with_residual", [False, True])
def test_a_fork_adds_both_gradients(force, launches, activation, with_residual):
    x, residual = force("planes", 2)
    compare(x, launches, activation=activation, residual=residual if with_residual else None, fork=True)


@pytest.mark.parametrize(("name", "count"), ROUTES)
def test_a_large_mean_costs_no_accuracy(force, launches, name, count):
    x, _ = force(name, count)
    compare(x + 1e4, launches, activation=None)


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("name", ["ragged", "ragged by fours"])
def test_a_channel_ignores_its_neighbours_in_the_vectors_that_they_share(force, name, count):
    x, grad = force(name, count)

    def run():
        leaf = x.detach().requires_grad_()
        out = normfuse.batch_norm(leaf, None, None, training=True, activation="silu")
        return out[:, 1], torch.autograd.grad(out, leaf, grad)[0][:, 1]

    clean = run()
    x[:, 0], x[:, 2], grad[:, 0], grad[:, 2] = torch.nan, torch.inf, torch.inf, torch.nan
    torch.testing.assert_close(run(), clean, rtol=0, atol=0)


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_second_derivative_reads_each_layouts_mask(force, launches, name):
    x, residual = (tensor.requires_grad_() for tensor in force(name, 2, torch.float64))
    ours = normfuse.batch_norm(x, None, None, training=True, residual=residual, activation="relu")
    expected = (torch.nn.functional.batch_norm(x, None, None, training=True) + residual).relu()
    grad = torch.randn_like(x)
    assert launches
    torch.testing.assert_close(
        *[torch.autograd.grad(y, (x, residual), grad, create_graph=True) for y in (ours, expected)]
    )


@pytest.mark.parametrize("dtype", DTYPES[:3], ids=str)
@settings(max_examples=8)
@given(st.sampled_from([4, 6, 8]), st.integers(1, 6), st.integers(8, 40).map(lambda half: 2 * half + 1), st.booleans())
def test_any_odd_planes_agree_with_float64(launches, dtype, count, channels, positions, added):
    x, residual = (randn(count, channels, positions, dtype=dtype) for _ in range(2))
    compare(x, launches, residual=residual if added else None)
    assert tuning.choose_layout(count, channels, positions, dtype.itemsize).kind == "ragged"


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_parameters_may_be_in_half_precision(launches, dtype):
    compare(randn(30, 8, 4, dtype=dtype), launches, parameter_dtype=dtype)


@pytest.mark.parametrize(
    "make",
    [
        lambda: randn(6, 1, 1),
        lambda: randn(),
        lambda: randn(2, 5, 6, 2, 4),
        lambda: randn(5, 6, 2, 4, dtype=torch.float64),
        lambda: channels_last(randn(5, 6, 2, 4)),
    ],
    ids=["per channel", "scalar", "larger", "promoting", "other format"],
)
def test_the_residual_broadcasts_and_promotes(launches, make):
    x, residual = randn(5, 6, 2, 4).requires_grad_(), make().requires_grad_()
    out = normfuse.batch_norm(x, None, None, training=True, residual=residual, activation="silu")
    expected = ACTIVATIONS["silu"](torch.nn.functional.batch_norm(x, None, None, training=True) + residual)
    assert launches and out.stride() == expected.stride()
    grad = torch.randn_like(out)
    for ours, theirs in zip(*([y, *torch.autograd.grad(y, (x, residual), grad)] for y in (out, expected)), strict=True):
        torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("dtype", DTYPES[:3], ids=str)
@given(data=st.data())
def test_any_shape_and_strides_agree_with_float64(launches, dtype, data):
    sizes = st.sampled_from([1, 2, 3, 4, 7, 8])
    shape = [data.draw(st.integers(3, 40)), data.draw(st.sampled_from([1, 2, 3, 8, 12, 17]))]
    shape += data.draw(st.lists(sizes, max_size=3))
    arrangement, grad_arrangement = (data.draw(arrangements(len(shape))) for _ in range(2))
    torch.manual_seed(0)
    x, residual = (arranged(randn(*shape, dtype=dtype), *arrangement) for _ in range(2))
    compare(
        x,
        launches,
        activation=data.draw(st.sampled_from(list(ACTIVATIONS))),
        residual=data.draw(st.sampled_from([None, residual])),
        training=data.draw(st.booleans()),
        affine=data.draw(st.booleans()),
        arrange_grad=lambda grad: arranged(grad, *grad_arrangement),
    )


@given(width=st.integers(1, 2**31 - 1), row=st.integers(0, 2**31 - 1))
def test_division_by_multiplication_is_exact(width, row):
    magic, shift = layout.division(width)
    assert 2**31 <= magic < 2**32
    for value in (row, 2**31 - 1, row // width * width, max(row // width * width - 1, 0)):
        assert value * magic >> shift == value // width


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("arrange", [arranged, channels_last])
@pytest.mark.parametrize(
    "shape",
    [
        (32, 64, 56, 56), (256, 512, 7, 7), (128, 96, 14, 14), (200, 256, 28, 28), (64, 3, 99, 99), (65, 65, 17, 17),
        (2, 8, 64, 64, 64), (16, 2048), (4096, 1000), (70001, 65), (3, 70001), (1000000, 8),
        (64, 1024, 13, 13), (256, 256, 13, 13), (32, 512, 5, 6), (256, 512, 3, 3),
    ],
    ids=str,
)  # fmt: skip
def test_the_tuned_schedules_agree_with_float64(launches, shape, arrange, dtype):
    x = arrange(1 + randn(*shape, dtype=dtype))
    full = dtype == torch.bfloat16
    compare(x, launches, residual=arrange(randn(*shape, dtype=dtype)) if full else None, fork=full)
