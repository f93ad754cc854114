"""Depthwise convolutions, alone and before a batch norm. With a GPU, at the sizes of real models too."""

import contextlib
import copy
import functools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from product_support import branch, compare
from support import DEVICE, arranged, assert_accurate, assert_values, channels_last, compare_function, randn, tensor
from torch import nn

import normfuse
from normfuse.graph.options import Options
from normfuse.graph.passes.pieces import pieces
from normfuse.ops.chain.spec import Conv
from normfuse.ops.conv import depthwise
from normfuse.ops.layout import wrappers
from normfuse.ops.routes.depthwise import tuning
from normfuse.ops.routes.depthwise.convolution import Convolution
from normfuse.ops.routes.depthwise.tuning import Pass, Tiles
from normfuse.runtime import launch
from normfuse.runtime.compat import triton as triton_compat
from normfuse.runtime.launch import Launch
from normfuse.runtime.plans import clear_plans

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32
FORWARD, BACKWARD = "depthwise_forward_kernel", "depthwise_backward_kernel"
ON_GPU = DEVICE == "cuda"


def large(*values):
    return pytest.param(*values, marks=pytest.mark.gpu)


def ran(launches):
    return [one.kernel.__name__ for one in launches]


def operands(shape, size, dtype):
    weight = randn(shape[1], 1, *[size] * (len(shape) - 2))
    return channels_last(randn(*shape, dtype=dtype)), (weight / weight[0].numel() ** 0.5).to(dtype)


@contextlib.contextmanager
def tiled(tiles):
    clear_plans()
    with mock.patch.object(tuning, "choose_tiles", lambda shape, which: tuning.fitted(tiles, shape)):
        yield
    clear_plans()


def check_alone(launches, shape, size, stride, padding, dtype, needs=(True, True, True), **options):
    """`needs` says which of the input, the weight and the bias require a gradient. Without a third there is no bias."""
    tensors = (*operands(shape, size, dtype), randn(shape[1], dtype=dtype))
    inputs = [value.requires_grad_(need) for value, need in zip(tensors, needs, strict=False)]
    conv = Conv("conv", stride, padding, 1, shape[1], len(shape) == 3)

    def ours(x, weight, bias=None):
        return depthwise.convolve(conv, x, weight, bias)

    def reference(x, weight, bias=None):
        if ON_GPU or x.element_size() > 2:
            return wrappers.convolve(conv, x, weight, bias)
        # On some CPUs, PyTorch's own half-precision convolutions return NaN.
        return wrappers.convolve(conv, x.float(), weight.float(), None if bias is None else bias.float()).to(x.dtype)

    terms = (reference(*inputs).numel() / shape[1]) ** 0.5
    compare_function(ours, reference, inputs, launches, scales={1: terms, 2: terms}, **options)
    assert FORWARD in ran(launches) and (BACKWARD in ran(launches)) == any(needs)


@pytest.mark.parametrize(
    ("shape", "size", "stride", "padding", "dtype"),
    [
        ((3, 8, 7, 9), 3, 1, 1, BF16),
        ((2, 40, 6, 7), 3, 2, 1, F16),
        ((2, 6, 9, 8), 3, 2, 0, F32),
        ((2, 5, 6, 5), 5, 1, "same", F32),
        ((2, 4, 7, 6), 5, 2, 2, BF16),
        ((2, 4, 2, 3), 7, 1, 3, F32),
        ((2, 4, 5, 6), 7, 2, 3, F16),
        ((2, 3, 2, 1), 3, 1, 3, F32),
        ((2, 4, 4, 3), 3, 2, (3, 2), F32),
        ((70, 36, 2, 2), 3, 1, 1, F32),
        ((3, 8, 21), 7, 1, 3, BF16),
        ((3, 6, 20), 3, 2, "valid", F32),
        large((32, 144, 56, 56), 3, 1, 1, BF16),
        large((32, 96, 57, 57), 3, 2, 0, F16),
        large((64, 672, 14, 14), 5, 2, 2, BF16),
        large((64, 240, 28, 28), 5, 1, 2, F32),
        large((128, 384, 14, 14), 7, 1, 3, BF16),
        large((1, 57, 200, 301), 3, 1, 1, BF16),
        large((16, 256, 1001), 5, 1, 2, F16),
    ],
    ids=str,
)
def test_it_is_accurate_alone(launches, shape, size, stride, padding, dtype):
    check_alone(launches, shape, size, stride, padding, dtype, arrange_grad=channels_last)


@pytest.mark.parametrize("needs", [(True, False), (False, True), (False, False, True), (False, False)], ids=str)
def test_it_takes_only_the_gradients_that_are_needed(launches, needs):
    check_alone(launches, (2, 4, 4, 3), 3, 1, 1, F32, needs)


@st.composite
def cases(draw):
    size, dims = draw(st.sampled_from([3, 3, 5, 7])), draw(st.sampled_from([2, 2, 1]))
    padding = tuple(draw(st.integers(0, size)) for _ in range(dims))
    image = [max(size - 2 * pad, 1) + draw(st.integers(0, 30 if ON_GPU else 4)) for pad in padding]
    image[-1] += max(image) == 1  # One pixel is PyTorch's.
    shape = (draw(st.integers(2, 5)), draw(st.sampled_from([2, 3, 8, 12, 34])), *image)
    tiles = Tiles(*(draw(st.sampled_from(one)) for one in ([1, 2, 4] if size == 3 else [1], [1, 2], [1, 2], [1, 3])))
    return (shape, size, draw(st.sampled_from([1, 2])), padding, draw(st.sampled_from([F32, F16, BF16]))), tiles


@settings(max_examples=12)
@given(cases())
def test_any_shape_with_any_tiles(launches, case):
    with tiled(case[1]):
        check_alone(launches, *case[0])


@pytest.mark.parametrize("dtype", [F32, F16, BF16], ids=str)
def test_an_image_of_one_pixel_gets_eagers_strides(dtype):
    x, weight = operands((3, 2, 1, 1), 5, dtype)
    ours = depthwise.convolve(Conv("conv", 2, (2, 3), 1, 2), x, weight, None)
    assert ours.stride() == F.conv2d(x, weight, None, 2, (2, 3), 1, 2).stride()


def check_chain(launches, x, weight, *, tensors=None, offset=False, **options):
    """Returns the last pass that the convolution planned."""
    tensors = branch(x, weight, offset=offset) | (tensors or {})
    with (
        mock.patch.dict("product_support.KERNELS", depthwise=FORWARD),
        mock.patch.object(Convolution, "_launch", autospec=True, side_effect=Convolution._launch) as planned,
    ):
        clear_plans()
        found = compare(tensors, launches, "depthwise", groups=len(weight), **options)
    assert (BACKWARD in ran(launches)) == ("dx" in found or "dmatrix" in found)
    return planned.call_args.args[2]


@pytest.mark.parametrize(
    ("shape", "size", "stride", "dtype", "options"),
    [
        ((3, 8, 9, 7), 3, 1, BF16, {"activation": "relu6"}),
        ((3, 38, 6, 5), 3, 2, F32, {"activation": "silu", "offset": True, "mean_grad": 1.0}),
        ((2, 4, 3, 5), 5, 1, F32, {"autocast": F16 if ON_GPU else BF16, "activation": None, "offset": True}),
        ((2, 4, 4, 4), 3, 1, F32, {"frozen": ("x", "matrix")}),
        large((64, 32, 112, 112), 3, 1, BF16, {"activation": "relu6"}),
        large((64, 144, 56, 56), 3, 2, F32, {"activation": "silu", "autocast": BF16}),
        large((192, 1152, 7, 7), 5, 1, BF16, {"activation": "silu", "mean_grad": 1.0}),
        large((16, 58, 28, 28), 7, 1, F16, {"activation": None}),
        large((32, 72, 28, 28), 3, 1, F32, {"offset": True}),
    ],
    ids=str,
)
def test_it_is_accurate_before_a_norm(launches, shape, size, stride, dtype, options):
    check_chain(launches, *operands(shape, size, dtype), stride=stride, padding=size // 2, **options)


@pytest.mark.parametrize(
    ("shape", "size", "stride", "dtype", "options"),
    [
        ((3, 8, 7, 9), 3, 1, F16, {"activation": "hardswish", "mean_grad": 1.0}),
        ((2, 40, 5, 6), 3, 2, BF16, {"activation": "leaky_relu", "offset": True}),
        ((2, 4, 7, 6), 5, 2, F32, {"activation": "silu"}),
        ((2, 4, 4, 5), 3, 1, F32, {"activation": None, "frozen": ("weight", "bias", "x")}),
        ((2, 4, 4, 5), 3, 2, F32, {"frozen": ("weight", "matrix"), "arrange_grad": torch.Tensor.contiguous}),
        large((32, 144, 56, 56), 3, 1, BF16, {"activation": "silu", "mean_grad": 1.0}),
        large((32, 96, 57, 57), 3, 2, F16, {"activation": "relu6"}),
        large((64, 672, 14, 14), 5, 2, BF16, {"activation": "hardswish"}),
    ],
    ids=str,
)
def test_backward_takes_the_gradient_through_the_norm(launches, shape, size, stride, dtype, options):
    found = check_chain(launches, *operands(shape, size, dtype), stride=stride, padding=size // 2, **options)
    assert found == Pass.THROUGH_NORM


@settings(max_examples=6)
@given(cases().filter(lambda case: len(case[0][0]) == 4), st.sampled_from([None, "relu6", "silu"]))
def test_any_shape_goes_through_the_norm_with_any_tiles(launches, case, activation):
    (shape, size, stride, padding, dtype), tiles = case
    # For an image of one pixel, the format of PyTorch's result depends on the dtype.
    x, weight = operands((shape[0] + 2, shape[1], *(side + 1 for side in shape[2:])), size, dtype)
    # Small integers make the convolution exact. Over few channels, luck in rounding it would set PyTorch's error.
    x, weight = x.round().clamp(-2, 2), torch.randint_like(weight, 1, 3).copysign(weight)
    with tiled(tiles), mock.patch.object(tuning, "goes_through_norm", lambda *_: True):
        found = check_chain(launches, x, weight, stride=stride, padding=padding, activation=activation)
    assert found == Pass.THROUGH_NORM


def test_a_scale_of_zero_lets_no_gradient_through(launches):
    tensors = {"weight": tensor([0.0, 1.0, -2.0, 0.0])}
    assert check_chain(launches, *operands((2, 4, 4, 3), 3, F32), tensors=tensors, padding=1) == Pass.THROUGH_NORM


def slice_of_a_wider_one(grad):
    return channels_last(torch.cat([grad, grad], 1))[:, : grad.shape[1]]


@pytest.mark.parametrize("options", [{"activation": "gelu"}, {"arrange_grad": slice_of_a_wider_one}])
def test_otherwise_the_norm_has_a_pass_of_its_own(launches, options):
    assert check_chain(launches, *operands((2, 8, 4, 3), 3, BF16), padding=1, **options) == Pass.BACKWARD


def test_rounded_gradients_of_the_norms_parameters_are_not_used_again(launches):
    tensors = {name: randn(8, dtype=BF16).abs() for name in ("weight", "bias", "mean", "variance")}
    assert check_chain(launches, *operands((2, 8, 4, 3), 3, BF16), tensors=tensors, padding=1) == Pass.BACKWARD


def test_a_residual_is_added_after_the_norm(launches):
    x, weight = operands((2, 8, 4, 3), 3, F32)
    assert check_chain(launches, x, weight, tensors={"residual": torch.randn_like(x)}, padding=1) == Pass.BACKWARD


def picking_the_centre(values):
    """Two channels with the same (images, rows, columns) values, and filters that leave them as they are."""
    return channels_last(values[:, None].expand(-1, 2, -1, -1)), F.pad(values.new_ones(2, 1, 1, 1), [1] * 4)


def test_the_variance_does_not_cancel(launches):
    signs = tensor([-1.0, 1.0]).repeat(45).view(2, 9, 5)
    x, weight = picking_the_centre(10000 + signs)
    out = normfuse.conv_batch_norm(x, weight, None, None, None, training=True, padding=1, groups=2)
    assert_values(out[:, 1], signs.tolist(), atol=1e-3)
    assert FORWARD in ran(launches)


def test_an_overflow_stays_in_its_channel(launches):
    x, weight = picking_the_centre(tensor([[[1.0, 3.0]]], F16))
    x[0, 0, 0, 0], mean, variance = torch.inf, tensor([0.0, 0.0]), tensor([1.0, 1.0])
    out = normfuse.conv_batch_norm(x, weight, None, mean, variance, training=True, padding=1, groups=2)
    assert out[:, 0].isnan().all() and FORWARD in ran(launches)
    assert_values(torch.stack([mean[1], variance[1]]), [0.2, 1.1])


@pytest.mark.parametrize(
    ("filters", "arrange", "geometry"),
    [
        ((4, 1, 3, 3), channels_last, {"dilation": 2}),
        ((4, 1, 3, 3), channels_last, {"stride": (1, 2)}),
        ((4, 1, 3, 3), channels_last, {"stride": 3}),
        ((4, 1, 3, 3), channels_last, {"padding": 4}),
        ((4, 1, 3, 5), channels_last, {}),
        ((4, 1, 4, 4), channels_last, {}),
        ((8, 1, 3, 3), channels_last, {}),
        ((4, 1, 3, 3), arranged, {}),
        ((4, 1, 3, 3), lambda x: arranged(x, [0, 2, 3, 1], gap=2), {}),
    ],
)
def test_other_convolutions_go_to_the_library(launches, filters, arrange, geometry):
    compare(branch(arrange(randn(2, 4, 6, 6)), randn(*filters)), launches, "library", groups=4, **geometry)


@pytest.mark.parametrize("normalizes", [False, True])
def test_second_derivatives(launches, normalizes):
    given = (*operands((2, 4, 3, 4), 3, F32), randn(4))
    grad = randn(2, 4, 3, 4)

    def ours(x, weight, bias):
        if normalizes:
            return normfuse.conv_batch_norm(x, weight, bias, None, None, training=True, padding=1, groups=4)
        return depthwise.convolve(Conv("conv", padding=1, groups=4), x, weight, bias)

    def stock(x, weight, bias):
        y = F.conv2d(x, weight, bias, padding=1, groups=4)
        return F.batch_norm(y, None, None, training=True) if normalizes else y

    def penalized(function, dtype):
        leaves = [value.to(dtype).detach().requires_grad_() for value in given]
        first = torch.autograd.grad(function(*leaves).sin(), leaves, grad.to(dtype), create_graph=True)
        return torch.cat([g.flatten() for g in torch.autograd.grad(sum(g.square().sum() for g in first), leaves)])

    assert_accurate("second", penalized(ours, F32), penalized(stock, F32), penalized(stock, torch.float64))
    assert FORWARD in ran(launches)


class Block(nn.Module):
    """ConvNeXt's, whose residual stream stays in float32."""

    def __init__(self, channels=8):
        super().__init__()
        self.conv = nn.Conv2d(channels, channels, 3, padding=1, groups=channels)
        self.norm, self.linear = nn.LayerNorm(channels), nn.Linear(channels, channels)

    def forward(self, x):
        x = x * 2 + 1
        return x + self.linear(self.norm(self.conv(x).permute(0, 2, 3, 1))).permute(0, 3, 1, 2)


def separable(dims):
    conv, norm = getattr(nn, f"Conv{dims}d"), getattr(nn, f"BatchNorm{dims}d")
    return nn.Sequential(
        conv(8, 8, 1), conv(8, 8, 3, 2, 1, groups=8), norm(8), nn.SiLU(), conv(8, 8, 3, 1, 1, groups=8)
    )


def stepped(model, x, autocast=None):
    """The output, then all gradients, then all running statistics."""
    torch.manual_seed(1)
    model.zero_grad()
    leaf = x.detach().requires_grad_()
    with torch.autocast(DEVICE, autocast, enabled=autocast is not None):
        out = model(leaf)
    out.backward(randn(*out.shape, dtype=BF16).to(out.dtype))
    gradients = torch.cat([value.grad.flatten() for value in model.parameters()])
    return out.detach(), leaf.grad, gradients, *(value.clone() for value in model.buffers() if value.dim())


@pytest.mark.parametrize(
    ("make", "shape", "arrange", "autocast", "count"),
    [
        (functools.partial(separable, 2), (3, 8, 5, 6), arranged, None, 2),
        (functools.partial(separable, 1), (3, 8, 11), arranged, BF16, 2),
        (Block, (2, 8, 4, 3), channels_last, BF16, 1),
    ],
)
def test_fuse_finds_it(launches, make, shape, arrange, autocast, count):
    stock, x = make().to(DEVICE), arrange(randn(*shape))
    fused, exact = normfuse.fuse(copy.deepcopy(stock)), copy.deepcopy(stock).double()
    results = stepped(fused, x, autocast), stepped(stock, x, autocast), stepped(exact, x.double())
    assert ran(launches).count(FORWARD) == ran(launches).count(BACKWARD) == count
    assert results[0][0].stride() == results[1][0].stride()
    for place, values in enumerate(zip(*results, strict=True)):
        assert_accurate(place, *values)


def test_explain_names_the_route():
    [entry] = normfuse.explain(separable(2).to(DEVICE), randn(2, 8, 3, 3)).fused
    assert entry.ops == ("conv", "batch_norm", "silu") and "depthwise" in entry.route


def test_a_piece_takes_the_cast_and_leaves_the_bias(monkeypatch, traces):
    monkeypatch.setattr(pieces, "_piece", lambda part, *_: torch.fx.GraphModule({}, part.graph()).forward)
    with torch.autocast(DEVICE, BF16), torch.no_grad():
        normfuse.explain(Block().to(DEVICE), channels_last(randn(2, 8, 2, 2)))
    [node] = [node for node in traces[0].graph.nodes if "convolution" in node.meta]
    pieces.hand_over(traces[0].graph, Options(True))
    x, _, bias, *_ = node.args
    assert "piece" in x.args[0].meta and x.meta["example_value"].dtype == BF16 and bias is not None


def test_it_is_replayed(replays, launches):
    stock, x = Block(4).to(DEVICE), channels_last(randn(2, 4, 2, 2))
    fused = normfuse.fuse(copy.deepcopy(stock))
    first = stepped(fused, x)
    for _ in range(7):
        stepped(fused, torch.randn_like(x))
    replays.clear()
    assert all(map(torch.equal, stepped(fused, x), first)) and replays and BACKWARD in ran(launches)


def test_its_kernels_are_compiled_ahead(monkeypatch, fresh_plans):
    ahead, later, ordinary = set(), set(), Launch._launch_ordinarily

    def noting(self, arguments):
        dtypes = tuple(getattr(value, "dtype", None) for value in arguments)
        (later if launch._compiling.get() is None else ahead).add((self.kernel.__name__, self.fixed, dtypes))
        return ordinary(self, arguments) if ON_GPU else None

    monkeypatch.setattr(Launch, "_launch_ordinarily", noting)
    if not ON_GPU:
        monkeypatch.delenv("NORMFUSE_STAND_IN", raising=False)  # No kernel runs, so a check would fail.
        monkeypatch.setattr(launch, "is_compiled", lambda value: True)
        monkeypatch.setattr(triton_compat, "compiling_in_parallel", lambda: contextlib.nullcontext(print))
    stepped(normfuse.fuse(separable(2).to(DEVICE)), randn(2, 8, 6, 6), BF16)
    ours = {entry for entry in later if entry[0].startswith("depthwise")}
    assert len(ours) == 6 and ours <= ahead
