"""Arguments at the edge of what PyTorch takes: every operator must do as PyTorch does."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, channels_last, randn

import normfuse

ROUTES = ["small_batch", "gram", "epilogue", "library"]


def statistics():
    return [torch.zeros(8, device=DEVICE), torch.ones(8, device=DEVICE)]


def norm(x, matrix, buffers, slope, **options):
    return (
        lambda: normfuse.batch_norm(x, *buffers, activation="leaky_relu", negative_slope=slope, **options),
        lambda: F.leaky_relu(F.batch_norm(x, *buffers, **options), slope),
    )


def pool(x, matrix, buffers, slope, **options):
    ending = {"kernel_size": 2, "activation": "leaky_relu", "negative_slope": slope}
    return (
        lambda: normfuse.batch_norm_max_pool(x, *buffers, **ending, **options),
        lambda: F.max_pool2d(F.leaky_relu(F.batch_norm(x, *buffers, **options), slope), 2),
    )


def conv(x, matrix, buffers, slope, **options):
    ending = {"activation": "leaky_relu", "negative_slope": slope}
    return (
        lambda: normfuse.conv_batch_norm(x, matrix, None, *buffers, **ending, **options),
        lambda: F.leaky_relu(F.batch_norm(F.conv2d(x, matrix), *buffers, **options), slope),
    )


def linear(x, matrix, buffers, slope, **options):
    rows, matrix = x.movedim(1, -1).flatten(0, 2), matrix.flatten(1)
    ending = {"activation": "leaky_relu", "negative_slope": slope}
    return (
        lambda: normfuse.linear_batch_norm(rows, matrix, None, *buffers, **ending, **options),
        lambda: F.leaky_relu(F.batch_norm(F.linear(rows, matrix), *buffers, **options), slope),
    )


def unit(x, matrix, buffers, slope, **options):
    main = normfuse.Branch(x, matrix, None, *buffers, **options)
    shortcut = normfuse.Branch(x, matrix, None, None, None, training=True)

    def stock():
        y = F.conv2d(x, matrix)
        return F.leaky_relu(F.batch_norm(y, *buffers, **options) + F.batch_norm(y, None, None, training=True), slope)

    return lambda: normfuse.residual_unit(main, shortcut, activation="leaky_relu", negative_slope=slope), stock


CHAINS = [
    (norm, "library"),
    (pool, "library"),
    (linear, "small_batch"),
    *((conv, route) for route in ROUTES),
    (unit, "gram"),
]


def operands():
    """The same on every device: with a NaN slope, no result may be within rounding of zero."""
    torch.manual_seed(0)
    x, matrix = (torch.randn(shape).to(DEVICE, torch.float16) for shape in ((2, 8, 4, 4), (8, 8, 1, 1)))
    return channels_last(x), matrix


@pytest.mark.parametrize(("chain", "route"), CHAINS)
def test_training_may_not_be_none_even_once_false_has_a_plan(force_route, chain, route):
    force_route(route)
    for training in (True, False, 1, 0):
        chain(*operands(), statistics(), 0.1, training=training)[0]()
    buffers = statistics()
    for function in chain(*operands(), buffers, 0.1, training=None):
        with pytest.raises(TypeError, match=r"training.* must be (a )?bool"):
            function()
    torch.testing.assert_close(buffers, statistics(), rtol=0, atol=0)


def test_finalize_refuses_none_for_training():
    normfuse.batch_norm_finalize(*statistics(), 4, *statistics(), training=0)
    with pytest.raises(TypeError, match="training is None, but must be a bool"):
        normfuse.batch_norm_finalize(*statistics(), 4, *statistics(), training=None)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("channels", [None, 0, 3])
def test_an_input_of_shape_0_comes_back_empty(training, channels):
    x = randn(0).requires_grad_()
    buffers = [None if channels is None else torch.ones(channels, device=DEVICE) for _ in range(2)]
    affine = [randn(channels).requires_grad_() for _ in range(2)] if channels else []
    ours = normfuse.batch_norm(x, *buffers, *affine, training=training, residual=x, activation="relu")
    stock = F.relu(F.batch_norm(x, *buffers, *affine, training=training) + x)
    torch.testing.assert_close(*((out, torch.autograd.grad(out.sum(), [x, *affine])) for out in (ours, stock)))
    assert all(buffer is None or (buffer == 1).all() for buffer in buffers)


@pytest.mark.parametrize(("chain", "route"), CHAINS)
@pytest.mark.parametrize(("name", "training"), [("eps", True), ("eps", False), ("momentum", True), ("slope", True)])
def test_a_nan_scalar_spreads_through_a_chain_as_in_pytorch(force_route, launches, chain, route, name, training):
    force_route(route)
    options, found = {"slope": 0.1, "training": training, name: math.nan}, []
    for side in (0, 1):
        buffers = statistics()
        # The reference is on the CPU: cuDNN has its own rules for eps.
        tensors = [tensor.float().cpu() if side else tensor for tensor in (*operands(), *buffers)]
        out = chain(*tensors[:2], tensors[2:], **options)[side]()
        found.append([tensor.float().cpu() for tensor in (out, *tensors[2:])])
    assert launches and any(tensor.isnan().any() for tensor in found[1])
    torch.testing.assert_close(*found, equal_nan=True, rtol=0.01, atol=0.01)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    ("ours", "stock"),
    [
        (lambda x: normfuse.normalize(x, eps=math.nan), lambda x: F.normalize(x, eps=math.nan)),
        (
            lambda x: normfuse.gate_blend_normalize(x, x, 0.5, eps=math.nan, eps_mode="clamp"),
            lambda x: F.normalize(x, eps=math.nan),
        ),
        (lambda x: normfuse.gate_blend_normalize(x, x, 0.5, eps=math.nan), lambda x: x * math.nan),
        (lambda x: normfuse.gate_blend_normalize(x, x, math.nan), lambda x: x * math.nan),
        (lambda x: normfuse.leaky_relu(x, math.nan), lambda x: F.leaky_relu(x, math.nan)),
    ],
    ids=["normalize", "clamp", "add", "gate", "leaky_relu"],
)
def test_a_nan_scalar_spreads_through_a_small_operator_as_in_pytorch(either_backend, ours, stock, dtype):
    x = randn(3, 5, dtype=dtype).requires_grad_()
    found = [(out, torch.autograd.grad(out.sum(), x)) for out in (ours(x), stock(x))]
    torch.testing.assert_close(*found, equal_nan=True)


def test_a_nan_scalar_spreads_through_finalize(either_backend):
    buffers = statistics()
    result = normfuse.batch_norm_finalize(*statistics(), 4, *buffers, training=True, momentum=math.nan, eps=math.nan)
    assert not result.mean.any() and all(tensor.isnan().all() for tensor in (*result[1:], *buffers))


def test_a_module_takes_any_true_value_for_training_as_the_stock_one_does():
    bn, x = torch.nn.BatchNorm1d(3).to(DEVICE), randn(4, 3)
    bn.training = 1
    torch.testing.assert_close(normfuse.nn.BatchNormAct(bn)(x), bn(x))
