"""Inside a region `fuse` chooses strides, dtypes and channel counts. None of that may show."""

import os

import pytest
import torch
import torch.nn.functional as F
from fuse_support import Model
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from layout_support import CHANNELS, STEPS, Program, assert_nothing_shows, observe, pair
from support import DEVICE, assert_accurate, randn
from torch import nn

import normfuse
from normfuse.graph.ir import conv
from normfuse.graph.passes.layout import rules
from normfuse.graph.passes.layout import weights as weights_pass
from normfuse.ops.conv.convolve import convolve
from normfuse.ops.conv.grouped import grouped
from normfuse.ops.conv.narrow import tuning as narrow_tuning
from normfuse.ops.layout import wrappers
from normfuse.ops.layout.convert.convert import convert
from normfuse.ops.layout.weights import weights
from normfuse.runtime.compat import dynamo

EXAMPLES = int(os.environ.get("NORMFUSE_LAYOUT_EXAMPLES", 30))
SIZES = {1: (6,), 2: (4, 6), 3: (4, 4, 4)}


def images(dims=2, dtype=torch.float64, count=2):
    return randn(count, CHANNELS, *SIZES[dims], dtype=dtype)


def calls(traces, target):
    return [node for module in traces for node in module.graph.nodes if node.target is target]


def moved(traces):
    return sum(rules.MOVED in node.meta for module in traces for node in module.graph.nodes)


def names(*steps):
    return [(name, 1) for name in steps]


def convolved_shapes(model, x):
    model(x)
    with torch.profiler.profile(record_shapes=True, activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        model(x)
    return [event.input_shapes[:2] for event in profile.events() if event.name == "aten::convolution"]


STEP = st.tuples(st.sampled_from(list(STEPS)) | st.sampled_from(list(STEPS)[:8]), st.integers(0, 3))


@given(st.sampled_from([2, 1, 3]), st.lists(STEP, min_size=3, max_size=8), st.lists(st.integers(1, 9), max_size=2))
@settings(max_examples=EXAMPLES, derandomize=EXAMPLES < 100)
def test_nothing_shows_in_a_random_module(dims, steps, outputs):
    model, x = Program(dims, [("block", 0), *steps], outputs), images(dims)
    try:
        observe(pair(Program(dims, [("block", 0), *steps], outputs), x.dtype)[1], x)
    except RuntimeError:  # It overwrites what backward needs, or views what cannot be viewed.
        assume(False)
    assert_nothing_shows(model, x)


@pytest.mark.parametrize("dims", [1, 2, 3])
def test_a_plain_network_is_converted_once_each_way(traces, dims):
    steps = names("block", "pointwise block", "transposed", "gate")
    ours, expected = assert_nothing_shows(Program(dims, steps), images(dims))
    assert moved(traces) == 3 and [node.args[1] for node in calls(traces, convert)] == [True, False]
    assert {name: g.stride() for name, g in ours["hooks"].items()} == {
        n: g.stride() for n, g in expected["hooks"].items()
    }


@pytest.mark.parametrize("part", range(4))
def test_every_step_works_between_moved_convolutions(traces, part):
    steps = [
        (step, 0) for name in list(STEPS)[8:][part::4] if name != "channels inside" for step in ("two convs", name)
    ]
    model = Program(2, [*steps, ("block", 0)], outputs=range(1, len(steps), 3))
    assert_nothing_shows(model, images())
    assert moved(traces) >= len(steps) and "fused" in normfuse.status(model)


@pytest.mark.parametrize("dims", [1, 2, 3])
def test_the_librarys_channels_last_kernels_agree_with_its_others(dims):
    """In float32, because cuDNN has no channels-last in float64."""
    steps = names("transposed", "down and up", "conv", "average", "conv", "gate", "chunks", "pad", "narrow and wide")
    assert_nothing_shows(Program(dims, steps, outputs=[4]), images(dims, torch.float32), tolerance=2e-4)


def test_a_pointwise_conv1d_takes_the_fused_products(force_route, launches):
    force_route("small_batch")
    model = nn.Sequential(*[layer for _ in range(2) for layer in (nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4), nn.ReLU())])
    assert_nothing_shows(model, images(1, torch.float32), tolerance=2e-4)
    assert [launch.kernel.__name__ for launch in launches].count("small_batch_forward_kernel") == 2 * 2


@pytest.mark.parametrize(
    ("wiring", "expected"),
    [
        (lambda m, x: m.conv(m.bn(x)), 0),
        (lambda m, x: m.bn(m.conv(x.contiguous(memory_format=torch.channels_last))), 0),
        (lambda m, x: m.bn(F.conv2d(m.conv(x), m.conv2.weight[:, :2], groups=2)), 0),
        (lambda m, x: m.bn(x) * m.conv2(m.conv(x.mean((2, 3), keepdim=True)).relu()), 0),
        (lambda m, x: m.conv2(m.conv(m.bn(x))), 2),
    ],
)
def test_a_convolution_moves_only_where_that_pays(traces, wiring, expected):
    assert_nothing_shows(Model(wiring), images())
    assert moved(traces) == expected


@pytest.mark.parametrize(("kind", "expected"), [("Conv2d", 2), ("Conv3d", 0), ("ConvTranspose2d", 0)])
def test_depthwise_convolutions_move_only_where_cudnn_has_kernels_for_that(traces, kind, expected):
    model = nn.Sequential(*[getattr(nn, kind)(CHANNELS, CHANNELS, 3, padding=1, groups=CHANNELS) for _ in range(2)])
    assert_nothing_shows(model, images(int(kind[-2])))
    assert traces and moved(traces) == expected


@pytest.mark.parametrize(
    ("side", "dilation", "dtype", "expected"),
    [
        (3, 2, torch.bfloat16, 0),
        (3, (1, 2), torch.float32, 0),
        (11, 1, torch.bfloat16, 2),
        (13, 1, torch.bfloat16, 0),
        (7, 1, torch.float32, 2),
        (9, 1, torch.float32, 0),
    ],
)
def test_dilated_and_large_depthwise_filters_keep_their_layout(traces, side, dilation, dtype, expected):
    layers = [nn.Conv2d(CHANNELS, CHANNELS, side, 1, "same", dilation, CHANNELS) for _ in range(2)]
    model, stock = pair(nn.Sequential(*layers), dtype)
    x = images(dtype=dtype)
    # cuDNN's kernels for the two layouts round differently.
    assert_accurate("out", model(x).detach(), stock(x).detach(), stock.double()(x.double()).detach())
    assert traces and moved(traces) == expected


def test_so_does_one_on_two_by_two_pixels(traces):
    model, stock = pair(nn.Sequential(*[nn.Conv2d(4, 4, 5, 1, 2, groups=4) for _ in range(2)]), torch.float32)
    x = randn(3, 4, 2, 2, dtype=torch.float32)
    torch.testing.assert_close(model(x), stock(x))
    assert traces and not moved(traces)


def test_logits_are_converted_back_before_they_are_upsampled(traces):
    assert_nothing_shows(Model(lambda m, x: F.interpolate(m.bn(m.conv(x)), (8, 9), mode="bilinear")), images())
    assert [user.target for user in calls(traces, convert)[-1].users] == [F.interpolate]


@pytest.mark.parametrize("kind", ["Conv1d", "Conv2d", "ConvTranspose2d", "Conv3d", "ConvTranspose3d"])
def test_padded_channels_do_not_show(monkeypatch, kind):
    monkeypatch.setattr(rules, "padded_channels", lambda conv, *_: tuple(-(-n // 4) * 4 for n in rules.channels(conv)))
    conv, norm = getattr(nn, kind), getattr(nn, "BatchNorm" + kind[-2:])
    model = nn.Sequential(conv(3, 5, 2), norm(5), nn.ReLU(), conv(5, 4, 1), nn.Tanh(), conv(4, 7, 1))
    x = randn(2, 3, *SIZES[int(kind[-2])], dtype=torch.float64)
    assert_nothing_shows(model, x)
    found = convolved_shapes(model, x)
    assert len(found) == 3 and all(count % 4 == 0 for input, weight in found for count in (input[1], *weight[:2]))


@pytest.mark.parametrize(
    ("dims", "dtype", "expected"),
    [
        (2, torch.bfloat16, [[18, 8], [24, 24], [20, 24], [8, 20]]),
        (3, torch.bfloat16, [[18, 3], [24, 24], [20, 19], [5, 20]]),
        (2, torch.float32, [[18, 3], [19, 18], [20, 19], [5, 20]]),
    ],
)
def test_channels_are_padded_where_that_is_free_or_worth_a_pass(monkeypatch, dims, dtype, expected):
    monkeypatch.setattr(narrow_tuning, "beats_library", lambda *_: False)
    conv, sizes = getattr(nn, f"Conv{dims}d"), [(3, 18, 3), (18, 19, 3), (19, 20, 1), (20, 5, 3)]
    first, *others = (conv(*three, padding="same") for three in sizes)
    model = pair(nn.Sequential(first, getattr(nn, f"BatchNorm{dims}d")(18), *others), dtype)[0]
    assert [weight[:2] for _, weight in convolved_shapes(model, randn(2, 3, *SIZES[dims], dtype=dtype))] == expected


def joined(m, x):
    y = m.bn(m.conv(x))
    up = F.interpolate(F.max_pool2d(y, 2), scale_factor=2.0)
    return torch.cat([up[:, :2], x[:, 2:].exp()], 1)


@pytest.mark.parametrize(
    ("wiring", "dtype"),
    [
        (lambda m, x: m.conv2(joined(m, x)), torch.bfloat16),
        (lambda m, x: m.conv2(y := joined(m, x)) + m.conv(y), torch.bfloat16),
        (lambda m, x: m.conv2(y := joined(m, x)) + y, torch.float32),
        (lambda m, x: (m.conv2(y := joined(m, x)), y), torch.float32),
    ],
)
def test_a_value_is_stored_in_half_only_if_every_user_would_cast_it(traces, wiring, dtype):
    assert_same_under_autocast(Model(wiring), images(dtype=torch.float32))
    assert [node.meta["example_value"].dtype for node in calls(traces, torch.cat)] == [dtype]


@pytest.mark.gpu
@pytest.mark.parametrize(("mode", "expected"), [("nearest", 1), ("bilinear", 0)])
def test_only_nearest_upsampling_runs_in_half(traces, mode, expected):
    model = Model(lambda m, x: m.conv2(F.interpolate(m.bn(m.conv(x)), scale_factor=2.0, mode=mode)))
    assert_same_under_autocast(model, images(dtype=torch.float32))
    assert len(calls(traces, wrappers.repeat_pixels)) == expected


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "area"])
def test_upsampling_under_autocast_has_eagers_dtype(mode):
    def wiring(m, x):
        y = F.interpolate(m.bn(m.conv(x)), (8, 12), mode=mode)
        return y, m.conv2(y).to(y.dtype)

    assert_same_under_autocast(Model(wiring), images(dtype=torch.float32))


@pytest.mark.parametrize(("mode", "dtype"), [("nearest", torch.float32), ("area", torch.float16)])
def test_a_trace_knows_that_cudas_autocast_upsamples_in_float32(mode, dtype):
    torch.set_autocast_enabled("cuda", True)  # Unlike `torch.autocast`, this needs no GPU.
    try:
        with torch._subclasses.FakeTensorMode(), torch._dispatch.python.enable_python_dispatcher():
            x = torch.empty(2, 3, 4, 4, dtype=torch.float16, device="cuda")
            assert dynamo.interpolated_dtype(x, (8, 8), mode=mode) == dtype
    finally:
        torch.set_autocast_enabled("cuda", False)


def assert_same_under_autocast(model, x):
    """The same forms, and values within a few roundings."""
    fused, stock = pair(model, torch.float32)
    (ours, our_forms), (expected, forms) = observe(fused, x, torch.bfloat16), observe(stock, x, torch.bfloat16)
    assert our_forms == forms
    pairs = [(ours["hooks"][name], expected["hooks"][name]) for name in ("conv.weight", "conv2.weight", "input")]
    for mine, theirs in (*pairs, *zip(ours["outputs"], expected["outputs"], strict=True)):
        assert mine.dtype == theirs.dtype and (mine - theirs).norm() <= 4 * 2**-7 * theirs.norm()


def deep(count=4):
    return nn.Sequential(
        *[layer for _ in range(count) for layer in (nn.Conv2d(4, 4, 3, 1, 1, bias=False), nn.BatchNorm2d(4))]
    )


def test_gradients_leave_in_groups_while_backward_runs(monkeypatch, launches):
    monkeypatch.setattr(weights_pass, "GROUPS", 2)
    monkeypatch.setattr(weights_pass, "SMALLEST_GROUP", 1)
    model, order = pair(deep(), torch.float32)[0], []
    observe(model, images(dtype=torch.float32), torch.bfloat16)
    launches.clear()
    for index, layer in enumerate(model):
        layer.weight.register_hook(lambda grad, index=index: order.append(index))
    observe(model, images(dtype=torch.float32), torch.bfloat16)
    assert [launch.kernel.__name__ for launch in launches].count("copy_kernel") == 1 + 2
    assert max(order.index(4), order.index(6)) < order.index(3)


@pytest.mark.parametrize("last", [lambda y, other: y, torch.Tensor.type_as, lambda y, other: y.expand_as(other)])
def test_backward_from_one_output_does_not_visit_the_others_weights(last):
    model = Model(lambda m, x: (last(m.bn(m.conv(x)), other := m.bn2(m.conv2(x))), other))
    model, visited = pair(model, torch.float64)[0], []
    observe(model, images())
    model.zero_grad()
    model.conv2.weight.register_hook(visited.append)
    model(images())[0].sum().backward()
    assert not visited and model.conv2.weight.grad is None and model.conv.weight.grad is not None


def test_partial_backward_passes_visit_only_what_they_ask_for():
    def adversarial_steps(model, x):
        first, second = list(model[:2].parameters()), list(model[2:].parameters())
        for _ in range(3):
            loss = model(x).sin().sum()
            (-loss).backward(inputs=first, retain_graph=True)
            torch.optim.SGD(first, 0.01).step()
            loss.backward(inputs=second)
        return [parameter.grad for parameter in model.parameters()]

    x = images()
    torch.testing.assert_close(*[adversarial_steps(model, x) for model in pair(deep(3), torch.float64)])


def test_many_gradients_add_up_in_float32():
    def wiring(m, x):
        weight, out = m.conv.weight * 1.0, m.bn(x)
        for _ in range(24):
            out = out + F.conv2d(x, weight).float()
        return out

    x = images(dtype=torch.float32)
    found = [observe(model, x, torch.bfloat16)[0]["hooks"] for model in pair(Model(wiring), torch.float32)]
    torch.testing.assert_close(*[(hooks["conv.weight"], hooks["input"]) for hooks in found], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "wiring",
    [
        lambda m, x: m.conv2(F.conv2d(m.bn(m.conv(x) + 5), m.conv2.weight, m.bn.running_mean)),
        lambda m, x: m.conv2(F.conv2d(m.bn(m.conv(x)), m.wide[:4, :4], padding=1)),
    ],
    ids=["a running mean", "a slice of a channels-last weight"],
)
def test_unusual_operands_are_cast_as_in_eager(wiring):
    model = Model(wiring)
    model.wide = nn.Parameter(torch.randn(6, 6, 3, 3).to(memory_format=torch.channels_last))
    assert_same_under_autocast(model, images(dtype=torch.float32))


def test_a_concatenation_into_a_buffer_writes_it():
    model = Model(lambda m, x: m.conv(torch.cat(m.bn(x).chunk(2, 1)[::-1], 1, out=m.joined)))
    model.joined, x = nn.Buffer(torch.zeros(2, CHANNELS, *SIZES[2])), images(dtype=torch.float32)
    fused, stock = pair(model, torch.float32)
    with torch.no_grad(), torch.autocast(x.device.type, torch.bfloat16):
        fused(x), stock(x)
    torch.testing.assert_close(fused.joined, stock.joined)


def test_an_expanded_output_gets_its_gradient_in_eagers_strides():
    def wiring(m, x):
        y = m.bn(m.conv(x))
        return m.conv2(y * (mean := y.mean((2, 3), True).expand_as(y))), mean

    out, mean = pair(Model(wiring), torch.float64)[0](images())
    assert torch.autograd.grad(out.sin().sum(), mean)[0].is_contiguous()


def test_a_weight_is_read_after_forward_has_written_to_it(traces):
    def wiring(m, x):
        y = m.bn(m.conv(x))
        m.conv2.weight.detach().clamp_(-0.1, 0.1)
        return m.bn2(m.conv2(y))

    assert_nothing_shows(Model(wiring), images())
    assert len(calls(traces, weights.prepare)) == 2


def test_a_hook_sees_and_changes_eagers_tensors():
    def gradient_of_activation(model, x):
        kept = []
        model[1].register_forward_hook(lambda module, args, out: kept.append(out))
        model[3].register_forward_hook(lambda module, args, out: out.view(-1).mul_(2).view_as(out))
        [grad] = torch.autograd.grad(model(x).sin().sum(), kept)
        return kept[0], grad, kept[0].stride(), grad.stride()

    x = images()
    torch.testing.assert_close(*[gradient_of_activation(model, x) for model in pair(deep(3), torch.float64)])


def test_sizes_may_vary_without_new_traces(traces):
    fused, stock = pair(Program(2, names("block", "chunks", "down and up", "pointwise block", "gate")), torch.float64)
    for shape in ((2, 4, 4, 6), (3, 4, 6, 8), (4, 4, 8, 4), (5, 4, 4, 4)):
        x = randn(*shape, dtype=torch.float64)
        (ours, our_forms), (expected, forms) = observe(fused, x), observe(stock, x)
        torch.testing.assert_close(ours, expected)
        assert our_forms == forms
    assert len(traces) == 2 and moved(traces) == 4


def test_safetensors_saves_a_trained_model_and_its_gradients():
    safetensors = pytest.importorskip("safetensors.torch")
    model = pair(deep(), torch.float32)[0]
    gradients = observe(model, images(dtype=torch.float32), torch.bfloat16)[0]["gradients"]
    for tensors in (model.state_dict(), gradients):
        torch.testing.assert_close(safetensors.load(safetensors.save(tensors)), dict(tensors), check_device=False)


@pytest.mark.parametrize(
    ("head", "conversions"),
    [
        (lambda y: y.view(len(y), -1, 2, *y.shape[2:]).permute(0, 3, 4, 1, 2).reshape(len(y), -1, 2), 1),
        (lambda y: y.permute(0, 2, 3, 1).contiguous().mul_(2), 1),
        (lambda y: y.permute(0, 2, 3, 1).reshape(len(y), -1, 4), 2),  # In eager this one is a view.
        (lambda y: y.permute(0, 3, 2, 1).contiguous(), 2),
        (lambda y: (y.permute(0, 2, 3, 1).contiguous().mul_(2), y), 2),
    ],
)
def test_a_detectors_head_flattens_channels_last_with_no_copy(traces, head, conversions):
    assert_nothing_shows(Model(lambda m, x: head(m.conv2(m.conv(x).relu()))), images())
    assert len(calls(traces, convert)) == conversions


def test_groups_of_awkward_widths_are_widened(monkeypatch, traces):
    monkeypatch.setattr(grouped, "suits", lambda width, *_: width == 3)
    model = nn.Sequential(
        nn.Conv2d(4, 6, 1), nn.BatchNorm2d(6), nn.Conv2d(6, 6, (3, 2), (2, 1), 1, groups=2), nn.ReLU(inplace=True)
    )
    # In float64, cuDNN's results are never channels-last.
    dtype, tolerance = (torch.float32, 1e-4) if DEVICE == "cuda" else (torch.float64, 1e-8)
    assert_nothing_shows(model, images(dtype=dtype), tolerance)
    assert "grouped" in [conv.read(node).method for node in calls(traces, convolve)]
    assert convolved_shapes(model, images(dtype=dtype))[-1][1][:2] == [8, 4]
