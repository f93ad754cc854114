"""On a GPU that they have never run on, a convolution's kernels are compared with PyTorch at their first use."""

import contextlib
import copy
import functools
import warnings
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, channels_last, randn
from torch import nn
from torch.utils import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import normfuse
from normfuse.ops.chain.spec import Conv
from normfuse.ops.conv import depthwise
from normfuse.ops.routes import check
from normfuse.ops.routes.conv1x1 import tuning as product_tuning
from normfuse.ops.routes.conv1x1.gram.plan import GramPlan
from normfuse.ops.routes.depthwise.convolution import Convolution
from normfuse.ops.shared import distance
from normfuse.runtime import cuda_graphs, launch
from normfuse.runtime.compat import triton as triton_compat
from normfuse.runtime.profiles import Unsupported

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32
CHANNELS = 4
either_form = pytest.mark.parametrize("normalizes", [False, True], ids=["alone", "chain"])


@pytest.fixture(autouse=True)
def verdicts(monkeypatch, fresh_plans, launches):
    """One entry for each check."""
    seen, verdict = [], check._verdict
    monkeypatch.setenv("NORMFUSE_STAND_IN", "rtx")
    monkeypatch.setattr(check, "failures", [])
    monkeypatch.setattr(check, "_verdict", lambda *given: seen.append(verdict(*given)) or seen[-1])
    return seen


class Layer(nn.Module):
    def __init__(self, normalizes):
        super().__init__()
        self.conv = nn.Conv2d(CHANNELS, CHANNELS, 3, padding=1, groups=CHANNELS, bias=not normalizes, device=DEVICE)
        self.norm, self.is_stock = nn.BatchNorm2d(CHANNELS, device=DEVICE) if normalizes else None, False

    def forward(self, x):
        conv, norm = self.conv, self.norm
        if self.is_stock:
            return conv(x) if norm is None else F.relu6(norm(conv(x)))
        if norm is None:
            return depthwise.convolve(Conv("conv", padding=1, groups=CHANNELS), x, conv.weight, conv.bias)
        state = norm.running_mean, norm.running_var, norm.weight, norm.bias
        return normfuse.conv_batch_norm(
            x, conv.weight, None, *state, True, activation="relu6", padding=1, groups=CHANNELS
        )


def pair(normalizes):
    ours = Layer(normalizes)
    stock = copy.deepcopy(ours)
    stock.is_stock = True
    return ours, stock


def images(dtype=F32):
    return channels_last(randn(2, CHANNELS, 4, 5, dtype=dtype))


def step(layer, x, call=None, arrange=lambda grad: grad):
    leaf = x.detach().requires_grad_()
    out = (call or layer)(leaf)
    out.backward(arrange(x.cos().to(out.dtype)))
    statistics = [buffer for buffer in layer.buffers() if buffer.dim()]
    return out.detach(), leaf.grad, *(parameter.grad for parameter in layer.parameters()), *statistics


def assert_same_step(ours, stock, x, **options):
    torch.testing.assert_close(step(ours, x, **options), step(stock, x), rtol=1e-4, atol=1e-4)


def convolved(launches):
    return any(one.kernel.__name__.startswith("depthwise") for one in launches)


def spoil(monkeypatch, fault):
    """Makes one channel or border of one result wrong."""
    forward, backward = Convolution.forward, Convolution.backward

    def wrong_forward(self, x, weight, bias, partials=None):
        y = forward(self, x, weight, bias, partials)
        if fault == "output":
            y[:, :, -1, -1] = 0
        elif fault in ("count", "mean", "squares"):
            partials[1 + ("count", "mean", "squares").index(fault), 1] += 1
        return y

    def wrong_backward(self, dy, x, weight, needs, norm=None):
        if fault == "error":
            raise Unsupported("it does not fit")
        if fault == "norm":
            norm = norm._replace(activation=None)
        found = backward(self, dy, x, weight, needs, norm)
        if fault in ("dx", "dweight", "dbias") or (fault == "without norm" and norm is None):
            found[{"dweight": 1, "dbias": 2}.get(fault, 0)][1] *= 1.5
        return found

    monkeypatch.setattr(Convolution, "forward", wrong_forward)
    monkeypatch.setattr(Convolution, "backward", wrong_backward)


@either_form
def test_a_right_plan_is_checked_once_and_leaves_no_trace(verdicts, launches, normalizes):
    (ours, stock), x = pair(normalizes), images()
    random_state = torch.get_device_module(DEVICE).get_rng_state if DEVICE == "cuda" else torch.get_rng_state
    before, values = random_state(), x.clone()
    for _ in range(2):
        assert_same_step(ours, stock, x)
    assert verdicts == [None] and convolved(launches)
    assert torch.equal(random_state(), before) and torch.equal(x, values)


@pytest.mark.parametrize(
    ("normalizes", "fault"),
    [(False, fault) for fault in ("output", "dx", "dweight", "dbias", "error")]
    + [(True, fault) for fault in ("output", "count", "mean", "squares", "dx", "dweight", "norm")],
)
def test_a_wrong_plan_is_declined_with_one_warning(monkeypatch, verdicts, launches, normalizes, fault):
    spoil(monkeypatch, fault)
    ours, stock = pair(normalizes)
    with pytest.warns(RuntimeWarning, match="a convolution is left to PyTorch") as caught:
        for _ in range(2):
            assert_same_step(ours, stock, images())
    assert sum("normfuse:" in str(one.message) for one in caught) == len(verdicts) == 1 and not convolved(launches)
    assert ("differ from PyTorch" in verdicts[0]) == (fault != "error")


@either_form
@pytest.mark.parametrize("fault", [None, "output", "dweight"])
@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_it_tells_right_from_wrong_under_autocast(monkeypatch, verdicts, normalizes, fault, dtype):
    spoil(monkeypatch, fault)
    with warnings.catch_warnings(), torch.autocast(DEVICE, dtype):
        warnings.simplefilter("ignore")
        Layer(normalizes)(images().requires_grad_())
    assert [bool(verdict) for verdict in verdicts] == [bool(fault)]


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_it_compares_large_tensors_in_parts(monkeypatch, verdicts, dtype):
    monkeypatch.setattr(distance, "_CHUNK", 48)
    with torch.autocast(DEVICE, dtype, enabled=dtype != F32):
        Layer(True)(images().requires_grad_())
    assert verdicts == [None]


def test_a_kernel_that_only_backward_asks_for_is_checked_then(monkeypatch, verdicts):
    spoil(monkeypatch, "without norm")
    monkeypatch.setattr(f"{__name__}.CHANNELS", 8)
    with pytest.warns(RuntimeWarning, match="input's gradient"):
        assert_same_step(*pair(True), images(), arrange=lambda g: channels_last(torch.cat([g, g], 1))[:, :8])
    assert [bool(verdict) for verdict in verdicts] == [False, True]


INPUTS = {
    "zeros": torch.zeros_like,
    "all NaN": lambda x: x * torch.nan,
    "some NaN": lambda x: x.masked_fill(x > 1, torch.nan),
    "infinity": lambda x: x.masked_fill(x > 1, torch.inf),
    "huge": lambda x: x / x.abs().max() * torch.finfo(x.dtype).max,
    "tiny": lambda x: x * torch.finfo(x.dtype).tiny / 16,
    "large mean": lambda x: x + 100,
    "dead channel": lambda x: x.index_fill(1, torch.tensor(0, device=DEVICE), 0),
}


@either_form
@pytest.mark.parametrize("kind", INPUTS)
@pytest.mark.parametrize("dtype", [F32, F16, BF16], ids=str)
def test_odd_inputs_cause_no_decline(verdicts, normalizes, kind, dtype):
    with torch.autocast(DEVICE, dtype, enabled=dtype != F32):
        Layer(normalizes)(channels_last(INPUTS[kind](images(dtype))).requires_grad_())
    assert verdicts == [None]


@pytest.mark.parametrize("kind", list(INPUTS)[:6])
def test_odd_inputs_hide_no_fault(monkeypatch, kind):
    spoil(monkeypatch, "dweight")
    with pytest.warns(RuntimeWarning, match="weight's gradient"):
        Layer(True)(channels_last(INPUTS[kind](images())))


@either_form
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients_only_forward_is_checked(monkeypatch, verdicts, normalizes, mode):
    spoil(monkeypatch, "error")
    ours, stock = pair(normalizes)
    with mode():
        x = images()
        torch.testing.assert_close(ours(x), stock(x))
    assert verdicts == [None]
    with pytest.warns(RuntimeWarning, match="does not fit"):
        assert_same_step(ours, stock, images())


@either_form
@pytest.mark.parametrize("fault", [None, "dx"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_it_works_in_a_checkpoint(monkeypatch, verdicts, normalizes, fault, reentrant):
    spoil(monkeypatch, fault)
    x, found = images(), []
    with pytest.warns(RuntimeWarning) if fault else contextlib.nullcontext():
        for layer in pair(normalizes):
            found.append(step(layer, x, functools.partial(checkpoint.checkpoint, layer, use_reentrant=reentrant)))
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)
    assert bool(verdicts[-1]) == bool(fault)


@either_form
def test_hooks_and_modes_do_not_see_it(verdicts, normalizes):
    layer, seen = Layer(normalizes), []
    for _ in range(2):
        packed = []
        hooks = torch.autograd.graph.saved_tensors_hooks(packed.append, lambda _: None)
        with hooks, FlopCounterMode(display=False) as counter:
            layer(images().requires_grad_())
        seen.append((len(packed), counter.get_total_flops()))
    assert seen[0] == seen[1] and verdicts == [None]


@either_form
@pytest.mark.parametrize(
    "recording",
    [
        lambda: launch.heard_by(lambda function, **named: None),
        lambda: mock.patch.object(cuda_graphs, "current_capture", lambda: True),
    ],
    ids=["launch list", "capture"],
)
def test_a_recorded_call_neither_checks_nor_trusts(verdicts, launches, normalizes, recording):
    layer = Layer(normalizes)
    with recording():
        layer(images())
    assert not verdicts and not convolved(launches)
    layer(images())
    launches.clear()
    with recording():
        layer(images())
    assert verdicts == [None] and convolved(launches)


@pytest.mark.gpu
def test_a_scripts_own_capture_gets_pytorchs_convolution(verdicts):
    (ours, stock), x, graph = pair(False), images(), torch.cuda.CUDAGraph()
    with torch.no_grad():
        expected = stock(x)
        with torch.cuda.graph(graph):
            out = ours(x)
    graph.replay()
    assert torch.equal(out, expected) and not verdicts


@either_form
def test_precompilation_leaves_the_check_to_the_first_real_call(monkeypatch, verdicts, normalizes):
    if DEVICE == "cpu":
        monkeypatch.setattr(
            triton_compat, "compiling_in_parallel", lambda: contextlib.nullcontext(mock.Mock(return_value=None))
        )
    layer = Layer(normalizes)
    with launch.only_compiling():
        layer(torch.zeros_like(images()))
    assert not verdicts
    layer(images())
    assert verdicts == [None]


def test_a_check_that_runs_out_of_memory_leaves_the_call_to_pytorch(monkeypatch, verdicts, launches):
    monkeypatch.setattr(check._Trial, "run", mock.Mock(side_effect=torch.OutOfMemoryError))
    assert_same_step(*pair(True), images())
    assert verdicts == [check.NO_MEMORY] and not convolved(launches)


@pytest.mark.parametrize("fault", [None, "dx"])
def test_a_fused_model_gives_eagers_numbers_either_way(monkeypatch, verdicts, launches, fault):
    spoil(monkeypatch, fault)
    stock = nn.Sequential(pair(True)[1], pair(False)[1])
    ours = normfuse.fuse(copy.deepcopy(stock))
    with pytest.warns(RuntimeWarning) if fault else contextlib.nullcontext():
        assert_same_step(ours, stock, images())
    assert [bool(verdict) for verdict in verdicts] == [bool(fault)] * 2 and convolved(launches) != bool(fault)
    assert ours[0].norm.num_batches_tracked == 1


def product_step(dtype, activation, fused, k=16):
    torch.manual_seed(0)
    x, residual = (channels_last(randn(4, width, 6, 5, dtype=dtype)).requires_grad_() for width in (k, 32))
    weight, gain = (randn(32, k, 1, 1) / 4).to(dtype).requires_grad_(), (1 + randn(32) / 4).requires_grad_()
    mean, variance = torch.zeros(32, device=DEVICE), torch.ones(32, device=DEVICE)
    with contextlib.nullcontext() if fused else mock.patch.dict("os.environ", NORMFUSE_BACKEND="torch"):
        out = normfuse.conv_batch_norm(
            x, weight, None, mean, variance, gain, None, True, residual=residual, activation=activation
        )
    return out, mean, variance, *torch.autograd.grad(out, (x, weight, gain, residual), torch.randn_like(out))


def assert_near_pytorch(dtype, activation, k=16):
    for ours, theirs in zip(*(product_step(dtype, activation, fused, k) for fused in (True, False)), strict=True):
        assert (ours.float() - theirs.float()).norm() < 4 * torch.finfo(dtype).eps * theirs.float().norm()


@pytest.mark.parametrize(("route", "kernel"), [("gram", "gram_kernel"), ("epilogue", "moments_kernel")])
@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_a_1x1_convolution_is_checked_with_its_norm_and_then_used(verdicts, launches, route, kernel, dtype):
    with product_tuning.only_route(route):
        for _ in range(2):
            assert_near_pytorch(dtype, "silu")
        product_step(dtype, "relu6", True)
    assert verdicts == [None] * 2 and [one.kernel.__name__ for one in launches].count(kernel) == 3


def test_a_wide_1x1_convolution_is_left_to_the_library(verdicts, launches):
    with product_tuning.only_route("gram"):
        assert_near_pytorch(F16, "silu", k=128)
    assert not verdicts and "gram_kernel" not in [one.kernel.__name__ for one in launches]


def test_a_1x1_convolution_with_a_wrong_gradient_is_declined(monkeypatch, verdicts):
    backward = GramPlan.backward
    monkeypatch.setattr(GramPlan, "backward", lambda *given: (d := backward(*given))._replace(x=1.1 * d.x))
    with product_tuning.only_route("gram"), pytest.warns(RuntimeWarning, match="differ from PyTorch"):
        assert_near_pytorch(F16, "silu")
    assert len(verdicts) == 1


@pytest.mark.parametrize("route", ["gram", "epilogue"])
def test_fuse_checks_1x1_convolutions_under_autocast(verdicts, route):
    def block():
        return nn.Conv2d(16, 16, 1), nn.BatchNorm2d(16), nn.ReLU6()

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Sequential(*block()), nn.Sequential(*block()[:2])

        def forward(self, x):
            return (y := self.first(x)) + self.second(y)

    stock, x = Net().to(DEVICE), randn(4, 16, 6, 5)
    models = normfuse.fuse(copy.deepcopy(stock)), stock
    with product_tuning.only_route(route), torch.autocast(DEVICE, F16):
        ours, theirs = (model(x).float() for model in models)
        ours.square().mean().backward()
    assert verdicts == [None] * 2 and (ours - theirs).norm() < 0.004 * theirs.norm()
    torch.testing.assert_close(*(model.state_dict() for model in models), rtol=1e-3, atol=1e-3)
