"""How the commands load a model by its name, and what they say of one that fails."""

import json
import sys

import pytest
import torch
import torchvision
from cli_support import MODEL_FILE
from support import DEVICE

from normfuse.bench import loading
from normfuse.cli import main
from normfuse.runtime.launch import Launch

PACKAGE_FILE = """
from torch import nn
from .layers import norm

class Net(nn.Module):
    def __init__(self, width, kind="relu", shift=0):
        super().__init__()
        self.table, self.bn, self.kind, self.shift = nn.Embedding(2, width), norm(width), kind, shift

    def forward(self, x, tokens):
        return getattr(self.bn(x + self.table(tokens) + self.shift), self.kind)()
"""


@pytest.mark.parametrize("name", ["ours.nets.net:Net", "ours/nets/net.py:Net", "ours/loose/net.py:Net"])
def test_a_model_may_be_in_a_package_and_take_arguments(tmp_path, monkeypatch, capsys, name):
    for folder in ("nets", "loose"):
        (tmp_path / "ours" / folder).mkdir(parents=True)
        (tmp_path / "ours" / folder / "net.py").write_text(PACKAGE_FILE, encoding="utf-8-sig")
        (tmp_path / "ours" / folder / "layers.py").write_text("from torch.nn import BatchNorm1d as norm")
    for folder in ("ours", "ours/nets"):
        (tmp_path / folder / "__init__.py").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    for module in [module for module in sys.modules if module.partition(".")[0] == "ours"]:
        del sys.modules[module]
    arguments = ["--arg", "6", "--arg", "kind=tanh", "--arg", "shift=0.5", "--input", "5x6", "--input", "5:int64"]
    assert main(["explain", name, *arguments]) == 0
    assert "on 5x6, 5, " in (out := capsys.readouterr().out) and "batch_norm + tanh: bn" in out


@pytest.mark.parametrize("name", ["Net", "build"])
def test_a_class_without_get_inputs_gets_images(class_file, tmp_path, launches, name):
    options = ["--batch", "3", "--size", "6", "--no-compile", "--json", str(tmp_path / "out.json")]
    assert main(["bench", "model", f"{class_file}:{name}", *options]) == 0
    result = json.loads((tmp_path / "out.json").read_text())
    assert launches and (result["model"], result["input_shapes"]) == (f"nets.py:{name}", [[3, 3, 6, 6]])


def test_a_class_uses_the_files_inputs(tmp_path, capsys):
    (tmp_path / "model.py").write_text(MODEL_FILE.replace("Model", "Net"))
    assert main(["explain", f"{tmp_path}/model.py:Net"]) == 0
    assert "model.py:Net on 16x8, " in capsys.readouterr().out


@pytest.mark.parametrize(
    ("suffix", "message"),
    [
        ("", "try nets.py:Net, nets.py:Wide"),
        (":", "does not define a class or function ''"),
        (":net", "does not define a class or function 'net'"),
        (":Wide", "with no --arg or get_init_inputs, raised TypeError"),
        (":number", "must be a torch.nn.Module"),
    ],
)
def test_a_wrong_class_gets_one_line(class_file, capsys, suffix, message):
    assert main(["explain", class_file + suffix]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.fixture
def no_downloads(monkeypatch):
    monkeypatch.setattr(torchvision.models.WeightsEnum, "get_state_dict", lambda *_, **__: pytest.fail("a download"))


@pytest.mark.parametrize(
    ("name", "size", "shape", "output"),
    [
        ("maskrcnn_resnet50_fpn", 32, (2, 3, 32, 32), "loss_mask"),
        ("keypointrcnn_resnet50_fpn", 32, (2, 3, 32, 32), "loss_keypoint"),
        ("ssdlite320_mobilenet_v3_large", None, (2, 3, 320, 320), "bbox_regression"),
        ("lraspp_mobilenet_v3_large", 32, (2, 3, 32, 32), "out"),
        ("mc3_18", 16, (2, 3, 16, 16, 16), 0),
    ],
)
def test_torchvisions_other_models_take_their_inputs(no_downloads, name, size, shape, output):
    workload = loading.load(f"torchvision:{name}", loading.Request(size))
    workload.place(DEVICE, channels_last=True)
    if heads := getattr(workload.model, "roi_heads", None):
        heads.fg_bg_sampler.batch_size_per_image = 4
    inputs = workload.inputs(2)
    assert inputs[0].shape == shape and inputs[0].stride(1) == 1
    with torch.no_grad():
        result = workload.model(*inputs)[output]
    assert result.isfinite().all() and result.any()


@pytest.fixture
def tiny_detector(monkeypatch):
    detection, nn = torchvision.models.detection, torch.nn
    backbone = nn.Sequential(nn.Conv2d(3, 8, 3, 8), nn.BatchNorm2d(8), nn.SiLU())
    backbone.out_channels = 8
    model = detection.FasterRCNN(
        backbone,
        rpn_anchor_generator=detection.anchor_utils.AnchorGenerator(((16,),), ((1.0,),)),
        box_roi_pool=torchvision.ops.MultiScaleRoIAlign(["0"], 1, 1),
        box_head=detection.faster_rcnn.TwoMLPHead(8, 8),
        box_predictor=detection.faster_rcnn.FastRCNNPredictor(8, 2),
    )
    monkeypatch.setattr(torchvision.models, "get_model", lambda *_, **__: model)
    return ["torchvision:fasterrcnn_resnet50_fpn", "--size", "32", "--batch", "2"]


@pytest.mark.parametrize("mode", [[], ["--eval"]], ids=["training", "inference"])
def test_a_detector_is_explained_and_timed(tiny_detector, tmp_path, capsys, mode):
    assert main(["explain", *tiny_detector, *mode]) == 0
    assert "1 of 1 chains fused" in capsys.readouterr().out
    assert main(["bench", "model", *tiny_detector, *mode, "--no-compile", "--json", str(tmp_path / "out.json")]) == 0
    assert "on 2x3x32x32" in (out := capsys.readouterr().out) and "The errors are the backbone's" in out
    assert json.loads((tmp_path / "out.json").read_text())["input_shapes"] == [[2, 3, 32, 32]]


def test_a_wrong_detector_is_not_timed(tiny_detector, monkeypatch, capsys):
    monkeypatch.setattr(Launch, "__call__", lambda *args, **named: None)
    assert main(["bench", "model", *tiny_detector, "--no-compile"]) == 1
    assert "backbone is not timed" in capsys.readouterr().err


@pytest.mark.parametrize("source", ["def broken(:", "raise SystemExit", MODEL_FILE.replace("16, 8", "16, 9")])
def test_a_broken_file_gets_one_line(tmp_path, capsys, source):
    (tmp_path / "model.py").write_text(source)
    assert main(["explain", str(tmp_path / "model.py")]) == 1
    assert len(capsys.readouterr().err.splitlines()) == 1


COMMANDS = {"explain": ["explain"], "verify": ["verify"], "bench": ["bench", "model", "--no-compile"]}


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize(
    ("statement", "options", "message"),
    [
        ("{}['absent']", [], "without normfuse, model.py raised KeyError: 'absent'"),
        ("raise type('Custom', (Exception,), {})()", [], "raised Custom"),
        ("1 / self.training", ["--eval"], "raised ZeroDivisionError"),
    ],
)
def test_a_forward_that_raises_gets_one_line(tmp_path, capsys, command, statement, options, message):
    (tmp_path / "model.py").write_text(MODEL_FILE.replace("return torch.relu", f"{statement}; return torch.relu"))
    assert main([*COMMANDS[command], str(tmp_path / "model.py"), *options]) == 1
    assert message in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("kind", [KeyError, RuntimeError])
def test_a_bug_in_normfuse_is_not_blamed_on_the_model(model_file, monkeypatch, command, kind):
    def broken(*arguments, **named):
        raise kind("our bug")

    monkeypatch.setattr(Launch, "__call__", broken)
    with pytest.raises(kind, match="our bug"):
        main([*COMMANDS[command], model_file])
