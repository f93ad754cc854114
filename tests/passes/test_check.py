"""What Inductor compiles is checked against eager, and its known mistakes are kept from it."""

import copy
import os
import warnings

import pytest
import torch
import torch.nn.functional as F
from fuse_support import Model
from layout_support import CHANNELS, observe, pair
from support import DEVICE, randn, run_python
from torch import nn

import normfuse
from normfuse.ops.pieces import check, pieces
from normfuse.ops.pieces import plan as pieces_plan
from normfuse.ops.shared import contract, distance


@pytest.fixture(autouse=True)
def failures(monkeypatch, fresh_plans):
    monkeypatch.setattr(pieces, "_failures", failures := [])
    return failures


def plant(monkeypatch, spoil, backward=False, wanted=lambda result: True):
    """Inductor's code becomes the graph itself, with `spoil` applied to the largest result in one direction."""
    graphs = []

    def compile(graph, *_):
        graphs.append(graph)
        is_backward = len(graphs) % 2 == 0

        def run(*tensors):
            results = [result.clone() for result in graph.forward(*tensors)]
            if is_backward == backward and wanted(largest := max(results, key=torch.numel)):
                spoil(largest)
            return results

        return run

    monkeypatch.setattr(torch._inductor, "compile", compile)


def smooth(m, x):
    return m.conv2((m.bn(m.conv(x)).exp() * 0.5).tanh() * x)


def images(count=2, dtype=torch.float64, side=16):
    return randn(count, CHANNELS, side, side, dtype=dtype)


FAULTS = {
    "a factor": lambda t: t.mul_(1.1),
    "one channel": lambda t: t[:, 1].mul_(1.5),
    "the last column": lambda t: t[..., -1].mul_(0.25),
    "one NaN": lambda t: t[0, 0, 0, :1].fill_(torch.nan),
    "zeros": lambda t: t.zero_(),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_piece_runs_in_eager_with_one_warning(monkeypatch, fault, backward, dtype):
    plant(monkeypatch, FAULTS[fault], backward)
    model = nn.Sequential(*(nn.Sequential(nn.Conv2d(CHANNELS, CHANNELS, 1), nn.Tanh(), nn.SiLU()) for _ in range(2)))
    fused, stock = pair(model, dtype, inductor=True)
    without, x = normfuse.fuse(copy.deepcopy(stock), inductor=False), images(dtype=dtype)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            ours, theirs = (observe(model, x)[0] for model in (fused, without))
            torch.testing.assert_close(
                ours, theirs, rtol=3 * torch.finfo(dtype).eps ** 0.5, atol=0.1 * (dtype.itemsize == 2) + 1e-4
            )
    [message] = [str(warning.message) for warning in caught if "normfuse" in str(warning.message)]
    assert f"differs from eager: {'the gradient of' if backward else 'result'}" in message
    assert "left to eager: Inductor's code differs" in (text := normfuse.status(fused)) and "compiled by" not in text


def test_each_compiled_shape_is_checked(monkeypatch):
    plant(monkeypatch, FAULTS["a factor"], wanted=lambda result: result.shape[-1] == 6)
    fused, stock = pair(Model(smooth), torch.float64, inductor=True)
    with pytest.warns(RuntimeWarning, match="differs from eager"):
        for side in (4, 6, 6, 6, 6):
            x = images(side=side)
            torch.testing.assert_close(observe(fused, x)[0], observe(stock, x)[0])


@pytest.mark.parametrize("value", [0.0, torch.nan])
def test_a_blank_warm_up_hides_no_fault(monkeypatch, value):
    plant(monkeypatch, FAULTS["a factor"])
    model = normfuse.fuse(nn.Sequential(nn.Tanh(), nn.SiLU()), inductor=True)
    with pytest.warns(RuntimeWarning, match="differs from eager"):
        model(torch.full((4, 8), value, device=DEVICE))


def test_a_piece_is_checked_in_inference_mode(monkeypatch):
    plant(monkeypatch, FAULTS["a factor"])
    with torch.inference_mode(), pytest.warns(RuntimeWarning, match="differs from eager"):
        normfuse.fuse(nn.Sequential(nn.Tanh(), nn.SiLU()), inductor=True)(randn(4, 8))


def test_the_check_draws_no_number_and_runs_no_hook(monkeypatch):
    plant(monkeypatch, lambda t: None)
    found = []
    for model in pair(
        Model(lambda m, x: smooth(m, x) * m.bn2.bias.view(-1, 1, 1).tanh()), torch.float64, inductor=True
    ):
        seen = []
        model.bn2.bias.register_hook(seen.append)
        torch.manual_seed(0)
        model(images()).sum().backward()
        found.append((seen, model.bn2.bias.grad, torch.rand(3), torch.rand(3, device=DEVICE)))
    torch.testing.assert_close(*found)


def test_a_large_tensor_is_compared_in_parts(monkeypatch):
    ours, eager = randn(3, 50, 7), randn(3, 50, 7)
    whole = distance.distance(ours, eager)
    monkeypatch.setattr(distance, "_CHUNK", 100)
    torch.testing.assert_close(distance.distance(ours, eager), whole, rtol=1e-5, atol=0)
    assert whole[0][0] == pytest.approx((ours - eager).norm().item())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_ties_kinks_and_nans_are_no_fault(failures, dtype):
    def ending(x, bias):
        return F.max_pool2d(F.relu(x * 0.3 + bias - x.tanh()), 3, 2), (x - 1).log() * 2

    class Ending(nn.Module):
        def forward(self, x, bias):
            return ending(x, bias)

    model = normfuse.fuse(Ending(), inductor=True)
    model((images(dtype=dtype) * 4).round().requires_grad_(), randn(CHANNELS, 1, 1, dtype=dtype).requires_grad_())
    assert not failures and "compiled by Inductor" in normfuse.status(model)


@pytest.mark.large
def test_the_check_fits_into_the_memory_that_compiling_takes(monkeypatch, failures):
    def capped(*arguments):
        torch.cuda.set_per_process_memory_fraction(torch.cuda.max_memory_reserved() / torch.cuda.mem_get_info()[1])
        try:
            check.check(*arguments)
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)

    monkeypatch.setattr(pieces_plan, "check", capped)
    monkeypatch.setitem(contract.ROUNDING_UNITS, 2, 0.25)  # So that higher precision has to decide.
    for layers in ([nn.Softplus(), nn.SiLU(), nn.Softplus()], [nn.ReLU(), nn.Upsample(scale_factor=2)]):
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        model = normfuse.fuse(nn.Sequential(*layers), inductor=True)
        model(torch.randn(32, 64, 256, 256, dtype=torch.bfloat16, device=DEVICE, requires_grad=True))
        assert not failures and "1 compiled by Inductor" in normfuse.status(model)


MISTAKES = {
    "a pool that overhangs": lambda y: F.avg_pool2d(y, 2, 2, ceil_mode=True).tanh(),
    "a padded pool that overhangs": lambda y: F.avg_pool2d(y, 3, 3, 1, True).tanh(),
    "a pool larger than its input": lambda y: F.avg_pool2d(y, 1280, ceil_mode=True).tanh(),
    "a pool of signals": lambda y: F.avg_pool1d(y.flatten(2), 4, ceil_mode=True).tanh(),
    "a pool that counts no padding": lambda y: F.avg_pool2d(y, 2, ceil_mode=True, count_include_pad=False).tanh(),
    "a cast": lambda y: (y.exp().bfloat16().float() - y.exp()) * 256 + y,
    "a cast and a view": lambda y: (y.exp().half().mT.float() - y.exp().mT) * 2048 + y,
    "nearest pixels": lambda y: F.interpolate(y.repeat(1, 1, 1, 2)[..., :14], size=(11, 46)).tanh(),
}


@pytest.mark.parametrize("way", ["fuse", "backend"])
@pytest.mark.parametrize("name", MISTAKES)
def test_inductors_known_mistakes_do_not_show(failures, name, way):
    class Net(nn.Module):
        def forward(self, x):
            return MISTAKES[name](x)

    torch.compiler.reset()
    model = normfuse.fuse(Net(), inductor=True) if way == "fuse" else torch.compile(Net(), backend="normfuse")
    # Eighths, so that no exponential lies near the middle of two half-precision numbers.
    x, found = (randn(2, 3, 11, 11) * 8).round().div(8).clamp(-1, 1).requires_grad_(), []
    for run in (model, Net()):
        out = run(x)
        found.append((out, torch.autograd.grad(out.sum(), x)[0] if "cast" not in name else None))
    torch.testing.assert_close(*found, rtol=1e-3, atol=2e-3)
    assert not failures


def test_the_backend_loads_no_backward_pass_that_overwrites_its_saved_tensors(tmp_path):
    (tmp_path / "run.py").write_text(f"""
import torch
from torch import nn
model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 8), nn.Tanh()).to("{DEVICE}")
x = torch.randn(16, 8, device="{DEVICE}")
step = lambda x: model(x).sum()
torch.compile(step, backend="normfuse", options={{"triton.cudagraphs": False}})(x).backward()
torch.compiler.reset()
loss, [expected] = torch.compile(step, backend="normfuse")(x), torch.autograd.grad(step(x), model[3].weight)
for _ in range(2):
    [found] = torch.autograd.grad(loss, model[3].weight, retain_graph=True)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)
""")
    kept = {name: value for name, value in os.environ.items() if name in ("TRITON_INTERPRET", "NORMFUSE_BACKEND")}
    result = run_python(tmp_path / "run.py", TORCHINDUCTOR_CACHE_DIR=str(tmp_path), **kept)
    assert result.returncode == 0, result.stderr[-2000:]
