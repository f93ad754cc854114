"""Several threads may call one fused model, and no thread notices that another compiles."""

import contextlib
import random
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from fuse_support import Model, batch, pair, two_blocks
from replay_support import Net
from support import DEVICE

import normfuse
from normfuse.graph.capture import idle, install
from normfuse.graph.passes import pipeline
from normfuse.runtime.compat import generators
from normfuse.runtime.launch import Launch

pytestmark = pytest.mark.usefixtures("threaded")


def setters():
    return random.setstate, torch.random.set_rng_state, torch.cuda.set_rng_state


@pytest.fixture(autouse=True)
def nothing_stays_patched():
    before = setters()
    yield
    assert setters() == before


def in_another_thread(function, *arguments):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


def test_a_call_runs_in_eager_while_another_thread_traces(monkeypatch, traces, launches):
    fused, stock = (model.eval() for model in pair(Model(two_blocks)))
    x, other, meanwhile, rewrite = batch(), batch(), [], pipeline.rewrite

    def slow(*arguments):
        meanwhile.extend([in_another_thread(fused, other), len(launches), install.regions(fused)[""].latest])
        return rewrite(*arguments)

    monkeypatch.setattr(pipeline, "rewrite", slow)
    torch.testing.assert_close(fused(x), stock(x))
    assert torch.equal(meanwhile[0], stock(other))
    assert meanwhile[1:] == [0, "plain Python: another thread was tracing it"]
    launches.clear()
    torch.testing.assert_close(in_another_thread(fused, other), stock(other))
    assert launches and len(traces) == install.regions(fused)[""].records[False].traces == 1


def test_steps_in_eager_beside_a_trace_raise_no_warning(monkeypatch, recwarn):
    fused, rewrite = pair(Model(two_blocks))[0].eval(), pipeline.rewrite

    def slow(*arguments):
        for _ in range(idle.STEPS):
            in_another_thread(lambda: fused(batch()).sum().backward())
        return rewrite(*arguments)

    monkeypatch.setattr(pipeline, "rewrite", slow)
    fused(batch())
    assert fused.bn.weight.grad is not None and not [one for one in recwarn if "normfuse" in str(one.message)]


def branches(m, x):
    y = two_blocks(m, x)
    return y if y.sum().item() > 0 else -y


@pytest.mark.parametrize("kind", ["whole", "with gradients", "hooked", "with a graph break"])
def test_eight_threads_start_at_once_with_mixed_batch_sizes(launches, traces, kind):
    model = Model(branches if kind == "with a graph break" else two_blocks)
    if kind == "hooked":
        model.register_forward_pre_hook(lambda module, inputs: time.sleep(0.001))
        model.register_forward_hook(lambda module, inputs, out: 2 * out)
    fused, stock = (one.eval() for one in pair(model))
    requests = [batch(1 + number % 3) for number in range(48)]
    serve = torch.inference_mode(kind != "with gradients")(fused)
    with warnings.catch_warnings(record=True) as caught, ThreadPoolExecutor(8) as pool:
        for _ in range(4):
            answers = list(pool.map(serve, requests))
            torch.testing.assert_close(answers, [stock(x).detach() for x in requests])
    assert not [warning for warning in caught if "normfuse" in str(warning.message)]
    assert len(traces) <= 3 or kind == "with a graph break"  # There the parts are traced too.
    for x in requests[:3]:
        launches.clear()
        serve(x)
        assert launches


def draw():
    return random.random(), *(torch.rand((), dtype=torch.float64, device=one).item() for one in {"cpu", DEVICE})


@contextlib.contextmanager
def another_thread_draws():
    """It must get the numbers that it would get alone, so the code inside may neither draw nor rewind."""
    drawn, done = [], threading.Event()

    def seed():
        random.seed(1)
        torch.manual_seed(1)

    def go_on():
        while not done.wait(0.002):
            drawn.append(draw())

    seed()
    with ThreadPoolExecutor(1) as pool:
        drawing = pool.submit(go_on)
        try:
            yield
        finally:
            done.set()
    drawing.result()
    drawn.append(draw())
    seed()
    assert len(drawn) > 5 and drawn == [draw() for _ in drawn]


@pytest.mark.parametrize("inductor", [False, True])
def test_compiling_leaves_other_threads_random_numbers_alone(fresh_plans, inductor):
    model = Net(lambda m, x, y: (y.sin() * y).softmax(1) + y.cos(), dropout=0.0).to(DEVICE)
    fused, x = normfuse.fuse(model, inductor=inductor), batch().float()
    with another_thread_draws():
        fused(x).square().sum().backward()
    assert ("compiled by Inductor" if inductor else "2 fused") in normfuse.status(fused)


def test_so_do_frames_that_are_not_traced():
    fused, x = pair(Model(branches))[0].eval(), batch()
    generators._restores_after_callbacks.cache_clear()
    with torch.compiler.set_stance("force_eager"):  # It must not mislead the look at what Dynamo does.
        fused(x)
    with another_thread_draws():
        for _ in range(20):
            fused(x)


def test_ctrl_c_before_dynamo_restores_the_generator_leaves_its_setter_working():
    def interrupted(m, x):
        generators._PYTHONS.ignore_next()
        raise KeyboardInterrupt

    fused = pair(Model(torch.compiler.disable(interrupted)))[0]
    with pytest.raises(KeyboardInterrupt):
        fused(batch())
    state, first = random.getstate(), random.random()
    random.setstate(state)
    assert random.random() == first


def test_a_trace_reads_no_gradient(monkeypatch):
    """PyTorch crashes if one thread reads `.grad` while another's `zero_grad` frees it."""
    fused, _ = pair(Model(two_blocks))
    read, getter = [], torch.Tensor.grad.__get__
    real = set(map(id, fused.parameters()))
    monkeypatch.setattr(torch.nn.Parameter, "grad", property(lambda t: read.append(id(t)) or getter(t)), raising=False)
    with torch.no_grad():
        fused(batch())
    assert real.isdisjoint(read) and install.regions(fused)[""].latest.startswith("2 fused")


def test_threads_with_mixed_sizes_trace_nothing_again(monkeypatch, traces):
    monkeypatch.setattr(Launch, "__call__", lambda *_, **__: None)
    fused, inputs, interval = pair(Model(two_blocks).eval())[0], list(map(batch, (1, 2))), sys.getswitchinterval()
    answer = torch.no_grad()(fused)
    list(map(answer, inputs))
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(8) as workers:
            list(workers.map(answer, inputs * 500))
    finally:
        sys.setswitchinterval(interval)
    assert len(traces) == 2
