"""Every route of `linear_batch_norm` and `conv_batch_norm`, against float64."""

import pytest
import torch
from batch_norm_support import ACTIVATIONS
from hypothesis import given, settings
from hypothesis import strategies as st
from product_support import branch, compare, weights
from support import DEVICE, DTYPES, arranged, arrangements, channels_last, randn

from normfuse.ops.routes.conv1x1 import tuning

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
SIZES = {"small_batch": (13, 70, 19), "gram": (700, 24, 72), "epilogue": (700, 136, 72), "library": (40, 9, 5)}
ROUTES = list(SIZES)


def linear(route, dtype=BF16, residual=False, matrix_dtype=None, **options):
    rows, k, n = SIZES[route]
    tensors = branch(randn(rows, k, dtype=dtype) + 1, weights(n, k, dtype=matrix_dtype or dtype), **options)
    return tensors | ({"residual": randn(rows, n, dtype=dtype)} if residual else {})


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
@pytest.mark.parametrize("mode", ["bare", "plain", "residual and fork", "eval"])
def test_every_route_agrees_with_float64(force_route, launches, route, dtype, mode):
    route = "library" if (route, mode) == ("epilogue", "eval") else route
    force_route(route)
    full, bare = mode == "residual and fork", mode == "bare"
    tensors = linear(route, dtype, full, offset=not bare, affine=not bare)
    compare(tensors, launches, route, activation=None if bare else "relu", training=mode != "eval", fork=full)


@pytest.mark.parametrize("route", ROUTES[:2])
@pytest.mark.parametrize("activation", list(ACTIVATIONS)[2:])
@pytest.mark.parametrize("residual", [False, True])
def test_every_activation(force_route, launches, route, activation, residual):
    force_route(route)
    compare(linear(route, residual=residual), launches, route, activation=activation)


@pytest.mark.parametrize("route", ROUTES[:3])
@pytest.mark.parametrize("transposed", [False, True])
def test_autocast_rounds_a_matrix_of_either_order_in_the_kernels(force_route, launches, route, transposed):
    force_route(route)
    tensors = linear(route, F32)
    tensors["matrix"] = arranged(tensors["matrix"], (1, 0) if transposed else None)
    compare(tensors, launches, route, autocast=BF16)


@pytest.mark.parametrize("route", ROUTES[:3])
@pytest.mark.parametrize("frozen", [("x",), ("matrix", "offset"), ("x", "matrix", "offset", "weight", "bias")], ids=str)
def test_frozen_inputs_leave_the_other_gradients_right(force_route, launches, route, frozen):
    force_route(route)
    tensors = linear(route, residual=True)
    tensors |= {name: channels_last(tensors[name][:, :, None, None]) for name in ("x", "matrix", "residual")}
    compare(tensors, launches, route, frozen=frozen)


@pytest.mark.usefixtures("fused_products")
@pytest.mark.parametrize(("rows", "k", "n"), [(16, 1024, 48), (3, 1, 3), (32, 300, 17)])
@pytest.mark.parametrize("training", [True, False])
def test_a_small_float32_batch_takes_one_launch_forward(launches, rows, k, n, training):
    compare(branch(randn(rows, k), weights(n, k, dtype=F32)), launches, "small_batch", training=training)
    assert launches[1].kernel.__name__ == "small_batch_backward_kernel"


@pytest.mark.parametrize(("route", "rows"), [("small_batch", 60), ("small_batch", 200), ("gram", 600)])
@pytest.mark.parametrize(("k", "n"), [(8, 8), (64, 256), (96, 40), (256, 136)])
def test_every_size_of_tile(force_route, launches, route, rows, k, n):
    force_route(route)
    tensors = branch(randn(rows, k, dtype=BF16).relu(), weights(n, k, dtype=BF16))
    compare(tensors | {"residual": randn(rows, n, dtype=BF16)}, launches, route, fork=True)


@pytest.mark.parametrize("k", [64, 256])
def test_inference_folds_the_statistics_into_the_product(force_route, launches, k):
    force_route("gram")
    tensors = branch(randn(300, k, dtype=BF16), weights(72, k, dtype=BF16)) | {"residual": randn(300, 72, dtype=BF16)}
    for _ in range(2):
        compare(tensors, launches, "gram", training=False, frozen=tensors)
        for name in ("matrix", "offset", "mean", "variance", "weight"):
            tensors[name].mul_(1.5)


@pytest.mark.parametrize("route", ROUTES[:2])
@pytest.mark.parametrize(
    ("size", "stride"),
    # On the CPU, PyTorch's own conv3d does not keep the format.
    [((3, 4), 1), ((7, 6), 2), ((5, 4), (3, 1)), pytest.param((3, 3, 4), 2, marks=pytest.mark.gpu)],
    ids=str,
)
def test_a_channels_last_1x1_convolution_is_fused(force_route, launches, route, size, stride):
    force_route(route)
    x, matrix = channels_last(randn(3, 16, *size, dtype=BF16)), weights(24, 16, *[1] * len(size), dtype=BF16)
    compare(branch(x, channels_last(matrix)), launches, route, stride=stride)


@pytest.mark.parametrize(
    ("shape", "kernel", "geometry"),
    [
        ((4, 8, 9), (8, 1), {}),
        ((4, 8, 5, 5), (8, 3, 3), {"padding": "same"}),
        ((4, 8, 5, 5), (8, 1, 1), {"padding": 1}),
        ((4, 8, 5, 5), (4, 1, 1), {"groups": 2}),
        ((4, 1, 5, 5), (1, 1, 1), {}),
        ((2, 8, 4, 5, 5), (8, 2, 2, 1), {"stride": [1, 2, 2], "dilation": 2}),
    ],
    ids=str,
)
def test_other_convolutions_go_to_the_library(force_route, launches, shape, kernel, geometry):
    force_route("small_batch")
    compare(branch(channels_last(randn(*shape)), randn(6, *kernel)), launches, "library", **geometry)


def hard_input(kind, rows, k, n):
    x, matrix = randn(rows, k), weights(n, k, dtype=F32)
    if kind == "large mean":
        x += 100
    elif kind == "dead":
        x[:, :3], x[:, 3], matrix[0], matrix[1, 4:] = 0, 7, 0, 0
    elif kind == "duplicated":
        x[:, 1], matrix[0], matrix[0, 0], matrix[0, 1] = x[:, 0], 0, 1, -1
    elif kind == "null space":
        basis = torch.linalg.qr(randn(k, k))[0]
        x = x[:, : k // 2] @ basis[: k // 2] + 0.01 * randn(rows, k)
        matrix[::2] = matrix[::2, : k // 2] @ basis[k // 2 :]
    elif kind == "corner":
        x = 0.05 + 0.01 * x
        x[::50] = 30
    elif kind == "one sign":
        x, matrix = x + 10, matrix.abs()
    elif kind == "outlier":
        x[0] *= 300
    else:
        x *= float(kind)
    return x, matrix


@pytest.mark.parametrize(
    "kind", ["large mean", "dead", "duplicated", "null space", "corner", "one sign", "outlier", "1e3", "1e-2"]
)
@pytest.mark.parametrize("dtype", [BF16, F16, F32], ids=str)
@pytest.mark.parametrize("mean_grad", [0, 1])
def test_hard_input_meets_the_accuracy_contract(force_route, launches, kind, dtype, mean_grad):
    if dtype != F32:
        force_route("gram")
    x, matrix = hard_input(kind, 200_000 if DEVICE == "cuda" else 1000, 32, 48)
    tensors, route = branch(x.to(dtype), matrix.to(dtype), offset=False), "library" if dtype == F32 else "gram"
    # A larger gradient would overflow float16 in a dead channel, in PyTorch too.
    compare(tensors, launches, route, activation=None, mean_grad=mean_grad, grad_size=2**-7)


@pytest.mark.parametrize("kind", ["stored and stored", "product and stored", "product and product"])
@pytest.mark.parametrize("mode", ["relu", "leaky_relu", None, "eval", "frozen shortcut"])
def test_a_residual_unit_writes_neither_normalized_branch(force_route, launches, kind, mode):
    route = "library" if kind.startswith("stored") else "gram"
    force_route(route)
    size = 3 if kind == "product and stored" else 1
    main = branch(channels_last(randn(5, 16, 6, 5, dtype=BF16)), channels_last(weights(40, 16, 1, 1, dtype=BF16)))
    shortcut = branch(channels_last(randn(5, 24, 11, 10, dtype=BF16)), weights(40, 24, size, size, dtype=BF16))
    options = {"eval": {"training": False}, "frozen shortcut": {"frozen": [f"shortcut {name}" for name in shortcut]}}
    ending = options.get(mode, {"activation": mode})
    compare(main, launches, route, shortcut=shortcut, stride=2, padding=size // 2, **ending)
    if mode == "relu" and DEVICE == "cpu":
        writing = [launch for launch in launches if launch.kernel.__name__ in ("forward_kernel", "apply_kernel")]
        assert len(writing) == 1 + kind.count("stored") - (route == "library")


@pytest.mark.parametrize(("activation", "rows"), [("silu", 300), ("relu", 1)])
def test_a_unit_that_is_smooth_or_broadcasts_is_right(launches, activation, rows):
    main, shortcut = (branch(randn(count, 8), weights(16, 8, dtype=F32)) for count in (300, rows))
    compare(main, launches, "library", shortcut=shortcut, activation=activation, training=False)


@pytest.mark.usefixtures("fused_products")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_any_sizes_and_strides(monkeypatch, fresh_plans, launches, dtype):
    @settings(max_examples=6)
    @given(st.integers(3, 70), st.integers(1, 40), st.integers(1, 40), arrangements(2), arrangements(2), st.booleans())
    def check(rows, k, n, x_place, matrix_place, training):
        x, matrix = arranged(randn(rows, k, dtype=dtype), *x_place), arranged(weights(n, k, dtype=dtype), *matrix_place)
        dense = x.is_contiguous() and (matrix.is_contiguous() or matrix.t().is_contiguous())
        route = (
            tuning.choose_route(tuning.Shape(rows, k, n, dtype.itemsize), training, True, False) if dense else "library"
        )
        compare(branch(x, matrix), launches, route, training=training)

    check()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("rows", "k", "n"), [(200704, 16, 96), (100001, 64, 256), (50176, 128, 512), (50001, 256, 1024)]
)
def test_real_sizes_take_the_gram_route(launches, rows, k, n):
    tensors = branch(randn(rows, k, dtype=BF16).relu(), weights(n, k, dtype=F32))
    compare(tensors | {"residual": randn(rows, n, dtype=BF16)}, launches, "gram", autocast=BF16)
