"""Under torch.compile the kernels run as registered operators, in one graph for all sizes."""

import copy

import pytest
import torch
import torch.nn.functional as F
from fuse_support import Model, assert_same_step, batch, pair, two_blocks
from support import DEVICE, channels_last, randn
from torch import nn
from torch.utils.checkpoint import checkpoint

import normfuse
from normfuse.ops.chain.operands import Gradients
from normfuse.ops.shared.registered import Operator

HALF = torch.float16


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def leaf(*shape, dtype=torch.float32):
    values = randn(*shape, dtype=dtype)
    return (channels_last(values) if len(shape) == 4 else values).requires_grad_()


class Calls(nn.Module):
    """Holds a function's parameters and buffers, whose sizes a compiler then takes as fixed."""

    def __init__(self, function, dtype=torch.float32):
        super().__init__()
        self.function, self.bn, self.bn2 = function, nn.BatchNorm2d(8), nn.BatchNorm2d(8)
        self.conv, self.linear = nn.Conv2d(8, 8, 1, dtype=dtype), nn.Linear(8, 8, dtype=dtype)

    def norm(self, bn=None):
        bn = bn or self.bn
        return bn.running_mean, bn.running_var, bn.weight, bn.bias, self.training

    def branch(self, x, bn, **geometry):
        return normfuse.Branch(x, self.conv.weight, self.conv.bias, *self.norm(bn), **geometry)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def finalize(m, x):
    x = x.detach()
    return normfuse.batch_norm_finalize(x.sum(0), x.square().sum(0), len(x), *m.norm()).scale * m.bn.weight


def images(n, dtype=torch.float32, size=5):
    return leaf(n, 8, size, size, dtype=dtype)


CASES = {
    "batch_norm": lambda: (
        Calls(lambda m, x, r: normfuse.batch_norm(x, *m.norm(), residual=r, activation="relu")),
        lambda n: (images(n, size=n - 1), images(n, size=n - 1)),
    ),
    "batch_norm contiguous": lambda: (
        Calls(lambda m, x, r: normfuse.batch_norm(x, *m.norm(), residual=r, activation="gelu")),
        lambda n: (leaf(n, 8, n + 1), leaf(n, 8, n + 1)),
    ),
    "batch_norm eval": lambda: (
        Calls(lambda m, x, r: normfuse.batch_norm(x, *m.norm(), residual=r)).eval(),
        lambda n: (leaf(n, 8), leaf(n, 8)),
    ),
    "batch_norm_max_pool": lambda: (
        Calls(lambda m, x: normfuse.batch_norm_max_pool(x, *m.norm(), kernel_size=3, stride=2, activation="relu")),
        lambda n: (images(n, size=n + 2),),
    ),
    "batch_norm_finalize": lambda: (Calls(finalize), lambda n: (randn(n, 8),)),
    "product": lambda: (
        Calls(lambda m, x, r: normfuse.linear_batch_norm(x, *m.linear.parameters(), *m.norm(), residual=r), HALF),
        lambda n: (leaf(n, 8, dtype=HALF), leaf(n, 8, dtype=HALF)),
    ),
    "product_statistics": lambda: (
        Calls(
            lambda m, x, z: normfuse.residual_unit(m.branch(x, m.bn), m.branch(z, m.bn2, stride=2), activation="relu"),
            HALF,
        ),
        lambda n: (images(n, HALF, 3), images(n, HALF, 5)),
    ),
    "normalize blend": lambda: (normfuse.nn.GateBlendNormalize(), lambda n: (leaf(n, n + 5), leaf(n + 5), leaf(n, 1))),
    "normalize": lambda: (normfuse.nn.Normalize(), lambda n: (images(n, size=n + 1),)),
    "leaky_relu": lambda: (nn.Sequential(nn.Tanhshrink(), normfuse.nn.LeakyReLU(0.2, True)), lambda n: (images(n),)),
    "soft_margin_loss": lambda: (normfuse.nn.SoftMarginLoss(), lambda n: (leaf(n, 9), leaf(9))),
    "soft_margin_loss none": lambda: (normfuse.nn.SoftMarginLoss("none"), lambda n: (images(n), images(n).detach())),
    "batch_norm cumulative": lambda: (
        normfuse.nn.BatchNormAct(nn.BatchNorm2d(8, momentum=None), "silu"),
        lambda n: (images(n),),
    ),
    "product conv": lambda: (
        normfuse.nn.ConvBatchNorm(nn.Conv2d(8, 16, 1, 2, dtype=HALF), nn.BatchNorm2d(16), "relu6"),
        lambda n: (images(n, HALF),),
    ),
    "batch_norm unit": lambda: (
        normfuse.nn.ResidualUnit(nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), "relu"),
        lambda n: (images(n),),
    ),
}


def step(model, inputs):
    torch.manual_seed(1)
    out = model(*inputs)
    leaves = [tensor for tensor in (*inputs, *model.parameters()) if tensor.requires_grad]
    gradients = torch.autograd.grad(out, leaves, randn(*out.shape, dtype=out.dtype), allow_unused=True)
    return out, out.stride(), gradients, list(model.buffers())


@pytest.fixture
def registered_calls(monkeypatch):
    """Each registered operator that ran, with copies of its first call's arguments."""
    seen, unpack = {}, Operator._unpacked

    def noting(self, tensors, others):
        if type(tensors[0]) in (torch.Tensor, nn.Parameter) and self._operator not in seen:
            seen[self._operator] = torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, (tensors, *others))
        return unpack(self, tensors, others)

    monkeypatch.setattr(Operator, "_unpacked", noting)
    return seen


ROUTES = {"batch_norm": "BatchNorm", "batch_norm_max_pool": "MaxPool", "product": "Gram", "product_statistics": "Gram"}
VARIANTS = ("batch_norm contiguous", "batch_norm unit", "product conv", "soft_margin_loss none")


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.gpu] * (name in VARIANTS)) for name in CASES])
def test_it_traces_whole_with_dynamic_shapes_and_passes_opcheck(force_route, registered_calls, name):
    force_route("gram")
    model, inputs = CASES[name]()
    eager, compiled = model.to(DEVICE), copy.deepcopy(model)
    compiled.compile(backend="inductor" if DEVICE == "cuda" else "aot_eager", fullgraph=True, dynamic=True)
    for size, stance in ((4, "default"), (7, "fail_on_recompile")):
        given = inputs(size)
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(step(compiled, given), step(eager, given))
    calls = dict(registered_calls)
    kind = name.split()[0]
    *_, options, _, _ = calls[getattr(torch.ops.normfuse, "chain" if kind in ROUTES else kind).default]
    assert ROUTES.get(kind, "") in options
    assert any("backward" in str(operator) for operator in calls) == (name != "batch_norm_finalize")
    for operator, arguments in calls.items():
        torch.library.opcheck(operator, arguments)


def test_a_fixed_small_batch_takes_one_launch(launches):
    eager = normfuse.nn.LinearBatchNorm(nn.Linear(8, 16), nn.BatchNorm1d(16), "gelu").to(DEVICE)
    compiled, inputs = torch.compile(copy.deepcopy(eager), backend="aot_eager", fullgraph=True), [leaf(5, 8)]
    ours = step(compiled, inputs)
    assert launches[0].kernel.__name__ == "small_batch_forward_kernel"
    torch.testing.assert_close(ours, step(eager, inputs))


def test_where_no_kernel_runs_the_twins_are_traced(monkeypatch, launches):
    monkeypatch.setenv("NORMFUSE_BACKEND", "torch")
    for name in ("batch_norm_max_pool", "batch_norm_finalize", "product", "normalize blend"):
        model, inputs = CASES[name]()
        eager, given = model.to(DEVICE), inputs(3)
        compiled = torch.compile(copy.deepcopy(eager), backend="aot_eager", fullgraph=True, dynamic=True)
        torch.testing.assert_close(step(compiled, given), step(eager, given))
    assert not launches


@pytest.mark.parametrize("function", [normfuse.normalize, normfuse.leaky_relu])
def test_a_size_that_depends_on_data_takes_the_twin(function):
    x = randn(6, 4)
    compiled = torch.compile(lambda x: function(x[x[:, 0] > 0]), backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(x), function(x[x[:, 0] > 0]))


def test_a_registered_operator_refuses_strides_that_it_did_not_trace(registered_calls):
    model, inputs = CASES["batch_norm"]()
    step(torch.compile(model.to(DEVICE), backend="aot_eager"), inputs(3))
    tensors, *others = registered_calls[torch.ops.normfuse.chain.default]
    place = Gradients._fields.index("residual")
    tensors[place] = tensors[place].contiguous()
    with pytest.raises(RuntimeError, match="passed strides"):
        torch.ops.normfuse.chain(tensors, *others)


def stem_and_unit(m, x):
    y = F.max_pool2d(torch.relu(m.bn(x)), 2, 1)
    return F.normalize(torch.relu(m.bn2(m.conv(y)) + m.bn3(m.conv2(y))))


def checkpointed(m, x):
    return checkpoint(two_blocks, m, x, use_reentrant=False)


@pytest.mark.parametrize("wiring", [stem_and_unit, checkpointed])
def test_the_backend_fuses_a_stock_model(registered_calls, wiring):
    model = Model(wiring).to(memory_format=torch.channels_last)
    model.bn3 = nn.BatchNorm2d(4)
    ours, stock = pair(model)
    normfuse.unfuse(ours).compile(backend="normfuse", fullgraph=True, dynamic=True)
    if wiring is checkpointed:  # A compiler updates the statistics once, and eager recomputation twice.
        stock.wiring = two_blocks
    for size in (5, 7):
        assert_same_step(ours, stock, channels_last(batch(size)))
    assert len(registered_calls) == (4 if wiring is stem_and_unit else 2)


class Deep(nn.Module):
    """With a path for every subset of its blocks, and contiguous, where Inductor prefers channels-last."""

    def __init__(self):
        super().__init__()
        self.conv, self.bns = nn.Conv2d(4, 4, 3, padding=1), nn.ModuleList(nn.BatchNorm2d(4) for _ in range(16))

    def forward(self, x):
        x = self.conv(x)
        for bn in self.bns:
            x = torch.relu(bn(x) + x)
        return F.normalize(x)


def test_the_backend_copes_with_a_deep_model_in_a_layout_that_inductor_would_change():
    ours, stock = pair(Deep())
    normfuse.unfuse(ours).compile(backend="normfuse", options={"force_layout_optimization": True})
    assert_same_step(ours, stock, batch(), tolerance=1e-7)


def test_the_backend_passes_mode_and_options_on(monkeypatch):
    seen = []
    monkeypatch.setattr(torch._inductor, "compile", lambda graph, inputs, options: seen.append(options) or graph)
    for arguments in ({"mode": "reduce-overhead"}, {"options": {"max-autotune": True}}):
        torch.compiler.reset()
        torch.compile(pair(Model(two_blocks))[1], backend="normfuse", **arguments)(batch())
    assert seen[1].pop("aot_inductor.metadata")  # It keeps their entries in Inductor's cache apart.
    assert seen == [{"triton.cudagraphs": True}, {"max_autotune": True}]


@pytest.mark.gpu
def test_the_backends_cuda_graphs_update_the_statistics(launches):
    ours, stock = pair(Model(two_blocks))
    normfuse.unfuse(ours).compile(backend="normfuse", mode="reduce-overhead")
    for _ in range(5):
        launches.clear()
        assert_same_step(ours, stock, batch())
    assert not launches and ours.bn.num_batches_tracked == 5
