"""The conversion kernel and the weights' kernel. They only move and round, so they must match PyTorch bit for bit."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from support import DEVICE, DTYPES, arranged, channels_last, randn

from normfuse.ops.chain.spec import Conv
from normfuse.ops.layout import wrappers
from normfuse.ops.layout.convert.convert import convert
from normfuse.ops.layout.form import strides_of
from normfuse.ops.layout.weights import weights

# Both round float64 to half precision by way of float32, but need not.
CASTS = st.tuples(st.sampled_from(DTYPES[:3]), st.sampled_from(DTYPES[:3])) | st.just((torch.float64, torch.float64))


def resized(x, channels):
    return F.pad(x, (0, 0) * (x.dim() - 2) + (0, channels - x.shape[1]))


@given(
    st.integers(1, 3), st.sampled_from([2, 3, 8, 21, 48, 72]), st.lists(st.integers(2, 9), min_size=1, max_size=3),
    st.booleans(), st.booleans(), CASTS, st.sampled_from([0, 0, 5, -1]), st.sampled_from([0, 0, 1, 8]),
)  # fmt: skip
@settings(max_examples=60)
def test_a_conversion_and_its_gradient_are_exact(launches, images, channels, sizes, was, becomes, dtypes, added, skip):
    whole = randn(images, channels + skip, *sizes, dtype=dtypes[0])
    x = (channels_last(whole) if was else whole)[:, skip:].requires_grad_()
    launches.clear()
    out = convert(x, becomes, dtypes[1], channels + added)
    grad = randn(*out.shape, dtype=out.dtype)
    [dx] = torch.autograd.grad(out, x, channels_last(grad) if becomes else grad)
    assert [launch.kernel.__name__ for launch in launches] == ["convert_kernel"] * 2
    assert torch.equal(out, resized(x.double(), channels + added).to(dtypes[1]))
    assert torch.equal(dx, resized(grad.double(), channels).to(dtypes[0]))
    assert (out.stride(), dx.stride()) == (strides_of(out.shape, becomes), strides_of(x.shape, was))


@pytest.mark.parametrize("arrange", [lambda x: x[..., ::2], lambda x: x[:, :1].expand_as(x), lambda x: x[:0]])
def test_any_other_tensor_is_converted_too(arrange):
    x = arrange(randn(2, 3, 4, 6))
    assert torch.equal(convert(x, True, torch.float16, 8), resized(x, 8).half())


def test_both_have_second_and_batched_derivatives():
    def function(x, weight):
        [prepared] = weights.attach(weights.prepare((((torch.float64, True),),), weight), 0, weight)
        return convert(x, True, torch.float64, 4)[:, :3] * prepared

    inputs = [randn(2, 3, 2, 1, dtype=torch.float64).requires_grad_() for _ in range(2)]
    assert torch.autograd.gradcheck(function, inputs, check_batched_grad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


def round_trip(tensors, forms, cut):
    groups = tuple(filter(None, (tuple(forms[:cut]), tuple(forms[cut:]))))
    prepared, rest = weights.prepare(groups, *tensors), iter(tensors)
    outputs = [
        out
        for number, group in enumerate(groups)
        for out in weights.attach(prepared, number, *itertools.islice(rest, len(group)))
    ]
    for tensor, (dtype, last), out in zip(tensors, forms, outputs, strict=True):
        assert torch.equal(out, tensor.double().to(dtype)) and out.requires_grad == tensor.requires_grad
        assert out.stride() == (strides_of(out.shape, True) if last else tensor.stride())
    pairs = [(tensor, out) for tensor, out in zip(tensors, outputs, strict=True) if tensor.requires_grad]
    grads = [randn(*out.shape, dtype=out.dtype) for _, out in pairs]
    found = torch.autograd.grad([out for _, out in pairs], [tensor for tensor, _ in pairs], grads)
    for (tensor, _), grad, ours in zip(pairs, grads, found, strict=True):
        assert torch.equal(ours, grad.double().to(tensor.dtype)) and ours.stride() == tensor.stride()


@given(st.lists(st.lists(st.integers(1, 9), min_size=1, max_size=5), min_size=1, max_size=6), CASTS, st.data())
def test_weights_and_their_gradients_are_exact(shapes, dtypes, data):
    tensors, forms = [], []
    for shape in shapes:
        order = data.draw(st.none() | st.permutations(range(len(shape))))
        tensor = arranged(randn(*shape, dtype=dtypes[0]), order, offset=data.draw(st.sampled_from([0, 0, 1])))
        tensors.append(tensor.requires_grad_(not tensors or data.draw(st.booleans())))
        forms.append((dtypes[1], len(shape) > 2 and data.draw(st.booleans())))
    round_trip(tensors, forms, data.draw(st.integers(0, 3)))


@pytest.mark.parametrize(("count", "expected"), [(5, 3), (20, 3), (121, 4)])
def test_all_weights_take_one_launch_and_each_group_one_back(launches, count, expected):
    tensors = [randn(300 if index == 1 else 3, 2 + index % 7, 3, 3).requires_grad_() for index in range(count)]
    for _ in range(1 + (DEVICE == "cuda")):  # The second call takes the direct launcher.
        launches.clear()
        round_trip(tensors, [(torch.bfloat16, True)] * count, 2)
        assert [launch.kernel.__name__ for launch in launches] == ["copy_kernel"] * expected


def test_a_weight_that_gets_no_gradient_keeps_none():
    tensors = [randn(2, 3, 2, 2).requires_grad_() for _ in range(3)]
    outputs = weights.attach(weights.prepare((((torch.float16, True),) * 3,), *tensors), 0, *tensors)
    outputs[1].sum().backward()
    assert tensors[0].grad is None and tensors[2].grad is None and tensors[1].grad.eq(1).all()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("conv1d", {"stride": 2, "padding": (1,), "dilation": [2]}),
        ("conv1d", {"padding": "same", "groups": 2}),
        ("conv_transpose1d", {"stride": 3, "padding": 1, "output_padding": 2, "dilation": 2}),
    ],
)
def test_a_signal_is_convolved_as_an_image_of_one_line(name, options):
    x, weight, bias = randn(2, 4, 9), randn(4, 4 // options.get("groups", 1), 3), randn(4)
    out = wrappers.convolve(Conv(name[:-2], channels_last=True, **options), channels_last(x), weight, bias)
    torch.testing.assert_close(out, getattr(F, name)(x, weight, bias, **options))
    assert out.stride(1) == 1


@pytest.mark.large
def test_a_conversion_reaches_past_32_bit_offsets(launches):
    x = torch.zeros(2**11 + 1, 64, 128, 128, dtype=torch.bfloat16, device=DEVICE)
    x[-1] = randn(64, 128, 128)
    assert torch.equal(convert(x, True, torch.bfloat16)[-2:], x[-2:]) and launches
