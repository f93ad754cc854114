"""Batch norm, activation and max-pool as one operator."""

import pytest
import torch
import torch.nn.functional as F
from batch_norm_support import ACTIVATIONS, SLOPE, forked
from fuse_support import Model, assert_same_step, pair
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from support import DEVICE, DTYPES, arranged, assert_accurate, channels_last, placed_alike, randn
from torch import nn

import normfuse
from normfuse.ops.chain.spec import Pool

STEM = {"kernel_size": 3, "stride": 2, "padding": 1}


def compare(x, launches, window=STEM, *, activation="relu", training=True, fork=False, wanted=(0, 1, 2), fused=True):
    wide, channels = torch.promote_types(x.dtype, torch.float32), x.shape[1]
    inputs = [x, 2 * randn(channels, dtype=wide), randn(channels, dtype=wide)]
    statistics = [randn(channels, dtype=wide), randn(channels, dtype=wide).abs() + 0.5]

    def stock(x, *norm):
        # The clone is aligned. cuDNN's channels-last batch norm faults on input that is not.
        return [F.max_pool2d(ACTIVATIONS[activation](F.batch_norm(x.clone(), *norm)), **window)] * (1 + fork)

    def ours(*norm):
        if fork:
            return forked(*norm, activation, pool=Pool(**window))
        return [normfuse.batch_norm_max_pool(*norm, **window, activation=activation, negative_slope=SLOPE)]

    def run(function, convert=lambda t: t, grads=()):
        leaves = [convert(t).detach().requires_grad_(index in wanted) for index, t in enumerate(inputs)]
        buffers = [convert(t).clone() for t in statistics]
        outputs = function(leaves[0], *buffers, *leaves[1:], training, 0.3, 1e-4)
        found = torch.autograd.grad(outputs, [leaves[i] for i in wanted], list(map(convert, grads))) if grads else ()
        return {"out": outputs[0].detach(), "mean": buffers[0], "variance": buffers[1]} | dict(
            zip(wanted, found, strict=False)
        )

    # Rounding may put a value on either side of a kink, so those get no gradient.
    out = run(stock, torch.Tensor.double)["out"]
    smooth = (out.abs() > 0.1) & ((out - 6).abs() > 0.1) & ((out - 3).abs() > 0.1)
    grads = [arranged(randn(*out.shape, dtype=x.dtype) * smooth) for _ in range(1 + fork)]
    before = [t.clone() for t in (*inputs, *grads)]
    launches.clear()
    results = run(ours, grads=grads)
    kernels = {launch.kernel.__name__ for launch in launches}
    assert ("pool_kernel" in kernels, "unpool_kernel" in kernels) == (fused, fused and 0 in wanted)
    if x.is_cuda and fused:
        assert all(torch.equal(again, results[name]) for name, again in run(ours, grads=grads).items())
    assert all(map(torch.equal, (*inputs, *grads), before))
    pytorch, exact = run(stock, grads=grads), run(stock, torch.Tensor.double, grads)
    assert placed_alike(results["out"], pytorch["out"])
    terms = (out.numel() / channels) ** 0.5
    for name, value in results.items():
        assert_accurate(name, value, pytorch[name], exact[name], terms if name in (1, 2) else 1)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("training", [True, False])
def test_each_activation(launches, activation, training):
    compare(channels_last(randn(2, 8, 6, 7)), launches, activation=activation, training=training)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("fork", [False, True])
def test_a_stem_in_each_dtype(launches, dtype, fork):
    shape = (32, 64, 112, 112) if DEVICE == "cuda" else (2, 64, 9, 8)
    compare(channels_last(randn(*shape, dtype=dtype)), launches, fork=fork)


@pytest.mark.parametrize("wanted", [(0,), (1, 2)])
def test_only_some_gradients(launches, wanted):
    compare(channels_last(randn(2, 4, 5, 5)), launches, wanted=wanted)


@settings(max_examples=12)
@given(
    st.tuples(st.integers(2, 3), st.sampled_from([2, 5, 12, 136]), st.integers(2, 7), st.integers(2, 7)),
    st.lists(st.tuples(st.integers(1, 4), st.integers(1, 3), st.integers(0, 2)), min_size=2, max_size=2),
    st.booleans(),
    st.sampled_from(DTYPES),
    st.sampled_from([0, 1]),
)
def test_any_window(launches, shape, axes, ceil_mode, dtype, offset):
    size, stride, padding = zip(
        *((min(k, n), s, min(p, min(k, n) // 2)) for (k, s, p), n in zip(axes, shape[2:], strict=True)), strict=True
    )
    assume(size != (1, 1))
    window = {"kernel_size": size, "stride": stride, "padding": padding, "ceil_mode": ceil_mode}
    compare(
        arranged(randn(*shape, dtype=dtype), [0, 2, 3, 1], offset=offset), launches, window, activation="leaky_relu"
    )


@pytest.mark.parametrize(
    ("arrange", "window"),
    [(arranged, STEM), (channels_last, STEM | {"dilation": 2}), (channels_last, {"kernel_size": 6})],
    ids=["contiguous", "dilated", "large"],
)
def test_other_poolings_are_left_to_pytorch(launches, arrange, window):
    compare(arrange(randn(2, 4, 7, 7)), launches, window, fused=False)


def test_ties_infinities_and_nans_choose_as_pytorch_does(launches):
    x = channels_last(randn(2, 4, 6, 6).round())
    x[0, 0, 1, 1], x[0, 1, :3, :3], x[1, 2, 2:4, 2] = float("nan"), -float("inf"), float("inf")
    statistics, results = (torch.zeros(4, device=DEVICE), torch.ones(4, device=DEVICE)), []
    grad = randn(2, 4, 3, 3)
    for function in (normfuse.batch_norm_max_pool, lambda *a, **window: F.max_pool2d(F.batch_norm(*a), **window)):
        leaf = x.clone().requires_grad_()
        out = function(leaf, *statistics, **STEM)
        results.append((out, torch.autograd.grad(out, leaf, grad)[0][1:], leaf))
    torch.testing.assert_close(*results, equal_nan=True)
    assert any(launch.kernel.__name__ == "pool_kernel" for launch in launches)


@pytest.mark.parametrize("training", [True, False])
def test_second_derivatives(launches, training):
    x, weight = channels_last(randn(2, 4, 5, 6, dtype=torch.float64)), randn(4, dtype=torch.float64)

    def penalty_gradients(function):
        leaves = [x.clone().requires_grad_(), weight.clone().requires_grad_()]
        out = function(leaves[0], weight * 0, weight.abs(), leaves[1], None, training)
        [dx] = torch.autograd.grad(out.square().sum(), leaves[0], create_graph=True)
        return torch.autograd.grad(dx.square().sum(), leaves)

    torch.testing.assert_close(
        penalty_gradients(lambda *a: normfuse.batch_norm_max_pool(*a, **STEM, activation="silu")),
        penalty_gradients(lambda *a: F.max_pool2d(F.silu(F.batch_norm(*a)), **STEM)),
    )
    assert launches


@pytest.mark.parametrize(
    ("shape", "window", "message"),
    [
        ((2, 4, 5), STEM, "needs 4 dimensions"),
        ((2, 4, 2, 2), {"kernel_size": 3}, "too small"),
        ((2, 4, 5, 5), STEM | {"padding": 2}, "pad"),
    ],
)
def test_a_bad_window_moves_no_statistics(shape, window, message):
    mean, variance = torch.zeros(4, device=DEVICE), torch.ones(4, device=DEVICE)
    with pytest.raises(RuntimeError, match=message):
        normfuse.batch_norm_max_pool(channels_last(randn(*shape)), mean, variance, training=True, **window)
    assert not mean.any() and (variance == 1).all()


def forks(m, x):
    y = F.max_pool2d(F.relu(m.bn(x)), 2)
    return m.conv(y) + y


def uses_the_activation_too(m, x):
    y = F.relu(m.bn(x))
    return F.max_pool2d(y, 2), y


@pytest.mark.parametrize(
    ("wiring", "route"),
    [
        (lambda m, x: m.pool(F.relu(m.bn(x), inplace=True)), "pooled"),
        (lambda m, x: torch.max_pool2d(m.bn(x), [2, 3], [], 1), "pooled"),
        (forks, "pooled, fork"),
        (uses_the_activation_too, None),
        (lambda m, x: F.max_pool2d(m.bn(x), 2, return_indices=True)[0], None),
    ],
)
def test_fuse_finds_it(wiring, route):
    model = Model(wiring)
    model.pool = nn.MaxPool2d(3, 2, 1, ceil_mode=True)
    fused, stock = pair(model.to(memory_format=torch.channels_last))
    x = channels_last(randn(2, 4, 5, 6, dtype=torch.float64))
    assert_same_step(fused, stock, x)
    [entry] = normfuse.explain(fused, x).fused
    assert (entry.route if entry.ops[-1] == "max_pool" else None) == route
