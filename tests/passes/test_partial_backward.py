"""A backward pass for some gradients only, after a write to what other stages of a chain saved."""

import pytest
import torch
import torch.nn.functional as F
from fuse_support import assert_same_step, pair
from replay_support import both_ways
from support import randn
from torch import nn

from normfuse.ops.chain import dispatch, partial, reference
from normfuse.ops.chain.norms import Norm
from normfuse.ops.chain.operands import Operands
from normfuse.ops.chain.spec import ChainSpec, Conv

RAISES = "modified by an inplace operation"
BATCH, GROUP, LAYER = Norm("batch", True), Norm("group", True, groups=2), Norm("layer", True)


@pytest.fixture
def served(monkeypatch):
    """The plan of each chain that did without some of its saved tensors."""
    seen, original = [], partial.backward
    monkeypatch.setattr(partial, "backward", lambda plan, *rest: seen.append(plan) or original(plan, *rest))
    return seen


def gradients(out, inputs, **options):
    """None if the pass raises for a write."""
    try:
        return torch.autograd.grad(out.sin().sum(), inputs, retain_graph=True, **options)
    except RuntimeError as error:
        if RAISES not in str(error):
            raise
        return None


def operands(spec):
    torch.manual_seed(0)
    dtype, sizes = torch.float32 if spec.conv else torch.float64, (2, 16, 4, 4)
    shapes = {"x": sizes, "weight": (16,), "bias": (16,)}
    if spec.conv:
        shapes["conv_weight"] = (16, 16, 1, 1) if spec.conv.groups == 1 else (16, 1, 3, 3)
    if spec.residual:
        shapes["residual"] = sizes
    if spec.activation == "prelu":
        shapes["slopes"] = (16,)
    if spec.stream:
        shapes |= {"x": (2, 8, 16), "stream": (2, 8, 16), "branch_scale": (16,)}
    if spec.norm.kind == "no":
        del shapes["weight"], shapes["bias"]
    values = {name: randn(*shape, dtype=dtype) for name, shape in shapes.items()}
    if spec.conv:  # A route that is forced multiplies float32 as TF32, which holds these exactly.
        values |= {name: values[name].bfloat16().float() for name in ("x", "conv_weight")}
    # On a GPU, eager's group norm would save a copy of a channels-last input.
    for name in {"x", "residual"} & values.keys() if not (spec.stream or spec.norm is GROUP) else ():
        values[name] = values[name].contiguous(memory_format=torch.channels_last)
    return {name: value.requires_grad_() for name, value in values.items()}


def compare(spec, served, unserved=lambda written, asked: False):
    """Each write with each gradient. It raises where eager does, and elsewhere only if `unserved`."""
    names = list(operands(spec))
    for written in [name for name in names if name not in ("residual", "stream", "bias")]:
        runs = []
        for run in (dispatch.chain_op(spec).run, lambda t: reference.forward(spec, t)):
            given = operands(spec)
            runs.append((run(Operands(**given, eps=1e-5, slope=0.1)).out, given))
            given[written].detach().mul_(-2)
        # A later pass over the same graph must still raise.
        for asked in sorted(names, key=lambda name: name not in ("residual", "stream")):
            found, expected = (gradients(out, given[asked]) for out, given in runs)
            if expected is None or not unserved(written, asked):
                torch.testing.assert_close(found, expected, msg=lambda text, case=(written, asked): f"{case}: {text}",
                    **({"rtol": 1e-4, "atol": 1e-4} if spec.conv else {}))  # fmt: skip
            else:
                assert found is None, (written, asked)
    assert served


@pytest.mark.parametrize("activation", [None, "relu", "leaky_relu"])
@pytest.mark.parametrize("norm", [BATCH, GROUP])
def test_a_residuals_gradient_needs_nothing_of_the_norm(norm, activation, served):
    compare(ChainSpec(norm, residual=True, activation=activation), served)


@pytest.mark.parametrize("activation", ["silu", "prelu"])
def test_a_smooth_activation_needs_the_norms_input_but_not_its_weight(activation, served):
    compare(ChainSpec(BATCH, residual=True, activation=activation), served, lambda written, asked: written == "x")


@pytest.mark.parametrize("activation", ["relu", "silu"])
@pytest.mark.parametrize("route", ["epilogue", "small_batch", "depthwise"])
def test_later_stages_need_nothing_of_a_convolution_whose_result_is_kept(route, activation, force_route, served):
    conv = Conv("conv", padding=1, groups=16) if route == "depthwise" else Conv("conv")
    force_route("gram" if route == "depthwise" else route)
    # In its own dtype, the epilogue saves a view of the convolution's weight, which autograd will not unpack.
    needed = "conv_weight" if route == "epilogue" else (route, activation) == ("small_batch", "silu") and "weight"
    spec = ChainSpec(BATCH, conv, residual=True, activation=activation)
    compare(spec, served, lambda written, asked: written == needed)
    assert all(plan.spec.conv for plan in served)


@pytest.mark.parametrize("activation", ["relu", "silu"])
def test_a_convolution_whose_result_is_not_kept_is_needed_to_normalize_again(activation, force_route, served):
    force_route("gram")
    spec = ChainSpec(BATCH, Conv("conv"), residual=True, activation=activation)
    compare(spec, served, lambda written, asked: written != "weight" and (asked, activation) != ("residual", "relu"))


@pytest.mark.parametrize("norm", [LAYER, Norm("no", True)])
def test_a_streams_gradient_needs_nothing_of_the_branch(norm, served):
    compare(ChainSpec(norm, stream="left", branch_scale=True, returns_sum=norm is LAYER), served)


class Net(nn.Module):
    def __init__(self, wiring):
        super().__init__()
        self.wiring, self.conv, self.side = wiring, nn.Conv2d(4, 4, 3, padding=1), nn.Conv2d(4, 4, 3, padding=1)
        self.bn, self.group, self.layer = nn.BatchNorm2d(4), nn.GroupNorm(2, 4), nn.LayerNorm(4)
        self.shift = nn.Parameter(torch.randn(3, 4, 1, 1))

    def forward(self, x):
        return self.wiring(self, x)


def block(m, x):
    return F.relu(m.bn(x) + m.shift * x.sin())


def unit(m, x):
    return F.relu(m.bn(m.conv(x)) + m.side(x))


def shifted(m, x):
    return m.group(x) + m.shift


def shifted_rows(m, x):
    return m.layer(x) + m.shift.view(3, 1, 1, 4)


@pytest.mark.parametrize(
    ("wiring", "written", "asked"),
    [
        (block, "bn.weight", "shift"),
        (unit, "bn.weight", "side.weight"),
        (shifted, "x", "shift"),
        (shifted_rows, "x", "shift"),
        (shifted_rows, "layer.weight", "shift"),
    ],
)
def test_a_fused_model_serves_and_refuses_the_passes_that_eager_does(wiring, written, asked, served):
    results = []
    for model in pair(Net(wiring)):
        torch.manual_seed(0)
        named = {"x": randn(3, 4, 4, 4, dtype=torch.float64), **dict(model.named_parameters())}
        out = model(named["x"])
        named[written].detach().mul_(2)
        [first] = gradients(out, named[asked], create_graph=True)
        biases = [named[f"{name}.bias"] for name in ("bn", "group", "layer")]
        assert gradients(out, biases, allow_unused=True) is None
        out.sin().sum().backward(inputs=[named[asked]], retain_graph=True)
        out.sum().backward(inputs=[out], retain_graph=True)
        results.append((first, gradients(first, named[asked]), named[asked].grad.clone()))
        with pytest.raises(RuntimeError, match=RAISES):
            out.sum().backward()
    torch.testing.assert_close(*results)
    assert served


@both_ways
@pytest.mark.parametrize("activation", [F.relu, F.silu])
def test_a_call_that_follows_a_template_serves_them_too(activation, replays, served):
    models, results = pair(Net(lambda m, x: activation(m.bn(m.conv(F.relu(m.group(x)))) + m.side(x)).sin())), []
    x = randn(3, 4, 4, 4, dtype=torch.float64)
    for _ in range(2):
        assert_same_step(*models, x)
    replays.clear()
    for model in models:
        out = model(x.clone().requires_grad_() * 1)
        model.bn.weight.detach().mul_(2)
        results.append(gradients(out, model.side.weight))
        assert gradients(out, model.bn.bias) is None
    torch.testing.assert_close(*results)
    assert replays and served
