"""Norms are fused however a script reaches them, and `status` says what became of each region."""

import contextlib
import copy
import gc
import io
import logging
import threading
import types
import warnings

import pytest
import replay_support
import torch
from fuse_support import Model, assert_same_step, batch, pair, two_blocks
from support import DEVICE, randn
from torch import nn

import normfuse
from normfuse.graph.capture import idle, install, trial
from normfuse.graph.capture.runner import Runner
from normfuse.runtime import progress
from normfuse.runtime.launch import Launch


def matcher(y):
    return y[y > y.mean().item()].square().sum()


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(Model(two_blocks), Model(two_blocks))
        self.head = nn.Conv2d(4, 2, 1)

    def features(self, x):
        return self.backbone(x)

    def forward(self, x):
        return matcher(self.head(self.backbone(x)))


def called(model):
    return {name: region.latest for name, region in install.regions(model).items() if region.calls}


@pytest.mark.parametrize(
    ("reach", "regions"),
    [
        (lambda m: m, ["", "backbone"]),
        (lambda m: m.forward, ["backbone"]),
        (lambda m: m.features, ["backbone"]),
        (lambda m: m.backbone[1], ["backbone.1"]),
        (lambda m: m.backbone[1].bn, ["backbone.1.bn"]),
    ],
    ids=["call", "forward", "method", "child", "norm"],
)
def test_the_outermost_part_that_traces_whole_is_the_region(launches, traces, capfd, reach, regions):
    models, found = pair(Detector()), []
    for x in (batch(), batch()):
        for model in models:
            reach(model)(x).sin().sum().backward()
            found.append(([parameter.grad for parameter in model.parameters()], model.state_dict()))
        torch.testing.assert_close(*found[-2:])
    assert launches and list(called(models[0])) == regions
    [graph] = traces
    assert "square" not in graph.code and not capfd.readouterr().err


def test_around_its_own_norms_a_forward_is_traced_in_pieces_but_its_loss_is_not(traces):
    def wiring(m, x):
        y = torch.relu(m.bn(x))
        return torch.relu(m.bn2(y * matcher(y)) + y)

    fused, stock = pair(Model(wiring))
    assert_same_step(fused, stock, batch())
    assert len(traces) == 2 and not any("square" in graph.code for graph in traces)
    assert called(fused)[""].startswith("2 fused in 2 graphs")


def test_a_method_that_traces_whole_is_captured_though_forward_does_not(traces):
    class WithLoss(Detector):
        def forward(self, x):
            return self.loss(x) if isinstance(x, dict) else self.predict(x)

        def predict(self, x):
            for layer in self.backbone:
                x = layer(x)
            return x

        def scaled(self, y):
            return y * 2

        def loss(self, batch):
            return matcher(self.scaled(self.forward(batch["images"])))

    models = pair(WithLoss())
    for x in (batch(), batch(), batch()):
        for model in models:
            model({"images": x}).backward()
    torch.testing.assert_close(*([parameter.grad for parameter in model.parameters()] for model in models))
    assert list(called(models[0])) == [""] and called(models[0])[""].startswith("4 fused,") and len(traces) == 2


def test_a_part_that_was_replaced_after_fuse_gets_a_region():
    fused = normfuse.fuse(Detector().to(DEVICE, torch.float64))
    fused.backbone = Model(two_blocks).to(DEVICE, torch.float64)
    fused(batch())
    assert called(fused)["backbone"].startswith("2 fused")


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_copies_and_unfuse_cover_every_region(launches, duplicate):
    fused, stock = pair(Detector())
    other = duplicate(fused)
    assert install.regions(other).keys() == install.regions(fused).keys()
    other.features(batch())
    assert launches and list(called(other)) == ["backbone"] and not called(fused)
    normfuse.unfuse(other)
    assert [vars(part).keys() for part in other.modules()] == [vars(part).keys() for part in stock.modules()]


def test_images_of_changing_height_and_then_width_are_traced_twice(traces):
    fused, stock = pair(Model(two_blocks))
    for size in [(4, 4), (5, 4), (5, 6), (7, 7), (3, 8)]:
        assert_same_step(fused, stock, randn(2, 4, *size, dtype=torch.float64))
    assert len(traces) == 2


def test_a_detector_with_changing_sizes_settles_silently(monkeypatch, traces, caplog):
    from torchvision.models import detection, resnet

    monkeypatch.setattr(Launch, "__call__", lambda self, out=None, **named: out is None or out.zero_())
    trunk = resnet.ResNet(resnet.BasicBlock, [1, 1, 1, 1])
    trunk.layer3 = trunk.layer4 = nn.Identity()
    backbone = detection.backbone_utils.BackboneWithFPN(trunk, {"layer1": "0", "layer2": "1"}, [64, 128], 8)
    anchors = detection.rpn.AnchorGenerator(((8,), (16,), (32,)), ((1.0,),) * 3)
    model = detection.FasterRCNN(backbone, 3, 64, 160, rpn_anchor_generator=anchors, box_batch_size_per_image=4)
    normfuse.fuse(model.to(DEVICE))
    with warnings.catch_warnings(record=True) as warned:
        for count, size in enumerate([(64, 64), (64, 96), (128, 64), (64, 160), (96, 64)], 1):
            boxes = torch.tensor([[4.0, 4, 30, 40]] * count, device=DEVICE)
            with torch.no_grad():
                model([randn(3, *size)] * 2, [{"boxes": boxes, "labels": boxes.new_ones(count).long()}] * 2)
    # The head gets its images in a list, so it is traced again for their width, and again for their height.
    assert len(traces) == 6 and list(called(model)) == ["", "backbone", "rpn", "rpn.head"], called(model)
    assert not warned and not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_status_says_what_the_latest_calls_did(monkeypatch, replays, capsys):
    fused, stock = pair(Detector())
    assert "not fused" in normfuse.status(stock) and "has been called" in normfuse.status(fused)
    for expected in ("4 fused, not replayed: it has not been called often enough", "4 fused, replayed"):
        fused(batch()).backward()
        capsys.readouterr()
        text = normfuse.status(fused)
        _, root, backbone = text.splitlines()
        assert capsys.readouterr().out == text + "\n" and expected in backbone
        assert "plain Python: it does not trace in one piece" in root and "test_regions.py" in root
    monkeypatch.setenv("NORMFUSE_BACKEND", "torch")
    fused(batch())
    assert "eager: NORMFUSE_BACKEND is torch" in normfuse.status(fused)


def test_status_keeps_the_modes_apart_counts_traces_and_drops_stale_rows(monkeypatch):
    fused, _ = pair(Detector())
    for size in (2, 2, 3):
        fused(batch(size))
    fused.eval()(batch())
    rows = {(row.name, row.mode): row for row in normfuse.status(fused).regions}
    assert [(row.calls, row.traces, row.state) for key, row in rows.items() if key[0] == "backbone"] == [
        (3, 2, "fused"),
        (1, 1, "fused"),
    ]
    assert rows["", "training"].state == "plain Python" and all(row.compile_seconds > 0 for row in rows.values())
    fused(batch())
    assert normfuse.status(fused).regions[-1].compile_seconds == rows["backbone", "evaluation"].compile_seconds
    with normfuse.disabled():
        fused(batch())
    assert {(row.name, row.mode) for row in normfuse.status(fused).regions} == rows.keys() - {
        ("backbone", "evaluation")
    }


def test_mixing_fuse_and_torch_compile_points_to_the_backend(monkeypatch):
    monkeypatch.setattr(idle, "STEPS", 1)
    compiled = torch.compile(fused := pair(Model(two_blocks))[0], backend="eager")
    with pytest.warns(RuntimeWarning, match='backend="normfuse"'):
        compiled(batch()).sum().backward()
    assert 'backend="normfuse"' in normfuse.status(fused)
    with pytest.raises(ValueError, match='backend="normfuse"'):
        normfuse.fuse(compiled)


@pytest.mark.parametrize("fuses", [False, True])
def test_it_warns_once_if_nothing_is_fused_after_some_steps(monkeypatch, fuses):
    monkeypatch.setattr(idle, "STEPS", 3)
    fused, _ = pair(Detector())
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        for step in range(6):
            fused.head(fused.backbone(batch()) if fuses else batch()).sum().backward()
            ours = [str(warning.message) for warning in warned if "normfuse" in str(warning.message)]
            assert len(ours) == (step >= 2 and not fuses)
    assert fuses or "nothing in Detector has been fused" in ours[0]


def test_a_model_with_nothing_to_fuse_is_traced_only_once(traces):
    fused, stock = pair(nn.Sequential(nn.Conv2d(4, 4, 1), nn.Softplus()))
    for size in (2, 3, 4):
        assert_same_step(fused, stock, batch(size))
    assert len(traces) == 1 and called(fused) == {"": "plain Python: it has nothing to fuse"}


@pytest.fixture
def timed(monkeypatch, launches):
    """Runs steps under a clock by which a fused one takes 1. Returns "f" or "e" for each, and the last status."""
    now = [0.0]

    class Watch:
        def __init__(self):
            self.start = now[0]

        def stop(self):
            self.gpu_seconds = lambda seconds=now[0] - self.start: seconds

    recorder = replay_support.StandIn()
    recorder.stopwatch = Watch
    monkeypatch.setattr(
        Runner, "unreplayed_on", lambda self: recorder if self.ran.graphs and not self.prospects()[1] else None
    )
    monkeypatch.setattr(trial, "backend", types.SimpleNamespace(**vars(trial.backend) | {"backend": lambda: "auto"}))
    for name, value in {"PATIENCE": 2, "BLOCK": 4, "FIRST_PAUSE": 6}.items():
        monkeypatch.setattr(trial, name, value)
    monkeypatch.setattr(threading, "main_thread", threading.current_thread)

    def run(eager_cost, sizes, model=None):
        (fused, stock), history = pair(model or Model(two_blocks)), ""
        for size in sizes:
            assert_same_step(fused, stock, batch(size))
            history += "e" if called(fused)[""].startswith("eager") else "f"
            now[0] += eager_cost if any(way.startswith("eager") for way in called(fused).values()) else 1
        return history, called(fused)[""]

    return run


@pytest.mark.parametrize(
    ("eager_cost", "deterministic", "expected"),
    [
        (0.7, False, "fff eee eeeeee ff e"),
        (3.0, False, "fff eee ffffff ff e"),
        (0.9, False, "fff eeeeffffeeeeffff ee"),
        (1.1, False, "fff eeeeffffeeeeffff ff"),
        (0.7, True, "fff ffff"),
    ],
)
def test_a_region_steps_aside_where_eager_is_faster(monkeypatch, timed, eager_cost, deterministic, expected):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", deterministic)
    history, status = timed(eager_cost, [3] * len(expected.replace(" ", "")))
    assert history == expected.replace(" ", "") and ("eager took 90% of" in status) == (eager_cost == 0.9)


def test_shapes_that_come_again_are_replayed_although_eager_wins_on_new_ones(monkeypatch, timed, replays):
    monkeypatch.setattr(trial, "FIRST_PAUSE", 100)
    history, _ = timed(0.5, [*range(2, 11), 10, 10, 10, 11, 10])
    assert history.endswith("eeeffef") and len(replays) == 2


class Reading(nn.Sequential):
    def forward(self, x):
        return super().forward(x / x.std().item())


@pytest.mark.parametrize(("eager_cost", "ending"), [(0.5, "feeefeeeff"), (2.0, "fffffffff")])
def test_plain_python_seldom_asks_its_parts_about_new_shapes_once_all_chose_eager(
    monkeypatch, timed, eager_cost, ending
):
    monkeypatch.setattr(trial, "FIRST_PAUSE", 100)
    monkeypatch.setattr(trial, "REST", 3)
    history, _ = timed(eager_cost, [*range(2, 17), 16, 16], Reading(Model(two_blocks), Model(two_blocks)))
    assert history.endswith(ending)


@pytest.mark.parametrize(("terminal", "delay", "shown"), [(True, 0, True), (True, 600, False), (False, 0, False)])
def test_a_long_first_call_shows_a_line_on_a_terminal(monkeypatch, terminal, delay, shown):
    monkeypatch.setattr(progress, "DELAY_SECONDS", delay)
    monkeypatch.setenv("TERM", "xterm")
    model, texts = pair(Model(two_blocks))[0], []
    for _ in range(2):
        with contextlib.redirect_stderr(io.StringIO()) as stream:
            stream.isatty = lambda: terminal
            model(batch())
        texts.append(stream.getvalue())
    assert ("normfuse is compiling" in texts[0]) == bool(texts[0]) == shown and not texts[1]


@pytest.mark.parametrize("enabled", [True, False])
def test_the_garbage_collector_is_left_as_it_was_found(enabled):
    fused = pair(Model(two_blocks))[0]
    gc.enable() if enabled else gc.disable()
    try:
        with pytest.raises(RuntimeError):
            fused(batch()[:, :3])
        fused(batch())
        assert gc.isenabled() == enabled
    finally:
        gc.enable()


class Initializing(nn.Sequential):
    scale = None

    def forward(self, x):
        if self.scale is None:
            with threading.Lock():
                self.scale = x.std().item()
        return super().forward(x) / self.scale


def test_a_break_in_the_first_call_alone_does_not_split_the_model():
    fused, stock = pair(Initializing(Model(two_blocks), Model(two_blocks)))
    for expected in (["", "0", "1"], [""], [""]):
        assert_same_step(fused, stock, batch())
        rows = normfuse.status(fused).regions
        assert [row.name for row in rows] == expected and rows[-1].state == "fused"


class Dropping(nn.ModuleList):
    def forward(self, x):
        for block in self:
            x = x if torch.rand([]) < 0.3 else block(x)
        return x


def test_equal_blocks_share_a_trace_and_keep_their_own_weights_and_recordings(traces, replays):
    fused, stock = pair(Dropping([Model(two_blocks, eps=1e-3 if place == 2 else 1e-5) for place in range(5)]))
    for seed in range(6):
        x, found = batch(), []
        for model in (fused, stock):
            torch.manual_seed(seed)
            model(x).sin().sum().backward()
            found.append(([p.grad for p in model.parameters()], model.state_dict()))
        torch.testing.assert_close(*found)
    rows = [row for row in normfuse.status(fused).regions if row.name]
    # One for an input with no gradient, and one for the other eps.
    assert len(traces) == 3 and len(rows) == 5 and all(row.replayed for row in rows)


def test_a_transformers_layers_are_regions_although_they_have_no_kernel_of_ours(replays):
    layers = [nn.TransformerEncoderLayer(6, 2, 8, 0.1, batch_first=True) for _ in range(3)]
    fused, stock = pair(Dropping(layers))
    for _ in range(3):
        assert_same_step(fused, stock, batch().flatten(2))
    assert replays and all(row.replayed for row in normfuse.status(fused).regions if row.name)
