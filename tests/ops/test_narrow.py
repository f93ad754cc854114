"""Narrow and grouped convolutions: each pass, the epilogue, and the route with batch norm."""

import functools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from support import DEVICE, assert_accurate, channels_last, compare_function, randn

from normfuse.ops.chain import dispatch, reference
from normfuse.ops.chain.norms import Norm
from normfuse.ops.chain.operands import Operands
from normfuse.ops.chain.spec import ChainSpec, Conv
from normfuse.ops.conv import upsampled
from normfuse.ops.conv.narrow import ending as endings
from normfuse.ops.conv.narrow import narrow
from normfuse.ops.conv.narrow.convolution import Convolution, Ending
from normfuse.ops.layout import wrappers
from normfuse.ops.routes import check

PLAIN = Conv("conv", 1, 1)
HALVES = [torch.float16, torch.bfloat16]
ALL_PASSES = ["narrow_kernel", "narrow_kernel", "narrow_weight_kernel", "narrow_sum_kernel"]


@pytest.fixture(autouse=True)
def repeatable_library(monkeypatch):
    """The passes that are cuDNN's must repeat their bits too."""
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)


def eager(conv, x, weight, bias=None):
    """PyTorch's half-precision convolutions on the CPU are no yardstick."""
    if x.is_cuda or x.element_size() > 2:
        return wrappers.convolve(conv, x, weight, bias)
    return channels_last_like(
        wrappers.convolve(conv, x.float(), weight.float(), bias if bias is None else bias.float())
    ).to(x.dtype)


def channels_last_like(y):
    return y.movedim(1, -1).contiguous().movedim(-1, 1)


def operands(inputs, outputs, sides=(7, 9), size=3, conv=PLAIN, dtype=torch.bfloat16, images=2, deep=3):
    taps = (deep, size, size)[-len(sides) :]
    widths = (outputs * conv.groups, inputs) if conv.kind == "conv" else (inputs * conv.groups, outputs)
    x, weight = randn(images, inputs * conv.groups, *sides, dtype=dtype), (randn(*widths, *taps) / 8).to(dtype)
    return [
        one.requires_grad_()
        for one in (channels_last(x), channels_last(weight), randn(outputs * conv.groups, dtype=dtype))
    ]


def compare(launches, conv, tensors, **options):
    both = (lambda x, weight, bias=None, f=f: f(conv, x, weight, bias) for f in (narrow.convolve, eager))
    compare_function(*both, tensors, launches, **{"arrange_grad": channels_last, "scales": {2: 8}} | options)
    return [one.kernel.__name__ for one in launches if one.kernel.__name__.startswith("narrow")][:4]


@pytest.mark.parametrize(
    ("inputs", "outputs", "sides", "size", "conv"),
    [
        (16, 16, (7, 9), 3, PLAIN),
        (32, 32, (3, 4, 5), 3, PLAIN),
        (24, 40, (5, 6), 3, Conv("conv", 1, "same")),
        (7, 3, (6, 5), 3, Conv("conv", 1, 0)),
        (1, 32, (4, 4, 4), 3, PLAIN),
        (4, 32, (3, 4, 5), 3, PLAIN),
        (8, 12, (3, 4, 6), 3, Conv("conv", 1, (1, 0, 2))),
        (18, 36, (7, 8), 3, Conv("conv", 2, 1)),
        (48, 48, (5, 5), 3, Conv("conv", 1, 1, groups=2)),
        (48, 48, (6, 7), 3, Conv("conv", 2, 1, groups=2)),
        (32, 16, (4, 5), 4, Conv("conv_transpose", 2, 1)),
        (16, 8, (4, 3), 3, Conv("conv_transpose", 2, 1, output_padding=1)),
        (8, 16, (6, 6), 5, Conv("conv", 1, 2)),
    ],
    ids=str,
)
def test_all_three_passes_are_accurate(launches, inputs, outputs, sides, size, conv):
    assert compare(launches, conv, operands(inputs, outputs, sides, size, conv)) == ALL_PASSES


def test_an_odd_width_leaves_the_weights_gradient_to_the_library(launches):
    assert compare(launches, PLAIN, operands(21, 19)) == ALL_PASSES[:2] * (1 + (DEVICE == "cuda"))


@pytest.mark.parametrize(("sides", "stride", "padding"), [((12, 10), 2, 3), ((3, 9, 8), (1, 2, 2), (1, 3, 3))])
def test_a_stem_leaves_its_inputs_gradient_to_the_library(launches, sides, stride, padding):
    conv = Conv("conv", stride, padding)
    assert compare(launches, conv, operands(4, 64, sides, 7, conv, images=1))[:3] == ALL_PASSES[1:]


@settings(max_examples=10, phases=[Phase.generate])
@given(st.data())
def test_any_shape_strides_and_dtype(launches, data):
    torch.manual_seed(0)
    draw = lambda *values: data.draw(st.sampled_from(values))  # noqa: E731
    dims, size, groups = draw(2, 2, 3), draw(3, 3, 4), draw(1, 1, 2)
    stride = (draw(1, 2), *[draw(1, 2)] * 2)[-dims:]
    conv = Conv(draw("conv", "conv", "conv_transpose"), stride, tuple(draw(0, 1, 2) for _ in range(dims)), 1, groups)
    widths = [draw(12, 16, 24) if groups > 1 else draw(2, 3, 8, 20) for _ in range(2)]
    sides = (draw(5), draw(5, 6), draw(4, 7))[-dims:]
    x, weight, bias = operands(*widths, sides, size, conv, draw(*HALVES), draw(1, 2))
    weight = draw(lambda: weight, lambda: weight.detach().contiguous().requires_grad_())()
    tensors = [x.requires_grad_(draw(True, False)), weight, *[bias] * draw(0, 1)]
    assert compare(launches, conv, tensors, arrange_grad=draw(channels_last, torch.clone))


def test_it_reads_slices_in_place(launches):
    def sliced(values):
        return channels_last(torch.cat([values, values.new_full(values.shape, torch.nan)], 1))[:, : values.shape[1]]

    x, weight, _ = operands(16, 8)
    assert compare(launches, PLAIN, [sliced(x.detach()).requires_grad_(), weight], arrange_grad=sliced) == ALL_PASSES
    assert [launches[0].argument("x_pitch"), launches[1].argument("x_pitch")] == [4, 2]


@pytest.mark.parametrize("conv", [Conv("conv", 1, 1, groups=2), Conv("conv", 2, 1, groups=2)])
@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_what_is_not_finite_reaches_only_its_own_pixels_and_group(conv, value):
    x, weight, _ = operands(24, 24, conv=conv)
    x.data[0, -1, 0, -1] = x.data[1, 0, 3, 4] = value
    grad = channels_last(torch.randn_like(eager(conv, x, weight)))
    grad[0, 0, -1, 0] = value
    found = []
    for convolve, dtype in ((narrow.convolve, x.dtype), (eager, torch.float64)):
        leaves = [
            one.detach().to("cpu" if dtype == torch.float64 else DEVICE, dtype).requires_grad_() for one in (x, weight)
        ]
        out = convolve(conv, *leaves, None)
        found.append([one.isfinite().cpu() for one in (out, *torch.autograd.grad(out, leaves[0], grad.to(out)))])
    assert all(map(torch.equal, *found))


@pytest.mark.parametrize(
    ("ending", "adds", "tracked"),
    [
        (Ending(activation="relu"), False, True),
        (Ending(0.1, residual_first=True), True, True),
        (Ending(0.5, "leaky_relu", 0.2), True, True),
        (Ending(activation="silu"), True, False),
    ],
    ids=str,
)
def test_the_epilogue_has_the_bias_the_residual_and_the_activation(launches, ending, adds, tracked):
    tensors = [*operands(16, 24), *[channels_last(randn(2, 24, 7, 9, dtype=torch.bfloat16))] * adds]
    # Whole numbers, so that no rounding moves a value across the kink.
    tensors = [one.detach().mul(2).round_().requires_grad_(tracked) for one in tensors]

    def ours(x, weight, bias, residual=None):
        return narrow.convolve(PLAIN, x, weight, bias, residual, ending)

    def stock(x, weight, bias, residual=None):
        return endings.reference(eager(PLAIN, x, weight, bias), residual, ending)

    ours(*tensors)  # On some cards the first call is checked against PyTorch's.
    with torch.profiler.profile() as profile:
        ours(*tensors)
    assert not {event.name for event in profile.events()} & {
        "aten::relu",
        "aten::add",
        "aten::silu",
        "aten::leaky_relu",
    }
    compare_function(ours, stock, tensors, launches, arrange_grad=channels_last, scales={2: 8})


@pytest.mark.gpu
@pytest.mark.parametrize("adds", [False, True])
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_a_wide_convolution_has_them_in_cudnns_epilogue(monkeypatch, fused_products, launches, adds, dtype):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", False)
    tensors = [
        *operands(128, 96, (40, 40), dtype=dtype, images=6),
        *[channels_last(randn(6, 96, 40, 40, dtype=dtype))] * adds,
    ]
    tensors, ending = [one.detach().mul(2).round_().requires_grad_() for one in tensors], Ending(activation="relu")

    def ours(x, weight, bias, residual=None):
        return narrow.convolve(PLAIN, x, weight, bias, residual, ending)

    def stock(x, weight, bias, residual=None):
        return endings.reference(eager(PLAIN, x, weight, bias), residual, ending)

    out, grad = ours(*tensors), channels_last(randn(6, 96, 40, 40, dtype=dtype))
    wide = [one.detach().double().requires_grad_() for one in tensors]
    found = [
        (y, *torch.autograd.grad(y, given, grad.to(y.dtype)))
        for y, given in ((out, tensors), (stock(*tensors), tensors), (stock(*wide), wide))
    ]
    for values in zip(*found, strict=True):
        assert_accurate("a result", *values)
    assert [one.kernel.__name__ for one in launches] == ["rows_backward_kernel", "rows_parameters_kernel"]
    tensors[0].data[0, 0, 3, 3] = torch.nan
    assert ours(*tensors).isnan().sum() == 9 * 96


def test_relu_in_the_epilogue_keeps_nan():
    x, weight, bias = operands(16, 16)
    x.data[0, 0, 3, 3] = torch.nan
    assert narrow.convolve(PLAIN, x, weight, bias, None, Ending(activation="relu")).isnan().sum() == 9 * 16


def test_it_has_second_derivatives():
    found, tensors, ending = [], operands(16, 16, (4, 4)), Ending(activation="relu")
    for convolve in (
        lambda *given: narrow.convolve(PLAIN, *given, None, ending),
        lambda *given: eager(PLAIN, *given).relu(),
    ):
        [dx] = torch.autograd.grad(convolve(*tensors).float().square().sum(), tensors[0], create_graph=True)
        found.append(
            torch.cat([one.flatten().float() for one in torch.autograd.grad(dx.float().square().sum(), tensors)])
        )
    assert (found[0] - found[1]).norm() < 0.03 * found[1].norm()


def test_a_frozen_convolution_saves_nothing_for_its_residual():
    with torch.inference_mode():
        x, weight, bias = (one.detach() for one in operands(16, 16))
    residual = channels_last(randn(2, 16, 7, 9, dtype=torch.bfloat16)).requires_grad_()
    out = narrow.convolve(PLAIN, x, weight, bias, residual, Ending())
    assert torch.equal(torch.autograd.grad(out, residual, grad := torch.randn_like(out))[0], grad)


def test_the_residuals_gradient_needs_no_other_operand():
    (x, weight, bias), residual = (
        operands(16, 16),
        channels_last(randn(2, 16, 7, 9, dtype=torch.bfloat16)).requires_grad_(),
    )
    out = narrow.convolve(PLAIN, x, weight, bias, residual, Ending(activation="relu"))
    weight.detach().zero_()
    grad = torch.randn_like(out)
    assert torch.equal(torch.autograd.grad(out, residual, grad, retain_graph=True)[0], grad * (out > 0))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        torch.autograd.grad(out, x, grad)


@pytest.mark.parametrize(
    ("conv", "width", "activation", "offset"),
    [(PLAIN, 16, "silu", 0), (Conv("conv", 2, 1, groups=2), 24, None, 0), (PLAIN, 20, None, 30)],
    ids=str,
)
def test_the_epilogue_takes_batch_norms_statistics(launches, conv, width, activation, offset):
    x, weight, bias = operands(width, width, conv=conv, dtype=torch.float16)
    spec, buffers = ChainSpec(Norm("batch", True), conv, activation=activation, replaces_eager=True), []

    def run(is_ours, x, weight, gain):
        wide = torch.promote_types(x.dtype, torch.float32)
        buffers.append([gain.new_zeros(len(gain), dtype=wide), gain.new_ones(len(gain), dtype=wide)])
        t = Operands(
            x, weight, (bias.detach() + offset).to(x.dtype), gain, None, None, *buffers[-1], momentum=1.0, eps=1e-5
        )
        if is_ours:
            return dispatch.run(spec, t)
        y = eager(conv, x, weight, t.conv_bias)
        return reference.forward(spec._replace(conv=None), t._replace(x=y, conv_weight=None, conv_bias=None)).out

    gain = (randn(len(weight)) / 4 + 1).requires_grad_()
    compare_function(
        *(functools.partial(run, one) for one in (True, False)), [x, weight, gain], launches, scales={2: 64}
    )
    assert [one.kernel.__name__ for one in launches[:2]] == ["narrow_kernel", "forward_kernel"]
    for ours, pytorch, exact in zip(buffers[1], *buffers[-2:], strict=True):
        assert_accurate("statistics", ours.half(), pytorch.half(), exact)


@pytest.mark.parametrize(("inputs", "outputs", "dtype"), [(32, 16, torch.bfloat16), (5, 3, torch.float64)])
def test_upsampling_folds_into_the_convolution(launches, inputs, outputs, dtype):
    def stock(x, weight, bias):
        return eager(PLAIN, F.interpolate(x, scale_factor=2), weight, bias)

    tensors = operands(inputs, outputs, (4, 5), dtype=dtype)
    compare_function(functools.partial(upsampled.convolve, PLAIN), stock, tensors, launches, scales={2: 16})
    assert any(one.kernel.__name__ == "narrow_weight_kernel" for one in launches) == (dtype == torch.bfloat16)


@pytest.mark.parametrize(
    ("conv", "change"),
    [
        (Conv("conv", 1, 2, 2), lambda x, weight: (x, weight)),
        (Conv("conv", (1, 2), 1), lambda x, weight: (x, weight)),
        (PLAIN, lambda x, weight: (x.contiguous(), weight.contiguous())),
        (PLAIN, lambda x, weight: (x.float(), weight.float())),
        (PLAIN, lambda x, weight: (x[:, :, ::2], weight)),
        (PLAIN, lambda x, weight: (x[:0], weight)),
        (PLAIN, lambda x, weight: (x[0], weight)),
    ],
)
def test_other_calls_are_pytorchs(launches, conv, change):
    tensors = change(*operands(16, 16)[:2])
    assert torch.equal(narrow.convolve(conv, *tensors, None), wrappers.convolve(conv, *tensors, None)) and not launches


@pytest.mark.parametrize(
    "change", [lambda x, w, b: (x[:, :8], w, b), lambda x, w, b: (x, w.half(), b), lambda x, w, b: (x, w, b[:3])]
)
def test_bad_calls_raise_pytorchs_error(change):
    with pytest.raises(RuntimeError):
        narrow.convolve(PLAIN, *change(*operands(16, 16)))


@pytest.mark.parametrize("card", ["a100", "rtx"])
def test_on_another_card_it_is_checked_and_then_used(monkeypatch, launches, fresh_plans, card):
    verdicts, verdict = [], check._verdict
    monkeypatch.setenv("NORMFUSE_STAND_IN", card)
    monkeypatch.setattr(check, "_verdict", lambda *given: verdicts.append(verdict(*given)) or verdicts[-1])
    assert compare(launches, PLAIN, operands(32, 32, dtype=torch.float16)) == ALL_PASSES and verdicts == [None]


def test_on_another_card_a_wrong_epilogue_is_declined(monkeypatch, fresh_plans):
    forward = Convolution.forward
    monkeypatch.setenv("NORMFUSE_STAND_IN", "a100")
    monkeypatch.setattr(check, "failures", [])
    monkeypatch.setattr(Convolution, "forward", lambda *given: forward(*given[:5]))
    tensors = operands(16, 16, dtype=torch.float16)
    with pytest.warns(RuntimeWarning, match="after its epilogue"):
        assert narrow.convolve(PLAIN, *tensors, None, Ending(activation="relu")).min() == 0


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("images", "inputs", "outputs", "sides", "size", "conv"),
    [
        (3, 16, 16, (301, 257), 3, PLAIN),
        (2, 32, 32, (33, 47, 40), 3, PLAIN),
        (2, 64, 32, (20, 33, 40), 3, PLAIN),
        (2, 32, 48, (21, 33, 40), 3, Conv("conv", 2, 1)),
        (9, 64, 64, (130, 120), 3, PLAIN),
        (33, 48, 48, (14, 14), 3, Conv("conv", 1, 1, groups=9)),
        (9, 88, 88, (29, 28), 3, Conv("conv", 2, 1, groups=2)),
        (5, 128, 32, (56, 56), 3, PLAIN),
        (5, 4, 64, (225, 224), 7, Conv("conv", 2, 3)),
        (2, 3, 128, (200, 130), 3, PLAIN),
    ],
    ids=str,
)
def test_many_programs_give_the_same_bits_every_time(request, launches, images, inputs, outputs, sides, size, conv):
    tensors = operands(inputs, outputs, sides, size, conv, images=images)
    if inputs == outputs == 64:
        request.getfixturevalue("fused_products")
    assert compare(launches, conv, tensors[:2])
