"""`skip`, `replay`, `layout`, `inductor`, an `unfuse` of a part, `disabled` and the log."""

import copy
import io
import logging
import threading

import pytest
import torch
import torch.distributed as dist
from fuse_support import Model, assert_same_step, batch, pair, step, two_blocks
from replay_support import Net, recordings
from support import randn
from torch import nn
from torch.utils.checkpoint import checkpoint

import normfuse
from normfuse.graph.ir.fusion import fusions
from normfuse.graph.passes.layout.rules import MOVED
from normfuse.graph.replay import clock
from normfuse.ops.chain import function


def blocks():
    return nn.Sequential(Model(two_blocks), Model(two_blocks), nn.GroupNorm(2, 4), nn.Linear(3, 3))


@pytest.fixture
def fused_norms(monkeypatch):
    """Returns the names of the norms that kernels ran in one step."""
    seen, run = [], function.run
    monkeypatch.setattr(function, "run", lambda plan, t: seen.append(t.bias) or run(plan, t))

    def names(model):
        inner = getattr(model, "module", model)
        seen.clear()
        step(model, batch())
        return {name for name, part in inner.named_modules() if any(getattr(part, "bias", 0) is b for b in seen)}

    return names


ALL = {"0.bn", "0.bn2", "1.bn", "1.bn2", "2"}


@pytest.mark.parametrize(
    ("skip", "left_out"),
    [
        (lambda m: ["0.bn"], {"0.bn"}),
        (lambda m: "1", {"1.bn", "1.bn2"}),
        (lambda m: ["*.bn2", "3"], {"0.bn2", "1.bn2"}),
        (lambda m: m[0], {"0.bn", "0.bn2"}),
        (lambda m: iter([nn.GroupNorm, m[1].bn]), {"2", "1.bn"}),
        (lambda m: [nn.LSTM], set()),
        (lambda m: [""], ALL),
    ],
    ids=["name", "bare name", "pattern", "bare module", "class and module", "absent class", "all"],
)
def test_skipped_parts_run_in_eager_and_the_others_fused(fused_norms, skip, left_out):
    fused, stock = pair(blocks())
    assert_same_step(normfuse.fuse(fused, skip=skip(fused)), stock, batch())
    assert fused_norms(fused) == ALL - left_out
    report = normfuse.explain(fused, batch())
    assert {entry.name: entry.reason for entry in report.skipped} == dict.fromkeys(left_out, "it is skipped")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"skip": ["0.bn", "0.bm"]}, ValueError, "'0.bm', which matches no name.*try .*'0.bn'"),
        ({"skip": [nn.ReLU()]}, ValueError, "ReLU that is no part"),
        ({"skip": [int]}, TypeError, "may have only modules"),
        ({"skip": 3}, TypeError, "may have only modules"),
        ({"replay": 0}, TypeError, "replay is 0"),
        ({"layout": "nhwc"}, TypeError, "layout is 'nhwc'"),
    ],
)
def test_a_wrong_option_changes_nothing(options, error, message):
    model = blocks()
    before = [set(vars(part)) for part in model.modules()]
    with pytest.raises(error, match=message):
        normfuse.fuse(model, **options)
    assert [set(vars(part)) for part in model.modules()] == before


def test_an_unfused_part_stays_out_until_it_is_fused_again(fused_norms):
    fused, stock = pair(blocks())
    assert fused_norms(fused) == ALL
    assert normfuse.unfuse(fused[1]) is fused[1]
    assert fused_norms(fused) == fused_norms(fused) == ALL - {"1.bn", "1.bn2"}
    torch.save(fused[1].bn, file := io.BytesIO())
    assert b"normfuse" not in file.getvalue()
    normfuse.fuse(fused[1])
    assert fused_norms(fused) == ALL
    normfuse.unfuse(normfuse.fuse(fused, skip=["2"]))
    assert [vars(part).keys() for part in fused.modules()] == [vars(part).keys() for part in stock.modules()]


def test_a_part_with_no_norm_can_be_unfused_too(traces):
    fused, _ = pair(blocks())
    fused(batch())
    normfuse.unfuse(fused[3])
    fused(batch())
    assert ["linear" in graph.code for graph in traces[:2]] == [True, False] and "linear" not in traces[-1].code


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.fixture
def in_ddp(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")

    def wrap(model):
        dist.init_process_group("gloo", init_method=(tmp_path / "store").as_uri(), rank=0, world_size=1)
        return nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)

    yield wrap
    if dist.is_initialized():
        dist.destroy_process_group()


@pytest.fixture(params=["itself", "deepcopy", "pickle", "DDP"])
def through(request, in_ddp):
    return {"itself": lambda m: m, "deepcopy": copy.deepcopy, "pickle": saved_and_loaded, "DDP": in_ddp}[request.param]


def test_skip_holds(fused_norms, through):
    model = normfuse.fuse(pair(blocks())[1], skip=["0.bn2", nn.GroupNorm])
    normfuse.unfuse(model[1].bn)
    assert fused_norms(through(model)) == {"0.bn", "1.bn2"}


def identity(m, x, y):
    return y


@pytest.mark.parametrize("replay", [True, False])
def test_replay_holds_and_wins_over_the_environment(monkeypatch, replays, through, replay):
    monkeypatch.setenv("NORMFUSE_REPLAY", str(int(not replay)))
    monkeypatch.setattr(clock, "CPU_SHARE", 1e9 if replay else 0)
    model = through(normfuse.fuse(pair(Net(identity))[1], replay=replay))
    for _ in range(3):
        step(model, batch())
    assert len(replays) == 2 * replay and len(recordings(getattr(model, "module", model))) == replay


@pytest.mark.parametrize("layout", [True, False])
def test_layout_holds_and_wins_over_the_environment(monkeypatch, traces, through, layout):
    monkeypatch.setenv("NORMFUSE_SKIP_PASSES", "move_to_channels_last" * layout)
    # A convolution on its own is not worth moving.
    stock = pair(nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), *[nn.BatchNorm2d(4)] * (not layout)))[1]
    model, x = through(normfuse.fuse(copy.deepcopy(stock), layout=layout)), batch()
    torch.testing.assert_close(step(model, x)["dx"], step(stock, x)["dx"])
    assert any(MOVED in node.meta for node in traces[0].graph.nodes) == layout
    assert len(fusions(traces[0].graph)) == (not layout)


@pytest.mark.parametrize("inductor", [True, False])
def test_inductor_holds(monkeypatch, traces, through, inductor):
    monkeypatch.setattr(torch._inductor, "compile", lambda graph, *_: graph.forward)
    model = nn.Sequential(nn.BatchNorm2d(4), nn.Softplus(), nn.Tanh())
    step(through(normfuse.fuse(pair(model)[1], inductor=inductor)), batch())
    assert any("piece" in node.meta for node in traces[0].graph.nodes) == inductor


def test_disabled_holds_for_one_thread_and_ends(launches, through):
    model, counts = through(pair(blocks())[0]), []
    with pytest.raises(KeyError), normfuse.disabled():
        with normfuse.disabled():
            step(model, batch())
        normfuse.batch_norm(randn(3, 4), None, None, training=True)
        normfuse.normalize(randn(3, 4))
        assert not launches and "normfuse.disabled()" in normfuse.status(model)
        thread = threading.Thread(
            target=lambda: counts.append(normfuse.normalize(randn(3, 4)) is None or len(launches))
        )
        thread.start(), thread.join()
        raise KeyError
    step(model, batch())
    assert counts == [1] and len(launches) > 5


@pytest.mark.parametrize("backward_is_disabled", [False, True])
@pytest.mark.parametrize("make", [blocks, lambda: normfuse.nn.BatchNormAct(nn.BatchNorm2d(4), "silu")])
def test_a_checkpoint_recomputes_as_it_computed(launches, make, backward_is_disabled):
    model, x = pair(make())[0], batch().requires_grad_()
    with normfuse.disabled():
        eager = checkpoint(model, x, use_reentrant=False)
    fused, grad, found = checkpoint(model, x, use_reentrant=False), batch(), []
    for out in (eager, fused):
        launches.clear()
        with normfuse.disabled() if backward_is_disabled else torch.enable_grad():
            found.append(torch.autograd.grad(out, x, grad))
        assert bool(launches) == (out is fused)
    torch.testing.assert_close(*found)


def test_the_log_says_what_is_traced_compiled_recorded_and_given_up(monkeypatch, replays, caplog):
    monkeypatch.setattr(torch._inductor, "compile", lambda graph, *_: graph.forward)
    model = normfuse.fuse(pair(nn.Sequential(Net(), nn.Tanh()))[1], inductor=True, skip="1")
    with caplog.at_level(logging.INFO, "normfuse"):
        for _ in range(3):
            step(model, batch())
        monkeypatch.setenv("NORMFUSE_BACKEND", "torch")
        for _ in range(2):
            model(batch())
    lines = [record.getMessage() for record in caplog.records if record.name == "normfuse"]
    expected = ["Sequential: graph break: a Tanh that is skipped", "Net: tracing forward", "Net: recorded CUDA graphs"]
    for start in (*expected, "Sequential: runs in eager: NORMFUSE_BACKEND is torch"):
        assert sum(line.startswith(start) for line in lines) == 1, lines
    assert any(line.startswith("compiling a piece") for line in lines)


def test_a_part_that_is_fused_with_other_options_keeps_them_until_the_whole_is_fused_again(replays):
    fused, stock = pair(nn.Sequential(Net(dropout=0), nn.BatchNorm1d(5), nn.SiLU()))
    assert_same_step(fused, stock, batch())
    normfuse.fuse(fused[0], replay=False)
    for model in (fused, copy.deepcopy(fused)):
        twin = normfuse.unfuse(copy.deepcopy(model))
        for _ in range(3):
            assert_same_step(model, twin, batch())
        rows = {row.name: row for row in normfuse.status(model).regions}
        assert rows["0"].state == "fused" and "replay=False" in rows["0"].detail and not replays
    for _ in range(3):
        step(normfuse.fuse(fused), batch())
    assert replays and [row.name for row in normfuse.status(fused).regions] == [""]
