"""What `fuse` replaces next to a batch norm: a convolution's bias, a global pool, a product with a broadcast."""

import pytest
import torch
import torch.nn.functional as F
from fuse_support import Model, assert_same_step, pair
from hypothesis import given, settings
from hypothesis import strategies as st
from support import DTYPES, arranged, channels_last, compare_function, randn
from torch.utils.checkpoint import checkpoint

from normfuse.ops.small.broadcast import broadcast


def excited(x, factor):
    return x * factor * x.mean((2, 3), keepdim=True).sigmoid()


def fused_excited(x, factor):
    x, mean = broadcast.average(x, "keepdim")
    return broadcast.scale(broadcast.scale(x, factor, False), mean.sigmoid(), True)


@settings(max_examples=12)
@given(
    st.tuples(st.integers(1, 3), st.sampled_from([2, 7, 24, 144]), st.integers(1, 20), st.integers(2, 20)),
    st.sampled_from(DTYPES),
    st.booleans(),
    st.sampled_from([(True, True), (True, False), (False, True)]),
    st.sampled_from([0, 1]),
)
def test_any_shape_agrees_with_float64(launches, shape, dtype, per_channel, wanted, offset):
    x = arranged(randn(*shape, dtype=dtype), [0, 2, 3, 1], offset=offset)
    factor = arranged(randn(shape[0], shape[1] if per_channel else 1, 1, 1, dtype=dtype), gap=1 + offset)
    inputs = [tensor.requires_grad_(want) for tensor, want in zip((x, factor), wanted, strict=True)]
    compare_function(fused_excited, excited, inputs, launches, scales={1: (x.numel() / factor.numel()) ** 0.5})


AVERAGES = {
    "pool": lambda x: F.adaptive_avg_pool2d(x, 1),
    "keepdim": lambda x: x.mean((2, 3), keepdim=True),
    "flat": lambda x: x.mean((2, 3)),
}


@settings(max_examples=18)
@given(
    st.tuples(st.integers(1, 3), st.sampled_from([2, 7, 24, 144]), st.integers(1, 40), st.integers(2, 40)),
    st.sampled_from(DTYPES),
    st.sampled_from(list(AVERAGES)),
    st.sampled_from([0, 1]),
)
def test_a_mean_has_pytorchs_values_and_strides(launches, shape, dtype, kind, offset):
    x = arranged(randn(*shape, dtype=dtype) + 1, [0, 2, 3, 1], offset=offset)
    compare_function(lambda x: broadcast.mean(x, kind), AVERAGES[kind], [x], launches)
    assert broadcast.mean(x, kind).stride() == AVERAGES[kind](x).stride()


def test_a_mean_over_split_pixels_does_not_overflow_in_float16(launches):
    x = channels_last(randn(1, 128, 24, 24, dtype=torch.float16) + 6e4)
    compare_function(lambda x: broadcast.mean(x, "flat"), AVERAGES["flat"], [x], launches)
    assert launches[-1].argument("splits") > 1


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(64, 96, 56, 56), (256, 1152, 7, 7), (4, 32, 112, 112)], ids=str)
def test_efficientnets_shapes(launches, shape):
    x, factor = channels_last(randn(*shape, dtype=torch.bfloat16)), randn(*shape[:2], 1, 1, dtype=torch.bfloat16)
    compare_function(fused_excited, excited, [x.requires_grad_(), factor.requires_grad_()], launches)


def test_second_derivatives(launches):
    inputs = [channels_last(randn(2, 3, 2, 2, dtype=torch.float64)), randn(2, 3, 1, 1, dtype=torch.float64)]
    inputs, results = [tensor.requires_grad_() for tensor in inputs], []
    for function in (fused_excited, excited):
        first = torch.autograd.grad(function(*inputs).square().sum(), inputs, create_graph=True)
        results.append(torch.autograd.grad(sum(gradient.square().sum() for gradient in first), inputs))
    torch.testing.assert_close(*results)
    assert launches


def squeezes_and_excites(m, x):
    y = F.silu(m.bn(x))
    return m.conv(F.adaptive_avg_pool2d(y, 1)).sigmoid() * y


def pools_after_another_use(m, x):
    y = m.bn(x)
    return m.conv(y), y.mean((2, 3))


def drops_paths(m, x):
    y = m.bn(x)
    return y * y.new_empty(len(y), 1, 1, 1).bernoulli_(0.5).div_(0.5) + x


def overwrites_what_it_pooled(m, x):
    y = m.bn(x)
    return y.mean((2, 3)), y.mul_(2)


@pytest.mark.parametrize(
    ("wiring", "count"),
    [
        (squeezes_and_excites, 4),
        (drops_paths, 2),
        (pools_after_another_use, 2),
        (lambda m, x: torch.relu(m.bn(x)).mean([-1, -2]), 2),
        (lambda m, x: m.bn(x).mean((1, 2)), 0),
        (lambda m, x: m.bn(x) * m.conv.bias.view(1, 4, 1, 1), 0),
        (overwrites_what_it_pooled, 0),
    ],
)
def test_fuse_finds_them(launches, wiring, count):
    assert_same_step(*pair(Model(wiring)), channels_last(randn(3, 4, 2, 3, dtype=torch.float64)))
    assert sum(launch.kernel.__name__ == "broadcast_kernel" for launch in launches) == count


@pytest.mark.parametrize(
    ("wiring", "count"), [(squeezes_and_excites, 2), (pools_after_another_use, 1), (overwrites_what_it_pooled, 1)]
)
def test_fuse_finds_them_in_inference(launches, wiring, count):
    x = channels_last(randn(3, 4, 2, 3, dtype=torch.float64))
    with torch.no_grad():
        torch.testing.assert_close(*(model.eval()(x) for model in pair(Model(wiring))))
    assert sum(launch.kernel.__name__ == "broadcast_kernel" for launch in launches) == count


def test_a_checkpoint_around_a_model_with_a_bias_moves_the_mean_as_in_eager():
    models, x = pair(Model(lambda m, x: m.bn(m.conv(x)))), randn(3, 4, 2, 2, dtype=torch.float64)
    for model in models:
        checkpoint(model, x, use_reentrant=False).sin().sum().backward()
    torch.testing.assert_close(*(model.state_dict() for model in models))


def also_returns_the_product(m, x):
    y = m.conv(x)
    return m.bn(y), y


@pytest.mark.parametrize(
    ("wiring", "options", "dropped"),
    [
        (lambda m, x: torch.relu(m.bn(m.conv(x))), {}, True),
        (lambda m, x: F.max_pool2d(m.bn(m.conv(x)), 2), {"momentum": None}, True),
        (lambda m, x: m.bn(F.conv_transpose2d(x, m.conv.weight, m.conv.bias, 2)), {"track_running_stats": False}, True),
        (lambda m, x: m.bn(m.conv(x[0])[None]), {}, False),
        (lambda m, x: F.batch_norm(m.conv(x[0]), None, None, training=True), {}, False),
        (lambda m, x: m.bn(F.linear(x[..., :2].repeat(1, 1, 1, 2), m.conv.weight[..., 0, 0], m.conv.bias)), {}, False),
        (also_returns_the_product, {}, False),
    ],
)
def test_a_bias_that_the_batch_norm_takes_away_is_not_added(wiring, options, dropped):
    fused, stock = pair(Model(wiring, **options))
    for _ in range(2):
        assert_same_step(fused, stock, channels_last(randn(3, 4, 4, 3, dtype=torch.float64)))
    assert not dropped or not fused.conv.bias.grad.any()
    with torch.no_grad():
        x = randn(0, 4, 4, 3, dtype=torch.float64) if dropped else randn(3, 4, 4, 3, dtype=torch.float64)
        torch.testing.assert_close(*((model(x), model.state_dict()) for model in (fused, stock)))
