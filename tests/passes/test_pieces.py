"""`fuse` hands Inductor the operators between norms and products. All that works without it must work with it."""

import copy
import os
import pickle
import warnings
from concurrent.futures import Future
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from fuse_support import Model
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from layout_support import CHANNELS, STEPS, Program, assert_nothing_shows, observe, pair
from support import DEVICE, assert_accurate, randn, run_python
from torch import nn
from torch.utils.checkpoint import checkpoint

import normfuse
from normfuse.graph.options import Options
from normfuse.graph.passes import pipeline
from normfuse.graph.passes.pieces import worth
from normfuse.ops.layout import wrappers
from normfuse.ops.pieces import decompositions, pieces
from normfuse.ops.pieces import plan as pieces_plan

EXAMPLES = int(os.environ.get("NORMFUSE_LAYOUT_EXAMPLES", 30))
SIZES = {1: (6,), 2: (4, 6), 3: (4, 4, 4)}


@pytest.fixture(autouse=True)
def no_failure(monkeypatch, fresh_plans):
    """A piece on which Inductor failed would pass every comparison."""
    monkeypatch.setattr(pieces, "_failures", failures := [])
    yield failures
    assert not failures


@pytest.fixture
def compiled(monkeypatch):
    """The graphs that Inductor was given. They run as they are, which saves the seconds of a compilation."""
    graphs = []
    monkeypatch.setattr(torch._inductor, "compile", lambda graph, *_: graphs.append(graph) or graph.forward)
    return graphs


def images(dims=2, dtype=torch.float64, count=2):
    return randn(count, CHANNELS, *SIZES[dims], dtype=dtype)


def reasons(traces):
    return [node.meta["piece"].reason for module in traces for node in module.graph.nodes if "piece" in node.meta]


def gated(m, x):
    y = m.bn(m.conv(x))
    return m.bn2(m.conv2(F.silu(y * m.bn2.bias.view(-1, 1, 1) + y.tanh())))


def modern_block(m, x):
    y = F.layer_norm(m.conv(m.bn(x)).permute(0, 2, 3, 1), (CHANNELS,), m.bn2.weight, m.bn2.bias)
    return x + F.linear(y, m.conv2.weight.flatten(1)).permute(0, 3, 1, 2) * m.bn2.weight.view(1, -1, 1, 1)


def decoder(mode, **options):
    def wiring(m, x):
        y = m.bn(m.conv(x))
        return m.conv2(torch.cat([F.interpolate(F.max_pool2d(y, 2), scale_factor=2.0, mode=mode, **options), y], 2))

    return wiring


WIRINGS = {
    "gated": gated,
    "layer norm": modern_block,
    "nearest": decoder("nearest"),
    "bilinear": decoder("bilinear"),
    "bias and relu": lambda m, x: m.conv2(m.conv(m.bn(x)).relu_()),
    "pools": lambda m, x: F.adaptive_max_pool2d(m.conv2(F.avg_pool2d(m.bn(m.conv(x)), 2)), 1),
}
each_wiring = pytest.mark.parametrize("wiring", WIRINGS.values(), ids=WIRINGS)
STEP = st.tuples(st.sampled_from(list(STEPS)) | st.sampled_from(list(STEPS)[-9:]), st.integers(0, 3))


def only_worth(chosen):
    """The pieces whose places, modulo four, are among those chosen."""
    pick = lambda graph, parts, _: [part for index, part in enumerate(parts) if index % 4 in chosen]  # noqa: E731
    return mock.patch.object(pipeline.pieces, "worth_compiling", pick)


@given(
    st.sampled_from([2, 1, 3]),
    st.lists(STEP, min_size=3, max_size=8),
    st.lists(st.integers(1, 9), max_size=2),
    st.just(range(4)) | st.sets(st.integers(0, 3)),
)
@settings(max_examples=EXAMPLES, derandomize=EXAMPLES < 100)
def test_nothing_shows_in_a_random_module(compiled, dims, steps, outputs, chosen):
    model, x = Program(dims, [("block", 0), *steps], outputs), images(dims)
    try:
        observe(pair(Program(dims, [("block", 0), *steps], outputs), x.dtype)[1], x)
    except RuntimeError:  # It overwrites what backward needs, or views what cannot be viewed.
        assume(False)
    with only_worth(chosen):
        assert_nothing_shows(model, x)


@pytest.mark.parametrize("source", [lambda m, x: m.conv(x), lambda m, x: x * 2], ids=["bias", "product"])
def test_a_write_that_is_left_to_eager_gets_the_result_of_a_piece(monkeypatch, compiled, source):
    monkeypatch.setitem(pipeline.pieces.partition.__globals__, "MOST_NODES", 1)
    with only_worth({0}):
        assert_nothing_shows(Model(lambda m, x: source(m, m.bn(x)).add_(x)), images())
    assert len(compiled) == 2


def test_layer_scale_drop_path_and_the_residual_are_one_piece(compiled, traces):
    def wiring(m, x):
        y = m.conv(m.bn(x)) * m.bn2.weight.view(-1, 1, 1)
        return (y * torch.empty(len(y), 1, 1, 1, dtype=y.dtype, device=y.device).bernoulli_(0.5).div_(0.5)).add_(x)

    assert_nothing_shows(Model(wiring), images(), inductor=True)
    [output] = traces[0].graph.output_node().all_input_nodes
    assert all(name in output.args[0].meta["piece"]._text for name in ("add_bias", "mul_1", ".add("))


@pytest.mark.parametrize("name", WIRINGS if DEVICE == "cuda" else ["layer norm"])
def test_inductors_kernels_agree_with_eager(traces, name):
    assert_nothing_shows(Model(WIRINGS[name]), images(), 1e-6, inductor=True)
    assert set(reasons(traces)) == {None}


@each_wiring
def test_autocast_gives_eagers_forms_and_no_larger_errors(request, traces, wiring):
    if DEVICE != "cuda":
        request.getfixturevalue("compiled")
    (fused, stock), x = pair(Model(wiring), torch.float32, inductor=True), images(dtype=torch.float32, count=64)
    (ours, our_forms), (theirs, forms) = observe(fused, x, torch.float16), observe(stock, x, torch.float16)
    assert our_forms == forms and set(reasons(traces)) == {None}
    for key, name in (("outputs", 0), ("hooks", "input"), ("hooks", "conv2.weight")):
        assert (ours[key][name] - theirs[key][name]).norm() <= 0.05 * theirs[key][name].norm()


@each_wiring
def test_second_derivatives_and_repeated_backward_passes(compiled, wiring):
    def penalized(model, x):
        out = model(leaf := x.clone().requires_grad_()).sin().sum()
        [first] = torch.autograd.grad(out, leaf, retain_graph=True)
        [again] = torch.autograd.grad(out, leaf, create_graph=True)
        again.square().sum().backward()
        return first, leaf.grad, [0 * p if p.grad is None else p.grad for p in model.parameters()]

    x = images()
    torch.testing.assert_close(*[penalized(model, x) for model in pair(Model(wiring), x.dtype, inductor=True)])
    assert compiled


@each_wiring
def test_no_more_is_saved_than_without_inductor(compiled, wiring):
    def saved_bytes(model):
        seen = {}
        with torch.autograd.graph.saved_tensors_hooks(lambda t: seen.setdefault(t.data_ptr(), t), lambda t: t):
            model(images(count=8).requires_grad_())
        return sum(tensor.nbytes for tensor in seen.values() if tensor.numel() > 32)

    fused, stock = pair(Model(wiring), torch.float64, inductor=True)
    assert saved_bytes(fused) <= saved_bytes(normfuse.fuse(stock, inductor=False)) and compiled


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("inside", [False, True])
def test_a_checkpoint_recomputes_a_piece(compiled, inside, reentrant):
    def run(model, x):
        model(leaf := x.clone().requires_grad_()).sin().sum().backward()
        return leaf.grad, model.conv.weight.grad

    def outside(model):
        function = lambda x: checkpoint(model, x, use_reentrant=reentrant)  # noqa: E731
        function.conv = model.conv
        return function

    wiring = lambda m, x: checkpoint(lambda y: F.silu(m.conv(y) * y), m.bn(x), use_reentrant=reentrant)  # noqa: E731
    models, x = pair(Model(wiring if inside else gated), torch.float64, inductor=True), images()
    torch.testing.assert_close(*[run(model if inside else outside(model), x) for model in models])
    assert compiled


def test_an_unused_output_sends_no_gradient(compiled):
    def wiring(m, x):
        y = m.bn(m.conv(x)).tanh()
        return y.sigmoid(), y * m.bn2.weight.view(-1, 1, 1)

    model = pair(Model(wiring), torch.float64, inductor=True)[0]
    model.bn2.weight.register_hook(pytest.fail)
    model(images())[0].sum().backward()
    assert compiled and model.bn2.weight.grad is None and model.conv.weight.grad is not None


def test_an_input_that_eager_does_not_save_may_be_overwritten(compiled, traces):
    def step(model, x):
        out = model(given := x.clone())
        given.zero_()
        return torch.autograd.grad(out.sum(), model.conv.weight)

    model, x = Model(lambda m, x: F.silu(m.conv(m.bn(x.exp())) + x)), images()
    torch.testing.assert_close(*[step(model, x) for model in pair(model, x.dtype, inductor=True)])
    assert any("may be overwritten" in reason for reason in filter(None, reasons(traces)))


def test_a_parameter_that_forward_overwrites_is_not_saved(compiled):
    def wiring(m, x):
        with torch.no_grad():
            m.bn2.bias.clamp_(-1, 1)
        return m.conv2(m.bn(m.conv(x)) * m.bn2.bias.view(-1, 1, 1).exp())

    def two_passes(model, x):
        return torch.autograd.grad(model(x).sin().sum() + model(x * 2).sin().sum(), model.bn2.bias)

    x = images()
    torch.testing.assert_close(*[two_passes(model, x) for model in pair(Model(wiring), x.dtype, inductor=True)])


def test_results_and_gradients_share_no_memory_where_inductor_drops_a_copy(traces):
    def wiring(m, x):
        y = m.conv(x) * (m.bn.bias + m.bn2.bias.view(-1, 1).flatten()).view(-1, 1, 1)
        return y, y.clone(), x * 1.0 + 0

    fused, stock = pair(Model(wiring), torch.float64, inductor=True)
    x = images()
    for model in (fused, stock):
        for _ in range(2):
            outputs = model(x)
            (outputs[0] * outputs[1]).sum().backward()
        assert len({tensor.untyped_storage().data_ptr() for tensor in (x, *outputs)}) == 4
    torch.testing.assert_close(*[(model.bn.bias.grad, model.bn2.bias.grad) for model in (fused, stock)])
    assert set(reasons(traces)) == {None}


def test_values_that_reach_outputs_through_writes_keep_their_backward_passes_apart(compiled):
    def wiring(m, x):
        y, first, second = x.tanh(), torch.zeros_like(x), torch.zeros_like(x)
        one, other = y * m.bn.weight.view(-1, 1, 1), y * m.bn2.weight.view(-1, 1, 1)
        first[:], second[:] = one, other
        return first, second

    def passes_in_turn(model, x):
        for out in model(x):
            out.square().sum().backward()
        return model.bn.weight.grad, model.bn2.weight.grad

    x = images()
    torch.testing.assert_close(*[passes_in_turn(model, x) for model in pair(Model(wiring), x.dtype, inductor=True)])


@pytest.mark.parametrize("factor", [1.1, (1.1, 2.0), 1.5])
def test_bilinear_upsampling_by_a_fraction(compiled, factor):
    model = Model(lambda m, x: F.interpolate(m.bn(m.conv(x)), scale_factor=factor, mode="bilinear"))
    assert_nothing_shows(model, images(), inductor=True)
    assert bool(compiled) == (factor == 1.5)


def test_a_piece_is_compiled_under_anomaly_detection(compiled, traces):
    with torch.autograd.set_detect_anomaly(True):
        assert_nothing_shows(Model(gated), images(), inductor=True)
    assert reasons(traces) == [None]


def test_a_deliberate_rounding_is_not_skipped(compiled):
    assert_nothing_shows(Model(lambda m, x: m.bn(x).exp().float().double().tanh()), images(), inductor=True)
    assert len(compiled) == 2 * 2


def test_batched_gradients_and_hooks_that_change_strides(compiled):
    def gradients(model, x, grads):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().contiguous(), lambda t: t):
            out = model(x)
        [one] = torch.autograd.grad(out, x, grads[0], retain_graph=True)
        return one, torch.autograd.grad(out, x, grads, is_grads_batched=True)

    x, grads = images().requires_grad_(), torch.stack([images(), images()])
    model = Model(lambda m, x: F.gelu(m.conv2(m.conv(x)).tanh() * 2).flatten(2).exp().view_as(x))
    torch.testing.assert_close(*[gradients(model, x, grads) for model in pair(model, x.dtype, inductor=True)])
    assert compiled


def test_shapes_are_compiled_once_they_recur(compiled):
    fused, stock = pair(Model(gated), torch.float64, inductor=True)
    counts = []
    for size in (2, 3, 2, 4, 3, 3):
        x = images(count=size)
        torch.testing.assert_close(observe(fused, x)[0], observe(stock, x)[0])
        counts.append(len(compiled))
    assert counts == [2, 2, 2, 2, 2, 4]


def test_in_half_precision_a_loss_is_eagers_and_its_gradient_as_accurate(traces):
    class Focal(nn.Module):
        def forward(self, logits, targets):
            p, entropy = logits.sigmoid(), F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
            return (entropy * (1 - (p * targets + (1 - p) * (1 - targets))) ** 2).sum()

    fused, values, gradients = normfuse.fuse(Focal(), inductor=True), [], []
    # As at the start of training, where the rounding of `1 - p` has a bias.
    x = (0.01 * randn(5000, 91) - 4.6).bfloat16()
    for model, dtype in ((fused, torch.bfloat16), (Focal(), torch.bfloat16), (Focal(), torch.float64)):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=dtype != torch.float64):
            values.append(model(leaf := x.to(dtype, copy=True).requires_grad_(), torch.zeros_like(leaf)))
        gradients.append(torch.autograd.grad(values[-1], leaf, torch.full_like(values[-1], 0.7))[0])
    assert abs(values[0] / values[1] - 1) < 1e-4 and abs(values[1] / values[2] - 1) > 0.1
    assert_accurate("dx", *gradients)
    assert reasons(traces) == [None]


def test_equal_pieces_are_compiled_once(compiled, traces):
    assert_nothing_shows(nn.Sequential(Model(gated), Model(gated)), images(), inductor=True)
    assert reasons(traces) == [None, None] and len(compiled) == 2


def test_a_backward_kernel_that_fails_late_warns_and_leaves_right_gradients(monkeypatch, no_failure):
    failed, graphs = Future(), []
    failed.set_exception(OSError("ptxas"))

    def compiling(graph, *_):
        graphs.append(graph)
        return graph.forward, [] if len(graphs) % 2 else [failed]

    monkeypatch.setattr(pieces_plan, "compile_without_gradients", compiling)
    with only_worth(range(4)), pytest.warns(RuntimeWarning, match="Inductor failed with OSError: ptxas"):
        assert_nothing_shows(Model(gated), images())
    no_failure.clear()


def test_a_failure_of_inductor_warns_once_and_runs_eager(monkeypatch, no_failure):
    monkeypatch.setattr(torch._inductor, "compile", lambda *_: 1 / 0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_nothing_shows(model := Model(modern_block), images(), inductor=True)
    assert [str(w.message) for w in caught if "normfuse" in str(w.message)] == [
        "normfuse: some operators run in eager, because Inductor failed with ZeroDivisionError: division by zero"
    ]
    assert "2 left to eager: Inductor failed" in normfuse.status(model)
    no_failure.clear()


def test_the_deterministic_settings_leave_pieces_to_eager(compiled):
    model = pair(Model(gated), torch.float64, inductor=True)[0]
    model(images())
    assert "2 fused and 1 compiled by Inductor" in normfuse.status(model)
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        model(images())
    assert "may differ from run to run" in normfuse.status(model)


def test_a_model_with_no_batch_norm_keeps_its_pieces(compiled):
    model = pair(nn.Sequential(nn.Linear(6, 6), nn.Softmax(-1), nn.GELU()), torch.float64, inductor=True)[0]
    for _ in range(2):
        model(images())
    assert "0 fused and 1 compiled by Inductor" in normfuse.status(model)


def test_the_choice_follows_copies_and_can_be_changed(compiled):
    model = pair(nn.Sequential(Model(gated)), torch.float64, inductor=True)[0]
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), copy.deepcopy(model[0])):
        other(images())
        assert "Inductor" in normfuse.status(other)
    for choice in (False, None):
        normfuse.fuse(model, inductor=choice)(images())
        assert "Inductor" not in normfuse.status(model)
    with pytest.raises(TypeError, match="inductor is 'yes', but must be True, False or None"):
        normfuse.fuse(model, inductor="yes")


def test_a_piece_is_replayed(request, replays, traces):
    if DEVICE != "cuda":
        request.getfixturevalue("compiled")
    fused, stock = pair(Model(modern_block), torch.float64, inductor=True)
    for _ in range(6):
        x = images()
        torch.testing.assert_close(observe(fused, x)[0], observe(stock, x)[0])
    assert replays and set(reasons(traces)) == {None}


@pytest.mark.parametrize(("side", "expected"), [(8, 0), (256, 1)])
def test_only_large_pieces_are_worth_the_wait(monkeypatch, side, expected):
    def backend(module, inputs):
        pipeline.rewrite(module, Options(None))
        count = sum("piece" in node.meta for node in module.graph.nodes)
        return lambda *_: [torch.tensor(count)]

    monkeypatch.setattr(worth, "DEVICES", ("cpu",))
    model = nn.Sequential(nn.Conv2d(1, 64, 1, bias=False), nn.Upsample(scale_factor=2), nn.Conv2d(64, 4, 1, bias=False))
    assert torch.compile(model, backend=backend, dynamic=False)(torch.zeros(8, 1, side, side)) == expected


@given(st.tuples(*[st.integers(1, 12)] * 2), st.tuples(*[st.integers(1, 40)] * 2), st.booleans(), st.floats(1, 4))
@settings(max_examples=100)
def test_the_gathered_bilinear_gradient_is_pytorchs(inputs, outputs, align_corners, factor):
    x = randn(2, 3, *inputs, dtype=torch.float64).requires_grad_()
    for size, scale in ((outputs, None), (None, factor)):
        out = F.interpolate(x, size, scale, "bilinear", align_corners)
        grad = torch.randn_like(out)
        ours = decompositions.bilinear_backward(grad, out.shape[2:], x.shape, align_corners, scale, scale)
        torch.testing.assert_close(ours, torch.autograd.grad(out, x, grad)[0])


@given(st.tuples(*[st.integers(3, 7)] * 2), st.tuples(*[st.integers(0, 3)] * 2), st.booleans(), st.booleans())
def test_a_pool_by_axis_picks_pytorchs_pixel_among_ties_and_nans(size, padding, has_nans, ceil_mode):
    padding = tuple(min(pad, side // 2) for pad, side in zip(padding, size, strict=True))
    x = randn(2, 3, 9, 8, dtype=torch.float64).round()
    x = x.masked_fill(has_nans & (x < -1), torch.nan).requires_grad_()
    ours, theirs = wrappers.max_pool_by_axis(x, size, padding), F.max_pool2d(x, size, 1, padding, ceil_mode=ceil_mode)
    grad = torch.randn_like(theirs)
    torch.testing.assert_close(*[(out, torch.autograd.grad(out, x, grad)) for out in (ours, theirs)], equal_nan=True)


@pytest.mark.parametrize(("stride", "pools"), [(1, 2), (2, 1)])
def test_a_sliding_max_pool_is_compiled_by_axis(request, monkeypatch, traces, stride, pools):
    if DEVICE != "cuda":
        request.getfixturevalue("compiled")
    graphs, compile_graph = [], torch._inductor.compile
    monkeypatch.setattr(
        torch._inductor, "compile", lambda *given: graphs.append(given[0].code) or compile_graph(*given)
    )
    model = Model(lambda m, x: m.conv2(F.max_pool2d(m.bn(m.conv(x)).relu(), (3, 5), stride, (1, 2), ceil_mode=True)))
    model.bn = nn.Identity()
    assert_nothing_shows(model, images(), 1e-6, inductor=True)
    assert set(reasons(traces)) == {None} and graphs[0].count("aten.max_pool2d_with_indices.default") == pools


@pytest.mark.parametrize("dims", [1, 2])
@pytest.mark.parametrize("inductor", [False, True])
def test_a_global_max_pool_reads_channels_last(request, traces, dims, inductor):
    if DEVICE != "cuda":
        request.getfixturevalue("compiled")
    steps = [("block", 0), ("global max", 0)]
    assert_nothing_shows(Program(dims, steps, []), images(dims), 1e-6, inductor=inductor)
    calls = [node.meta["piece"]._text if "piece" in node.meta else str(node.target) for node in traces[0].graph.nodes]
    assert any("global_max_pool" in call for call in calls) and set(reasons(traces)) <= {None}


def test_a_second_process_finds_the_pieces_on_disk(tmp_path):
    (tmp_path / "run.py").write_text(f"""
import torch, normfuse
model = normfuse.fuse(torch.nn.Sequential(torch.nn.Tanh(), torch.nn.SiLU()), inductor=True)
model(torch.ones(8, device="{DEVICE}"))
print(*sorted(name for name in torch._dynamo.utils.counters["inductor"] if name.startswith("fxgraph_cache")))
""")
    kept = {name: value for name, value in os.environ.items() if name in ("TRITON_INTERPRET", "NORMFUSE_BACKEND")}
    results = [run_python(tmp_path / "run.py", TORCHINDUCTOR_CACHE_DIR=str(tmp_path), **kept) for _ in range(2)]
    assert [result.stdout.strip() for result in results] == ["fxgraph_cache_miss", "fxgraph_cache_hit"], results
