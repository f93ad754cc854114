"""The inference routes: a convolution with its bias, eval-mode norm, residual and activation in the epilogue."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from batch_norm_support import ACTIVATIONS, SLOPE
from hypothesis import given
from hypothesis import strategies as st
from support import DEVICE, assert_accurate, channels_last, placed_alike, randn

import normfuse
from normfuse.ops.chain import dispatch
from normfuse.ops.chain.norms import Norm
from normfuse.ops.chain.operands import Operands
from normfuse.ops.chain.spec import ChainSpec, Conv
from normfuse.ops.conv.narrow import cudnn, narrow
from normfuse.ops.conv.narrow import tuning as narrow_tuning
from normfuse.ops.conv.narrow.convolution import Ending
from normfuse.ops.routes import check
from normfuse.ops.routes.inference import tuning
from normfuse.runtime import backend

EPS = 1e-3
HALVES = [torch.float16, torch.bfloat16]


def in_a_wider(values, fill):
    """The values as a slice of channels, and the whole."""
    whole = channels_last(values.new_full((len(values), values.shape[1] + 24, *values.shape[2:]), fill))
    return whole[:, 8:-16].copy_(values), whole


def formula(spec, t, dtype):
    """PyTorch's half-precision convolutions on the CPU are no yardstick, so float32 ones are rounded."""
    conv, wide = spec.conv, torch.promote_types(dtype, torch.float32)
    x = (t.x.movedim((0, 1), (-2, -1)).to(dtype) * t.branch_scale).movedim((-2, -1), (0, 1)) if spec.gated else t.x
    given = (None if v is None else v.to(wide) for v in (x, t.conv_weight, t.conv_bias))
    y = getattr(F, f"conv{t.x.dim() - 2}d")(*given, conv.stride, conv.padding, conv.dilation, conv.groups).to(dtype)
    mean, variance, weight, bias = (
        None if v is None else v.to(wide).view(-1, *[1] * (y.dim() - 2))
        for v in (t.running_mean, t.running_var, t.weight, t.bias)
    )
    y = y if mean is None else (y - mean) / (variance + EPS).sqrt()
    y = y if weight is None else y * weight
    y = (y if bias is None else y + bias).to(dtype)
    return ACTIVATIONS[spec.activation](y if t.residual is None else y + t.residual.to(dtype))


def compare(
    launches, kernel, shape, outputs, size, dtype=torch.float16, *, stride=1, groups=1, norm="batch", biased=False,
    affine=True, adds=False, activation="relu", reads_slice=False, writes_slice=False, gated=False,
):  # fmt: skip
    conv = Conv("conv", stride, size // 2, 1, groups)
    spec = ChainSpec(Norm(norm, False), conv, adds, activation, replaces_eager=True, gated=gated, has_fixed_sizes=True)
    x, filters = (
        channels_last(randn(*shape, dtype=dtype) + 0.5),
        (outputs, shape[1] // groups, *[size] * len(shape[2:])),
    )
    weight = randn(*filters, dtype=dtype) / (filters[1] * size ** len(shape[2:])) ** 0.5
    t = Operands(
        in_a_wider(x, torch.nan)[0] if reads_slice else x, weight if groups == shape[1] else channels_last(weight),
        randn(outputs, dtype=dtype) if biased else None, bias=randn(outputs) if affine else None, eps=EPS, slope=SLOPE,
    )  # fmt: skip
    if norm != "identity":
        statistics = {"running_mean": randn(outputs), "running_var": randn(outputs).square() + 0.1}
        t = t._replace(**statistics, weight=randn(outputs) if affine else None)
    t = t._replace(branch_scale=randn(*shape[:2], dtype=dtype) if gated else None)
    like = formula(spec, t, dtype)
    t = t._replace(residual=channels_last(torch.randn_like(like)) if adds else None)
    place, whole = in_a_wider(torch.full_like(like, torch.nan), 7)
    t, before = t._replace(destination=place if writes_slice else None), [v.clone() for v in t.tensors if v is not None]
    for _ in range(1 + x.is_cuda):  # The second call takes the direct launcher.
        launches.clear()
        out = dispatch.run(spec, t)
        repairs = kernel == "fold_kernel" and dtype == torch.float16
        assert [one.kernel.__name__ for one in launches] == [kernel] * bool(kernel) + ["repair_kernel"] * repairs
        assert_accurate("out", out, formula(spec, t, dtype), formula(spec, t, torch.float64), 1)
    assert out.data_ptr() == place.data_ptr() if writes_slice else placed_alike(out, channels_last(like))
    assert (whole[:, :8] == 7).all() and (whole[:, -16:] == 7).all()
    assert all(map(torch.equal, (v for v in t.tensors if v is not None), before))


def endings(**more):
    norms, activations = st.sampled_from(["batch", "frozen_batch", "identity"]), st.sampled_from(list(ACTIVATIONS))
    flags = dict.fromkeys(("biased", "affine"), st.booleans())
    return st.fixed_dictionaries(
        {"norm": norms, "activation": activations, "stride": st.integers(1, 2), **flags, **more}
    )


def sides(least, most, dims=(2, 3)):
    return st.lists(st.integers(least, most), min_size=dims[0], max_size=dims[1])


@pytest.fixture
def any_product(monkeypatch):
    monkeypatch.setattr(tuning, "beats_library", lambda *_: True)
    monkeypatch.setattr(tuning, "suits_cudnn", lambda *_: False)


@given(
    st.integers(1, 3), sides(3, 9), st.sampled_from([8, 20, 72, 264, 331]), st.sampled_from([5, 16, 40, 136]),
    st.sampled_from(HALVES), endings(adds=st.booleans(), gated=st.booleans()), st.booleans(), st.booleans(),
)  # fmt: skip
def test_any_product_of_pixels(any_product, launches, images, pixels, k, n, dtype, ending, reads, writes):
    slices = {"reads_slice": reads and k % 8 == 0, "writes_slice": writes and n % 8 == 0}
    compare(launches, "product_kernel", (images, k, *pixels), n, 1, dtype, **ending, **slices)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "n"),
    [
        ((33, 64, 56, 56), 256),
        ((33, 24, 56, 56), 144),
        ((65, 672, 14, 14), 112),
        ((65, 512, 28, 28), 256),
        ((65, 128, 28, 28), 512),
        ((65, 192, 28, 28), 256),
    ],
)
@pytest.mark.parametrize("gated", [False, True])
def test_large_products(any_product, launches, shape, n, gated):
    ending = {"adds": True, "activation": "silu", "writes_slice": True, "gated": gated}
    compare(launches, "product_kernel", shape, n, 1, torch.bfloat16, **ending)


@pytest.mark.parametrize("k", [24, 264])
def test_a_gate_whose_tiles_each_lie_in_one_sample(any_product, launches, k):
    compare(launches, "product_kernel", (3, k, 8, 16), 16, 1, gated=True)
    assert launches[-1].argument("ONE_SAMPLE")


@pytest.mark.parametrize(
    ("size", "stride", "dtype", "ending"),
    [
        (3, 1, torch.bfloat16, {"activation": "silu"}),
        (3, 2, torch.float16, {"activation": "relu6", "biased": True, "affine": False}),
        (5, 1, torch.float32, {"activation": "leaky_relu", "norm": "identity"}),
        (5, 2, torch.bfloat16, {"activation": None, "norm": "frozen_batch", "biased": True}),
    ],
)
def test_depthwise(launches, size, stride, dtype, ending):
    compare(launches, "depthwise_forward_kernel", (2, 20, 7, 9), 20, size, dtype, stride=stride, groups=20, **ending)


@pytest.mark.parametrize(
    ("shape", "outputs", "ending"),
    [
        ((2, 16, 6, 7), 16, {"adds": True, "writes_slice": True, "reads_slice": True}),
        ((2, 3, 9, 8), 24, {"activation": "silu", "stride": 2, "biased": True, "dtype": torch.bfloat16}),
        ((1, 8, 3, 4, 5), 5, {"activation": "leaky_relu", "norm": "identity", "adds": True}),
        ((2, 24, 5, 5), 24, {"activation": None, "groups": 2, "affine": False, "writes_slice": True}),
    ],
)
def test_narrow(launches, shape, outputs, ending):
    compare(launches, "narrow_kernel", shape, outputs, 3, **ending)


@pytest.fixture
def cudnn_epilogue(request, monkeypatch):
    """Without a GPU, PyTorch's operators stand in for it."""

    def convolve(x, weight, bias, residual, geometry):
        y = F.conv2d(x.float(), weight.float(), None if bias is None else bias.float(), *geometry)
        return (y if residual is None else y + residual).relu().to(x.dtype)

    request.getfixturevalue("fused_products")
    monkeypatch.setattr(tuning, "suits_cudnn", lambda *_: True)
    if DEVICE == "cpu":
        monkeypatch.setattr(cudnn, "has_epilogue", lambda *_: True)
        monkeypatch.setattr(cudnn, "is_sound", lambda *_: cudnn.can_be_tried())
        monkeypatch.setattr(cudnn, "convolve", convolve)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(
    ("kernel", "ending"),
    [
        ("fold_kernel", {}),
        ("fold_kernel", {"adds": True, "biased": True, "stride": 2, "affine": False}),
        (None, {"norm": "identity", "adds": True}),
    ],
)
def test_cudnn_gets_a_folded_copy_of_the_filter(cudnn_epilogue, launches, dtype, kernel, ending):
    compare(launches, kernel, (2, 264, 6, 6), 72, 3 if dtype == torch.float16 else 1, dtype, **ending)


@pytest.mark.parametrize("geometry", [(1, 1, 1), ((2, 1), (0, 2), (1, 2))])
@pytest.mark.parametrize(("size", "gamma"), [(1e3, 1e-3), (1e-3, 3e4)])
def test_a_filter_that_float16_cannot_fold_gives_the_right_result(cudnn_epilogue, launches, geometry, size, gamma):
    """The plan is made for harmless values."""
    spec = ChainSpec(Norm("batch", False), Conv("conv", *geometry), True, "relu", has_fixed_sizes=True)
    x, weight = channels_last(randn(3, 264, 7, 6).half()), channels_last(randn(72, 264, 3, 3).half())
    t = Operands(x, weight, weight=randn(72), running_mean=randn(72), running_var=randn(72).abs() + 9, eps=EPS)
    t = t._replace(residual=channels_last(formula(spec, t, torch.float16) * 0 + 1e-4))
    dispatch.run(spec, t)
    x.mul_(size), weight.mul_(0.02 if size > 1 else 4), t.weight.mul_(gamma / 2), t.running_var.mul_(max(size, 1) ** 2)
    assert_accurate("out", dispatch.run(spec, t), formula(spec, t, torch.float16), formula(spec, t, torch.float64))
    assert launches[-1].kernel.__name__ == "repair_kernel"


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    ("side", "filters", "groups"), [(1, (8, 8, 1, 1), 1), (4, (1, 8, 1, 1), 1), (3, (8, 1, 3, 3), 8)]
)
def test_one_pixel_or_channel_has_eagers_strides(side, filters, groups, training):
    x, weight = channels_last(randn(4, 8, side, side).half()), randn(*filters).half()
    state = [torch.ones(filters[0], device=DEVICE) for _ in range(4)]
    out = normfuse.conv_batch_norm(x, weight, None, *state, training, groups=groups)
    assert out.stride() == F.batch_norm(F.conv2d(x, weight, groups=groups), *state, training).stride()


def test_a_refused_stride_leaves_no_trace():
    given = randn(2, 3, 4, 4), randn(3, 3, 2, 2), None, *torch.ones(4, 3, device=DEVICE)
    with pytest.raises(TypeError):
        normfuse.conv_batch_norm(*given, stride=(2.0, 1))
    assert normfuse.conv_batch_norm(*given, stride=(2, 1)).shape == (2, 3, 2, 3)


def test_the_deterministic_settings_end_the_use_of_cudnns_epilogue(cudnn_epilogue, monkeypatch, launches):
    if DEVICE == "cpu":
        monkeypatch.setattr(cudnn, "has_epilogue", lambda *_: not backend.is_deterministic())
    compare(launches, "fold_kernel", (2, 264, 6, 6), 72, 1)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    compare(launches, "product_kernel", (2, 264, 6, 6), 72, 1)


def test_a_first_call_in_a_cuda_graph_does_not_cost_later_calls_cudnns_epilogue(
    cudnn_epilogue, fresh_plans, monkeypatch, launches
):
    for is_capturing, kernel in ((True, "product_kernel"), (False, "fold_kernel"), (True, "fold_kernel")):
        monkeypatch.setattr(cudnn, "can_be_tried", lambda answer=not is_capturing: answer)
        compare(launches, kernel, (2, 264, 6, 6), 72, 1)


def test_a_convolution_with_no_norm_gets_cudnns_epilogue_after_a_capture_too(cudnn_epilogue, fresh_plans, monkeypatch):
    calls, convolve = [], cudnn.convolve
    monkeypatch.setattr(cudnn, "convolve", lambda *given: calls.append(given) or convolve(*given))
    monkeypatch.setattr(narrow_tuning, "is_large", lambda shape: True)
    x, weight = channels_last(randn(1, 128, 4, 4).bfloat16()), channels_last(randn(96, 128, 3, 3).bfloat16())
    for is_capturing, has_epilogue in ((True, False), (False, True), (True, True)):
        monkeypatch.setattr(cudnn, "can_be_tried", lambda answer=not is_capturing: answer)
        calls.clear()
        narrow.convolve(Conv("conv", 1, 1), x, weight, None, None, Ending(activation="relu"))
        assert bool(calls) == has_epilogue


@pytest.mark.parametrize(("size", "groups"), [(1, 1), (3, 1), (3, 16)])
def test_a_changed_statistic_or_weight_counts_at_once(any_product, launches, size, groups):
    x, weight = channels_last(randn(2, 16, 12, 12).half()), randn(16, 16 // groups, size, size).half()
    state = [randn(16).abs() + 0.5 for _ in range(4)]
    for changed in (weight, *state):
        changed.data.mul_(1.5)
        out = normfuse.conv_batch_norm(x, weight, None, *state, padding=size // 2, groups=groups)
        exact = F.batch_norm(F.conv2d(x.float(), weight.float(), padding=size // 2, groups=groups), *state)
        assert (out - exact).norm() < 1e-3 * exact.norm()
    assert len(launches) == 5


@pytest.mark.parametrize(("size", "groups"), [(1, 1), (3, 1), (3, 16)])
def test_another_card_checks_the_chain_at_its_first_use(any_product, fresh_plans, monkeypatch, launches, size, groups):
    profile = dataclasses.replace(backend.kernel_profile(randn(1).device), checks_convolutions=True)
    monkeypatch.setattr(backend, "kernel_profile", lambda device: profile)
    verdicts, verdict = [], check._verdict
    monkeypatch.setattr(check, "_verdict", lambda trial: verdicts.append(verdict(trial)) or verdicts[-1])
    kernel = "product_kernel" if size == 1 else "narrow_kernel" if groups == 1 else "depthwise_forward_kernel"
    compare(launches, kernel, (2, 16, 12, 12), 16, size, groups=groups, activation="silu")
    assert verdicts == [None]


@pytest.mark.parametrize("form", [torch.clone, channels_last])
@pytest.mark.parametrize("norm", ["batch", "identity"])
def test_one_pass_adds_the_bias_after_any_other_convolution(launches, form, norm):
    x, (mean, variance, offset) = form(randn(2, 5, 3, 4, dtype=torch.float64)), randn(3, 5, dtype=torch.float64).abs()
    spec, exact = (
        ChainSpec(Norm(norm, False), None, True, "silu", input_bias=norm == "batch"),
        x + offset[:, None, None],
    )
    t = Operands(x, bias=offset, residual=x)
    if norm == "batch":
        t = Operands(x, running_mean=mean, running_var=variance, input_bias=offset, residual=x, eps=EPS)
        exact = F.batch_norm(exact, mean, variance, eps=EPS)
    torch.testing.assert_close(dispatch.run(spec, t), F.silu(exact + x))
    assert len(launches) == 1
