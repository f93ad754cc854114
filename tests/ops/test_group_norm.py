"""Group and instance norm: the kernels in both layouts and both schedules, and the public functions and modules."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from chain_support import compare
from hypothesis import given
from hypothesis import strategies as st
from support import DEVICE, DTYPES, arranged, arrangements, assert_accurate, assert_values, channels_last, randn, tensor
from torch import nn

import normfuse
from normfuse.ops.activations import ACTIVATIONS
from normfuse.ops.chain import dispatch
from normfuse.ops.chain.norms import Norm
from normfuse.ops.chain.operands import Operands
from normfuse.ops.chain.plan import Plan
from normfuse.ops.chain.spec import ChainSpec
from normfuse.ops.routes.group_norm import tuning
from normfuse.ops.shared.samples import Walk
from normfuse.runtime import backend

LAYOUTS = pytest.mark.parametrize("layout", [arranged, channels_last])


def group(groups, float32_out=False, **others):
    return ChainSpec(Norm("group", True, groups=groups, float32_out=float32_out), keeps_order=True, **others)


def instance(training=True, **others):
    return ChainSpec(Norm("instance", training), keeps_order=True, **others)


def split_schedule(samples, group_width, backward, cores):
    """Three launches, with several ragged splits and blocks."""
    walk = Walk(8, 128, 4, 2, 3 * samples.count * -(-samples.channels // 8))
    return tuning.Schedule(walk, walk._replace(tile=256))


@pytest.fixture(params=["whole", "split"])
def either_schedule(request, monkeypatch, fresh_plans):
    if request.param == "split":
        monkeypatch.setattr(tuning, "choose_schedule", split_schedule)


@LAYOUTS
@pytest.mark.parametrize(("channels", "groups"), [(48, 16), (30, 3), (16, 1)])
def test_no_lane_reads_or_writes_the_next_group(channels, groups, layout, either_schedule, launches):
    x = randn(2, channels, 5, 7) + 3 * randn(channels, 1, 1)
    compare(group(groups, activation="silu", input_bias=True), layout(x), launches)


@LAYOUTS
@pytest.mark.parametrize(
    "spec",
    [
        group(4, residual=True, activation="relu", fork=True),
        group(4, residual=True, activation="prelu", modulated=True, input_bias=True),
        group(2, True, activation="silu", dtype="bfloat16", passes_input=True),
        group(2, True, residual=True, activation="gelu", fork=True, fork_dtype="bfloat16"),
        instance(activation="leaky_relu", input_bias=True),
    ],
    ids=lambda spec: " ".join(spec.stage_names),
)
def test_what_fuse_takes_in(spec, layout, either_schedule, launches):
    x = layout(randn(2, 16, 5, 8, dtype=torch.bfloat16 if spec.norm.float32_out else torch.float32))
    given = {"input_bias": randn(2, 16)} if spec.modulated else {}
    given |= {"residual": layout(randn(2, 16, 5, 8))} if spec.fork_dtype else {}
    compare(spec, x, launches, tracks=spec.norm.kind == "instance", **given)


@given(st.data())
def test_any_shape_strides_and_dtype(launches, data):
    groups, width = data.draw(st.integers(1, 3)), data.draw(st.sampled_from([1, 2, 3, 8, 20]))
    shape = (data.draw(st.integers(1, 3)), groups * width, *data.draw(st.lists(st.integers(2, 6), max_size=3)))
    x = randn(*shape, dtype=data.draw(st.sampled_from(DTYPES)))
    if x.numel() > groups:
        ending = {"activation": data.draw(st.sampled_from([None, *ACTIVATIONS]))}
        spec = instance(**ending) if width == 1 and x.dim() > 2 else group(groups, **ending)
        x, order = arranged(x, *data.draw(arrangements(x.dim()))), data.draw(arrangements(x.dim()))
        affine, frozen = data.draw(st.sampled_from([(True, ()), (False, ()), (True, ["x"]), (True, ["weight"])]))
        compare(spec, x, launches, affine=affine, frozen=frozen, arrange_grad=lambda grad: arranged(grad, *order))


@pytest.mark.gpu
@LAYOUTS
@pytest.mark.parametrize(
    ("shape", "groups", "dtype"),
    [
        ((1, 128, 250, 256), 32, torch.bfloat16),
        ((16, 384, 32, 32), 32, torch.float16),
        ((8, 320, 16, 16), 32, torch.bfloat16),
        ((2, 32, 40, 64, 64), 32, torch.float32),
        ((3, 4100, 257), 1, torch.float32),
        ((70000, 6), 2, torch.float32),
        ((2, 66000, 9), 66000, torch.float32),
    ],
)
def test_the_schedules_of_large_tensors(shape, groups, dtype, layout, launches):
    kind = instance if groups == shape[1] else functools.partial(group, groups)
    compare(kind(activation="relu", residual=True, input_bias=True), layout(randn(*shape, dtype=dtype)), launches)


@pytest.mark.large
def test_offsets_beyond_32_bits():
    x = torch.zeros(33, 1024, 1024, 64, dtype=torch.bfloat16, device=DEVICE).permute(0, 3, 1, 2)
    x[-1, :, 512:] = 2
    out = normfuse.group_norm(x.requires_grad_(), 32, activation="relu")
    assert out[-1, -1, -1, -1] == 1 and out[-1, -1, 0, 0] == 0 and out[0, 0, -1, -1] == 0
    [dx] = torch.autograd.grad(out, x, out.detach())
    assert dx[-1].abs().max() < 1e-3


@LAYOUTS
def test_a_large_mean_does_not_cancel_the_variance(layout, either_schedule, launches):
    compare(group(2, activation=None), layout(randn(2, 8, 90) + 10000), launches)
    assert_values(normfuse.group_norm(tensor([[9999, 10001]] * 2), 1), [-1, 1] * 2, atol=1e-3)


@LAYOUTS
def test_an_overflow_stays_in_its_group(layout, either_schedule):
    x = randn(2, 16, 40, dtype=torch.float16)
    x[1, 5, 7] = torch.inf
    bad = normfuse.group_norm(layout(x), 4).isnan()
    assert bad[1, 4:8].all() and bad.sum() == 4 * 40


@pytest.mark.parametrize(
    "spec", [group(2, activation="prelu", modulated=True, input_bias=True), instance(residual=True, activation="relu")]
)
def test_second_derivatives(spec, launches):
    compare(spec, channels_last(randn(2, 4, 3, 3, dtype=torch.float64)), launches, seconds=True)


def test_results_and_gradients_may_be_slices(either_schedule, launches):
    x, wide = channels_last(randn(2, 16, 5, 7)).requires_grad_(), channels_last(randn(2, 40, 5, 7))
    before, grad = wide.clone(), channels_last(randn(2, 40, 5, 7))[:, 24:]
    out = dispatch.run(group(4, activation="silu"), Operands(x, eps=1e-5, destination=wide[:, 8:24].data))
    expected = F.silu(F.group_norm(x, 4))
    torch.testing.assert_close(wide, torch.cat([before[:, :8], expected, before[:, 24:]], 1))
    torch.testing.assert_close(*(torch.autograd.grad(y, x, grad) for y in (out, expected)))
    assert launches[-1].argument("grad_pitch") == 5


@pytest.mark.parametrize("shape", [(4, 6), (4, 6, 1, 1), (2, 6, 5), (2, 6, 3, 5), (2, 6, 2, 3, 2)])
@pytest.mark.parametrize("groups", [2, 6])
def test_the_output_has_pytorchs_values_in_the_inputs_format(shape, groups, either_backend):
    x, weight = channels_last(randn(*shape)), randn(6)
    out = normfuse.group_norm(x, groups, weight, residual=x, activation="mish")
    expected = [F.mish(F.group_norm(v, groups, weight.to(v.dtype)) + v) for v in (x, x.double())]
    assert_accurate("out", out, *expected)
    assert out.movedim(1, -1).is_contiguous()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_dtypes_under_autocast_are_pytorchs(dtype, either_backend):
    x, weight = randn(2, 8, 6, dtype=dtype), randn(8)
    with torch.autocast(DEVICE, torch.bfloat16):
        torch.testing.assert_close(normfuse.group_norm(x, 2, weight), F.group_norm(x, 2, weight))
        torch.testing.assert_close(normfuse.instance_norm(x, weight=weight), F.instance_norm(x, weight=weight))


@pytest.mark.parametrize(
    ("norm", "wrapper"),
    [
        (nn.GroupNorm(2, 4), normfuse.nn.GroupNormAct),
        (nn.InstanceNorm2d(4, affine=True, track_running_stats=True), normfuse.nn.InstanceNormAct),
    ],
)
def test_modules_follow_their_stock_child_through_training_and_eval(norm, wrapper, either_backend):
    stock = copy.deepcopy(norm).to(DEVICE)
    ours = wrapper(copy.deepcopy(stock), "elu")
    for training in (True, True, False):
        x, residual = channels_last(randn(3, 4, 3, 5) + 2), channels_last(randn(3, 4, 3, 5))
        out = ours.train(training)(x, residual)
        torch.testing.assert_close(out, F.elu(stock.train(training)(x) + residual))
        torch.testing.assert_close(ours.norm.state_dict(), stock.state_dict())
        assert out.stride() == x.stride()


@pytest.mark.parametrize(
    ("shape", "taken"), [((512, 512), False), ((512, 256, 2), False), ((256, 256, 4), True), ((8, 512), True)]
)
def test_by_default_a_large_input_with_few_positions_is_left_to_pytorch(monkeypatch, shape, taken):
    profile = backend.kernel_profile(torch.device(DEVICE, 0) if DEVICE == "cuda" else torch.device(DEVICE))
    monkeypatch.setenv("NORMFUSE_BACKEND", "auto")
    choice = dispatch.chain_op(group(8)).choose(Operands(randn(*shape)), profile)
    assert isinstance(choice, Plan) if taken else "few positions" in choice.reason


def test_an_empty_batch_and_an_unbatched_image():
    weight = randn(4).requires_grad_()
    normfuse.group_norm(randn(0, 4, 3), 2, weight).sum().backward()
    assert weight.grad.tolist() == [0] * 4
    x = randn(4, 3, 5)
    torch.testing.assert_close(normfuse.nn.InstanceNormAct(nn.InstanceNorm2d(4))(x), nn.InstanceNorm2d(4)(x))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x: normfuse.group_norm(x, 3), RuntimeError, "num_groups is 3"),
        (lambda x: normfuse.group_norm(x, 0), RuntimeError, "num_groups is 0"),
        (lambda x: normfuse.group_norm(x, 2.0), TypeError, "num_groups is 2.0"),
        (lambda x: normfuse.group_norm(x[0, 0], 1), RuntimeError, "at least 2 dimensions"),
        (lambda x: normfuse.group_norm(x[:1, :, 0], 4), ValueError, "more than 1 value"),
        (lambda x: normfuse.group_norm(x, 2, randn(3)), RuntimeError, "weight has shape"),
        (lambda x: normfuse.group_norm(x, 2, activation="prelu"), ValueError, "activation is 'prelu'"),
        (lambda x: normfuse.instance_norm(x[..., :1]), ValueError, "more than 1 spatial element"),
        (lambda x: normfuse.instance_norm(x, use_input_stats=False), RuntimeError, "running_mean is None"),
        (lambda x: normfuse.nn.GroupNormAct(nn.BatchNorm1d(4)), TypeError, "must be a GroupNorm"),
        (lambda x: normfuse.nn.InstanceNormAct(nn.GroupNorm(2, 4)), TypeError, "must be an instance norm"),
    ],
)
def test_bad_input_never_reaches_a_kernel(call, error, words, launches):
    with pytest.raises(error, match=words):
        call(randn(2, 4, 5))
    assert not launches
