"""The fused products' edge cases, their modules, and `fuse`'s use of them."""

import copy

import pytest
import torch
import torch.nn.functional as F
from product_support import KERNELS, arguments, branch, stock, weights
from support import DEVICE, assert_accurate, assert_values, channels_last, placed_alike, randn
from torch import nn
from torchvision.models.resnet import Bottleneck

import normfuse
from normfuse.nn import BatchNormAct, ConvBatchNorm, LinearBatchNorm, ResidualUnit
from normfuse.ops.chain import dispatch
from normfuse.ops.chain.norms import Norm
from normfuse.ops.chain.operands import Operands
from normfuse.ops.chain.plan import Plan
from normfuse.ops.chain.spec import ChainSpec, Conv

BF16 = torch.bfloat16


def test_float32_is_not_silently_tf32(either_backend):
    x, ones = torch.full((16, 16), 1024.5, device=DEVICE), torch.ones(16, device=DEVICE)
    assert_values(normfuse.linear_batch_norm(x, torch.diag(ones), None, 1024 * ones, ones), [0.499997] * 256)


def test_an_empty_batch_changes_nothing():
    module = LinearBatchNorm(nn.Linear(4, 3), nn.BatchNorm1d(3), "relu").to(DEVICE)
    module(randn(0, 4)).sum().backward()
    assert not any(parameter.grad.any() for parameter in module.parameters())
    assert_values(module.bn.running_var, [1, 1, 1])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": (4, 7)}, RuntimeError, r"input has shape \(4, 7\), but needs 2 dimensions and 8 channels"),
        ({"x": (1, 8)}, ValueError, "more than 1 value per channel"),
        ({"matrix": (6,)}, RuntimeError, "linear_weight has shape"),
        ({"offset": (5,)}, RuntimeError, r"linear_bias has shape \(5,\)"),
        ({"weight": (5,)}, RuntimeError, r"weight has shape \(5,\)"),
        ({"residual": (3, 6)}, RuntimeError, "must broadcast"),
        ({"matrix": torch.float64}, RuntimeError, "linear_weight has dtype torch.float64"),
        ({"matrix": None}, TypeError, "linear_weight is a NoneType"),
        ({"x": None}, TypeError, "input is a NoneType"),
    ],
    ids=str,
)
def test_bad_input_is_named_and_changes_no_buffer(launches, change, error, message):
    t = branch(randn(4, 8), randn(6, 8))
    before = t["mean"].clone()
    t |= {k: v and (randn(*v) if isinstance(v, tuple) else t[k].to(v)) for k, v in change.items()}
    with pytest.raises(error, match=message):
        normfuse.linear_batch_norm(*arguments(t, True), residual=t.get("residual"))
    assert not launches and torch.equal(t["mean"], before)


@pytest.mark.parametrize("route", ["gram", "library"])
@pytest.mark.parametrize("wrong", [0, 1])
@pytest.mark.parametrize("fault", ["weight", "x"])
def test_a_unit_with_one_bad_branch_changes_neither(force_route, launches, route, wrong, fault):
    force_route(route)
    branches = [branch(randn(9, 8, dtype=BF16), weights(16, 8, dtype=BF16)) for _ in range(2)]
    branches[wrong][fault] = branches[wrong][fault][:5]
    with pytest.raises(RuntimeError, match="has shape"):
        normfuse.residual_unit(*(normfuse.Branch(*arguments(t, True)) for t in branches), activation="relu")
    assert not launches


@pytest.mark.parametrize("route", ["small_batch", "gram", "epilogue", "unit"])
@pytest.mark.parametrize("activation", ["relu", "silu"])
@pytest.mark.parametrize("training", [True, False])
def test_second_derivatives(force_route, route, activation, training):
    force_route({"unit": "gram", "epilogue": route if training else "library"}.get(route, route))
    branches = [branch(randn(30, 8).half(), weights(40, 8, dtype=torch.float16)) for _ in range(2)]
    grad = randn(30, 40).half()

    def penalty(fused, convert=lambda t: t.clone()):
        main, other = ({name: convert(value) for name, value in t.items()} for t in branches)
        leaves = [t[name].requires_grad_() for t in (main, other) for name in ("x", "matrix", "weight")]
        given = [arguments(t, training) for t in (main, other)]
        if not fused:
            out = getattr(F, activation)(stock(*given[0]) + stock(*given[1]))
        elif route == "unit":
            out = normfuse.residual_unit(*(normfuse.Branch(*one) for one in given), activation=activation)
        else:
            out = normfuse.linear_batch_norm(*given[0], residual=stock(*given[1]), activation=activation)
        first = torch.autograd.grad(out, leaves[::3], convert(grad) * smooth, create_graph=True)
        return torch.autograd.grad(sum(dx.square().mean() for dx in first), leaves[1::3])

    smooth = sum(stock(*arguments(copy.deepcopy(t), training)) for t in branches).abs() > 0.05
    for found in zip(penalty(True), penalty(False), penalty(False, torch.Tensor.double), strict=True):
        assert_accurate("second derivative", *found)


@pytest.mark.parametrize("route", ["small_batch", "gram", "epilogue"])
def test_saved_tensors_may_come_back_with_other_strides(force_route, route):
    force_route(route)
    module = LinearBatchNorm(nn.Linear(8, 16), nn.BatchNorm1d(16), "silu").to(DEVICE, BF16)
    x, residual, grad = (randn(20, size, dtype=BF16).requires_grad_() for size in (8, 16, 16))
    inputs = (x, residual, *module.parameters())
    expected = torch.autograd.grad(module(x, residual), inputs, grad)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.t().contiguous().t(), lambda t: t):
        out = module(x, residual)
    torch.testing.assert_close(torch.autograd.grad(out, inputs, grad), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "make",
    [
        lambda: randn(2, 5, 8).transpose(1, 2).unsqueeze(-1),
        lambda: randn(4, 4, 8).permute(2, 0, 1).unsqueeze(0),
        lambda: randn(4, 8, 1, 1),
    ],
)
@pytest.mark.parametrize("arrange", [torch.clone, channels_last])
def test_an_ambiguous_format_is_resolved_as_the_convolution_does(make, arrange):
    given = arguments(branch(make(), arrange(randn(16, 8, 1, 1))), True)
    ours, theirs = normfuse.conv_batch_norm(*given), stock(*given)
    assert placed_alike(ours, theirs)
    if DEVICE == "cuda" or arrange is torch.clone:  # The CPU's batch norm has a preference of its own.
        assert F.interpolate(ours, (3, 3)).stride() == F.interpolate(theirs, (3, 3)).stride()


def test_the_input_of_a_frozen_linear_layer_may_be_overwritten():
    module, x = LinearBatchNorm(nn.Linear(8, 8).requires_grad_(False), nn.BatchNorm1d(8)).to(DEVICE), randn(6, 8)
    x += module(x)
    x.sum().backward()
    assert_values(module.bn.bias.grad, [6] * 8)


@pytest.mark.parametrize("make", [lambda bn: BatchNormAct(bn), lambda bn: LinearBatchNorm(nn.Linear(8, 8), bn)])
def test_an_inference_tensor_is_refused_before_the_buffers_move(make):
    module = make(nn.BatchNorm1d(8)).to(DEVICE)
    with torch.inference_mode():
        x = randn(6, 8)
    with pytest.raises(RuntimeError, match="Inference tensors cannot be saved"):
        module(x)
    assert not module.bn.running_mean.any() and module.bn.num_batches_tracked == 0


@pytest.mark.parametrize("change", ["scalar bias", "row bias", "lazy negation"])
def test_odd_parameters_give_pytorchs_result(change):
    t = branch(randn(6, 8), randn(1, 8))
    if change == "lazy negation":
        t["weight"] = torch.complex(t["bias"], t["weight"]).conj().imag
    else:
        t["offset"] = randn() if change == "scalar bias" else randn(1, 1)
    torch.testing.assert_close(normfuse.linear_batch_norm(*arguments(t, False)), stock(*arguments(t, False)))


def test_a_forward_set_on_a_child_is_called():
    module = LinearBatchNorm(nn.Linear(8, 8), nn.BatchNorm1d(8), "relu").to(DEVICE)
    module.bn.forward = torch.ones_like
    assert_values(module(randn(2, 8)), [1] * 16)


def assert_as_accurate(fused, model, *inputs, autocast=True):
    """One training step of `fused` against `model`, whose parameters it has, and against float64."""
    results = []
    for one, wide in ((fused, False), (copy.deepcopy(model), False), (copy.deepcopy(model).double(), True)):
        torch.manual_seed(1)
        leaves = [(x.double() if wide else x).detach().requires_grad_() for x in inputs]
        with torch.autocast(DEVICE, torch.float16, enabled=autocast and not wide):
            out = one(*leaves)
        gradients = torch.autograd.grad(out, [*leaves, *one.parameters()], randn(*out.shape).half().to(out.dtype))
        results.append([out, torch.cat([grad.flatten() for grad in gradients]), *one.buffers()])
    for ours, pytorch, exact in zip(*results, strict=True):
        assert ours.dtype == pytorch.dtype
        # By norms, and with room for the few ReLUs that rounding flips in one and not in the other.
        assert (ours - exact).double().norm() <= 2 * (pytorch - exact).double().norm() + 0.01 * exact.double().norm()


class Stock(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, x):
        return F.relu(sum(bn(layer(x)) for layer, bn in zip(self.layers[::2], self.layers[1::2], strict=True)))


@pytest.mark.parametrize(
    ("kind", "make", "fuses"),
    [
        (LinearBatchNorm, lambda: [nn.Linear(8, 16), nn.BatchNorm1d(16, momentum=None)], True),
        (LinearBatchNorm, lambda: [nn.utils.parametrizations.weight_norm(nn.Linear(8, 16)), nn.BatchNorm1d(16)], False),
        (ConvBatchNorm, lambda: [nn.Conv2d(8, 16, 1, 2), nn.BatchNorm2d(16)], True),
        (ConvBatchNorm, lambda: [nn.Conv2d(8, 16, 3, 1, 1, padding_mode="reflect"), nn.BatchNorm2d(16)], False),
        (
            ResidualUnit,
            lambda: [nn.Conv2d(8, 16, 1), nn.BatchNorm2d(16), nn.Conv2d(8, 16, 1), nn.BatchNorm2d(16)],
            True,
        ),
    ],
)
def test_the_modules_do_what_their_children_would(force_route, launches, kind, make, fuses):
    force_route("gram")
    model = Stock(*make()).to(DEVICE)
    x = randn(99, 8) if kind is LinearBatchNorm else channels_last(randn(4, 8, 9, 9))
    assert_as_accurate(kind(*copy.deepcopy(model).layers, "relu"), model, x)
    assert any(launch.kernel.__name__ == KERNELS["gram"] for launch in launches) == fuses


def test_the_modules_refuse_other_children():
    with pytest.raises(TypeError, match="conv is a Linear, but must be a Conv1d"):
        ConvBatchNorm(nn.Linear(2, 2), nn.BatchNorm1d(2))
    with pytest.raises(TypeError, match="shortcut_bn is a ReLU"):
        ResidualUnit(nn.Conv1d(2, 2, 1), nn.BatchNorm1d(2), nn.Conv1d(2, 2, 1), nn.ReLU())


@pytest.mark.parametrize("route", ["gram", "library"])
@pytest.mark.parametrize("training", [True, False])
def test_fuse_makes_units_of_bottleneck_blocks(force_route, route, training):
    force_route(route)
    shortcut = nn.Sequential(nn.Conv2d(16, 32, 1, 2, bias=False), nn.BatchNorm2d(32))
    model = nn.Sequential(Bottleneck(16, 8, 2, shortcut), Bottleneck(32, 8)).train(training)
    model, x = model.to(DEVICE, memory_format=torch.channels_last), channels_last(randn(4, 16, 10, 10))
    assert_as_accurate(normfuse.fuse(copy.deepcopy(model)), model, x)
    with torch.autocast(DEVICE, torch.float16):
        entries = {entry.name: entry for entry in normfuse.explain(model, x).fused}
    assert len(entries) == 7 and "as a shortcut" in entries["0.downsample.1"].route and "fork" in entries["0.bn3"].route
    assert entries["0.bn3"].ops == ("conv", "batch_norm", "add", "relu")[route == "library" :]
    assert ("Gram" in entries["1.bn1"].route) == (route == "gram" and training)


class Wired(nn.Module):
    def __init__(self, wiring):
        super().__init__()
        self.wiring, self.w, self.b = wiring, nn.Parameter(torch.randn(8, 8)), nn.Parameter(torch.randn(8))
        self.bn, self.bn2 = nn.BatchNorm1d(8), nn.BatchNorm1d(8)

    def forward(self, x):
        return self.wiring(self, x * 1) + 0 * (self.b + self.bn2.weight + self.bn2.bias)


def input_changed_meanwhile(m, x):
    y = x @ m.w.detach()
    x.mul_(x.detach().sign())
    return m.bn(y) + x @ m.w


def product_used_twice(m, x):
    y = x @ m.w
    return m.bn(y) * y


def statistics_read_meanwhile(m, x):
    y, z = m.bn(x @ m.w), m.bn2(x)
    seen = m.bn2.running_mean * 100
    return y + z + seen


@pytest.mark.usefixtures("fused_products")
@pytest.mark.parametrize(
    ("wiring", "fuses"),
    [
        (lambda m, x: m.bn(x @ m.w), True),
        (lambda m, x: m.bn(torch.matmul(x, m.w.t())), True),
        (lambda m, x: m.bn(x.mm(m.w)), True),
        (lambda m, x: m.bn(torch.addmm(m.b, x, m.w)), True),
        (lambda m, x: m.bn(F.linear(x, weight=m.w, bias=m.b)), True),
        (lambda m, x: m.bn(torch.addmm(m.b, x, m.w, alpha=2)), False),
        (lambda m, x: m.bn(torch.addmm(x, x, m.w)), False),
        (lambda m, x: m.bn(x.view(3, 8, 4).transpose(1, 2).matmul(m.w).transpose(1, 2)).transpose(1, 2), False),
        (lambda m, x: m.bn(x @ m.w) + m.bn(x.square()), None),
        (lambda m, x: m.bn(x @ F.normalize(m.w, dim=0)), True),
        (input_changed_meanwhile, False),
        (product_used_twice, False),
        (statistics_read_meanwhile, True),
    ],
)
def test_fuse_takes_in_a_product_only_where_that_is_safe(wiring, fuses):
    model, x = Wired(wiring).to(DEVICE), randn(12, 8)
    assert_as_accurate(normfuse.fuse(copy.deepcopy(model)), model, x, autocast=False)
    if fuses is not None:
        [entry] = [entry for entry in normfuse.explain(model, x).fused if entry.name == "bn"]
        assert (entry.ops[0] == "linear") == ("whole" in entry.route) == fuses


def test_a_unit_moves_shared_statistics_in_order():
    first, second = (nn.Conv1d(8, 4, 1).to(DEVICE) for _ in range(2))
    ours, theirs, x = *(nn.BatchNorm1d(4).to(DEVICE) for _ in range(2)), randn(5, 8, 3)
    torch.testing.assert_close(ResidualUnit(first, ours, second, ours)(x), theirs(first(x)) + theirs(second(x)))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_inputs_may_come_to_be_views_of_each_other():
    class Overwriting(Wired):
        def forward(self, x, z):
            y = x @ self.w
            z.mul_(-1)
            return self.bn(y)

    model, x = Overwriting(None).to(DEVICE), randn(12, 8)
    fused = normfuse.fuse(copy.deepcopy(model))
    with torch.no_grad():
        fused(x, x.clone())
        torch.testing.assert_close(*(one(copied := x.clone(), copied[:]) for one in (fused, model)))


@pytest.mark.usefixtures("fused_products")
@pytest.mark.parametrize(("rows", "fused"), [(2**22, True), (2**23, False)])
def test_what_needs_64_bit_offsets_goes_to_the_library(rows, fused):
    x, matrix = torch.empty(rows, 8, dtype=BF16, device=DEVICE), weights(256, 8, dtype=BF16)
    op = dispatch.chain_op(ChainSpec(Norm("batch", True), Conv("linear")))
    assert isinstance(op.decide(Operands(x, matrix, eps=1e-5)), Plan) == fused
