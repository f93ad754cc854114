import functools
import json
import re
import shutil
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch
import torchvision
from support import DEVICE, run_python
from torch._inductor import config as inductor_config

import normfuse
from normfuse.bench import loading, report, timing
from normfuse.cli import main
from normfuse.runtime.launch import Launch

ROOT = Path(__file__).parents[2]
RELEASED = ROOT / "tests/data/aeece6d"
MODEL_FILE = """
import torch
from torch import nn

class Model(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear, self.bn = nn.Linear(width, width), nn.BatchNorm1d(width)

    def forward(self, x, scale):
        return torch.relu(self.bn(self.linear(x)) + x) * scale

def get_inputs():
    return [torch.randn(16, 8), 2.0]

def get_init_inputs():
    return [8]
"""


@pytest.fixture
def model_file(tmp_path):
    path = tmp_path / "model.py"
    path.write_text(MODEL_FILE)
    return str(path)


def test_bench_model_checks_times_and_writes_json(model_file, tmp_path, capsys, launches):
    assert main(["bench", "model", model_file, "--no-compile", "--json", str(tmp_path / "out.json")]) == 0
    result = json.loads((tmp_path / "out.json").read_text())
    assert launches and "vs eager" in capsys.readouterr().out
    assert result["format"] == 1 and result["environment"]["torch"] == torch.__version__
    assert len(result["peers"]["normfuse"]["rounds_ms"]) == 5 and result["errors"]["gradients"]["ours"] < 0.2


def test_bench_model_refuses_to_time_a_wrong_result(model_file, monkeypatch, capsys):
    monkeypatch.setattr(Launch, "__call__", lambda *args, **named: None)
    assert main(["bench", "model", model_file, "--no-compile"]) == 1
    assert "NaN or infinity in other places" in capsys.readouterr().err


def test_verify_exits_with_one_on_a_mismatch(model_file, monkeypatch, capsys):
    assert main(["verify", model_file]) == 0
    assert "OK: " in capsys.readouterr().out
    monkeypatch.setattr(Launch, "__call__", lambda *args, **named: None)
    assert main(["verify", model_file, "--eval"]) == 1
    assert "skip=['bn']" in capsys.readouterr().out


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


def test_explain_verify_and_bench_have_the_same_defaults(class_file, capsys):
    for command in (["explain"], ["verify"], ["bench", "model", "--no-compile"]):
        assert main([*command, f"{class_file}:Net", "--size", "4"]) == 0
        out, err = capsys.readouterr()
        assert ("256x3x4x4, bfloat16" if DEVICE == "cuda" else "4x3x4x4, float32") in out and "as written" in out
    assert err.startswith("There is no GPU") == (DEVICE == "cpu")


def test_explain_prints_the_chains(model_file, capsys):
    assert main(["explain", model_file]) == 0
    assert "batch_norm + add + relu" in capsys.readouterr().out


CLASS_FILE = """
import argparse
from torch import nn

argparse.ArgumentParser().parse_args()

class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU())

class Wide(nn.Linear):
    pass

def build():
    return Net()

def number():
    return 3

net = Net()
"""


@pytest.fixture
def class_file(tmp_path):
    (tmp_path / "nets.py").write_text(CLASS_FILE)
    return str(tmp_path / "nets.py")


@pytest.mark.parametrize("name", ["Net", "build"])
def test_a_class_without_get_inputs_gets_images(class_file, tmp_path, launches, name):
    options = ["--batch", "3", "--size", "6", "--no-compile", "--json", str(tmp_path / "out.json")]
    assert main(["bench", "model", f"{class_file}:{name}", *options]) == 0
    result = json.loads((tmp_path / "out.json").read_text())
    assert launches and (result["model"], result["input_shapes"]) == (f"nets.py:{name}", [[3, 3, 6, 6]])


@pytest.fixture
def compiles(monkeypatch):
    """Stands in for torch.compile. `.calls` has the backend, mode and layouts of each forward pass."""

    def compile(model, backend, mode):
        def watch(module, inputs):
            weight = next(module.parameters())
            state.calls.append((backend, mode, weight.stride(1) == 1, inputs[0].stride(1) == 1))
            state.frozen += [backend] * inductor_config.freezing
            state.react(mode)

        model.register_forward_pre_hook(watch)
        return model

    state = types.SimpleNamespace(calls=[], frozen=[], react=lambda mode: None)
    monkeypatch.setattr(torch, "compile", compile)
    monkeypatch.setenv("NORMFUSE_BACKEND", "torch")
    monkeypatch.setattr(timing, "wall_seconds", lambda steps, **_: {name: [1.0] for name in steps})
    return state


def bench(tmp_path, *options, source=CLASS_FILE):
    (tmp_path / "nets.py").write_text(source)
    sizes = [] if "get_inputs" in source else ["--batch", "2", "--size", "5"]
    assert main(["bench", "model", f"{tmp_path}/nets.py:Net", *sizes, "--json", f"{tmp_path}/out.json", *options]) == 0
    result = json.loads((tmp_path / "out.json").read_text())
    return result, {name: (peer["layout"], peer["mode"]) for name, peer in result["peers"].items()}


VOLUMES = CLASS_FILE.replace("2d", "3d") + "import torch\ndef get_inputs(): return [torch.randn(2, 3, 4, 4, 4)]"


@pytest.mark.parametrize(
    ("options", "source", "ours", "theirs", "mode"),
    [
        ([], CLASS_FILE, "as written", "channels-last", "reduce-overhead"),
        (["--eval"], VOLUMES, "as written", "channels-last", "reduce-overhead"),
        (["--contiguous", "--mode", "max-autotune"], CLASS_FILE, "as written", "as written", "max-autotune"),
        (["--channels-last", "--mode", "default"], CLASS_FILE, "channels-last", "channels-last", "default"),
    ],
    ids=["default", "3-D", "contiguous", "channels-last"],
)
def test_each_peer_runs_in_the_layout_and_mode_that_the_report_names(
    tmp_path, monkeypatch, capsys, compiles, options, source, ours, theirs, mode
):
    fused, fuse = [], normfuse.fuse
    monkeypatch.setattr(normfuse, "fuse", lambda model: fused.append(model[0].weight.stride(1) == 1) or fuse(model))
    result, named = bench(tmp_path, "--backend", *options, source=source)
    last = theirs == "channels-last"
    assert set(compiles.calls) == {("inductor", mode, last, last), ("normfuse", mode, last, last)}
    assert set(fused) == {ours == "channels-last"} == {result["channels_last"]}
    assert named == {
        "eager": (ours, None),
        "normfuse": (ours, None),
        "compile": (theirs, mode),
        "backend": (theirs, mode),
    }
    assert (result["format"], result["mode"]) == (1, None if mode == "default" else mode)
    assert ["frozen" in note for note in result["notes"]] == [True] * ("--eval" in options)
    assert compiles.frozen == ["inductor"] * ("--eval" in options)
    out = capsys.readouterr().out
    assert re.search(rf"normfuse +\| +{ours} \| +- \|", out) and re.search(rf"compile +\| +{theirs} \| +{mode} \|", out)


def test_where_cuda_graphs_fail_only_the_unasked_mode_falls_back(tmp_path, capsys, compiles):
    def fail_while_recording(mode):
        if mode == "reduce-overhead" and len(compiles.calls) > 1:
            raise RuntimeError("capture failed")

    compiles.react = fail_while_recording
    result, named = bench(tmp_path)
    assert named["compile"] == ("channels-last", "default") and result["mode"] is None
    assert "because reduce-overhead raised RuntimeError: capture failed" in capsys.readouterr().out
    with pytest.raises(RuntimeError, match="capture failed"):
        bench(tmp_path, "--mode", "reduce-overhead")


def test_the_report_says_when_inductor_skips_cuda_graphs(tmp_path, compiles):
    from torch._inductor.cudagraph_utils import log_cudagraph_skip_and_bump_counter

    compiles.react = log_cudagraph_skip_and_bump_counter
    [note] = bench(tmp_path)[0]["notes"]
    assert "out of CUDA graphs" in note


def test_a_model_that_fails_in_channels_last_is_compiled_as_written(tmp_path, capsys, compiles):
    source = CLASS_FILE + "Net.forward = lambda self, x: self[1](self[0](x)).view(len(x), -1)"
    assert bench(tmp_path, source=source)[1]["compile"] == ("as written", "reduce-overhead")
    assert set(compiles.calls) == {("inductor", "reduce-overhead", False, False)}
    assert "gets the model as written, because the channels-last copy failed" in capsys.readouterr().out


def test_a_chart_names_the_variants_of_old_and_new_results(tmp_path, compiles):
    bench(tmp_path)
    results = [RELEASED / "resnet50.json", RELEASED / "resnet50_batch32.json", tmp_path / "out.json"]
    assert main(["bench", "chart", *map(str, results), "--output", str(tmp_path / "chart.svg")]) == 0
    assert re.findall(r">((?:normfuse.fuse|torch.compile).*)<", (tmp_path / "chart.svg").read_text()) == [
        "normfuse.fuse: channels-last",
        "normfuse.fuse: as written",
        "torch.compile: channels-last, default mode",
        "torch.compile: channels-last, reduce-overhead mode",
    ]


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


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_explain_shows_a_gpus_routes_in_the_dtype(tmp_path, monkeypatch, capsys, dtype, inference):
    monkeypatch.delenv("NORMFUSE_BACKEND")
    probe = f"assert (self.linear(x).dtype, torch.is_grad_enabled()) == (torch.{dtype}, {not inference})"
    (tmp_path / "model.py").write_text(MODEL_FILE.replace("return torch.relu", f"{probe}; return torch.relu"))
    assert main(["explain", str(tmp_path / "model.py"), "--dtype", dtype, *["--eval"] * inference]) == 0
    out = capsys.readouterr().out
    assert "1 of 1 chains fused" in out and ("on a Hopper GPU" in out) == (DEVICE == "cpu")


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


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["explain", "resnet50"], "is not torchvision:NAME"),
        (["explain", "torchvision:resnet5"], "try resnet50"),
        (["explain", "no.such:Net"], "no.such raised ModuleNotFoundError"),
        (["verify", "torch.nn:Linear", "--arg", "width=3"], "torch.nn raised TypeError"),
        (["verify", "torch.nn:ReLU", "--input", "3", "--batch", "2"], "do not apply where --input"),
        (["explain", "timm:nothing"], "timm has no model 'nothing'"),
        (["bench", "model", "missing.py"], "missing.py does not exist"),
        (["bench", "model", str(ROOT / "tests/support.py")], "does not define a class or function 'Model'"),
        (["explain", "missing.py:Net"], "missing.py does not exist"),
        (["explain", "torchvision:retinanet_resnet50"], "try retinanet_resnet50_fpn"),
        (["explain", "torchvision:resnet18.a1"], "Unknown model resnet18.a1"),
        (["explain", "torchvision:ssdlite320_mobilenet_v3_large", "--size", "64"], "resizes every image to 320"),
        (["bench", "model", str(ROOT / "Makefile")], "is not a Python file"),
        (["bench", "model", "timm:resnet18", "--json", str(ROOT / "missing/out.json")], "cannot write"),
        (["bench", "ops", "softmax"], "no case has softmax"),
        (["bench", "chart", "missing.json", "--output", "chart.svg"], "cannot read missing.json"),
        (
            ["bench", "chart", str(RELEASED / "operators.json"), "--output", "chart.svg"],
            "not the JSON of bench model",
        ),
        (["check", "--device", "abacus"], "--device abacus"),
        (["check", "--device", "meta"], "--device meta"),
    ],
)
def test_a_wrong_name_gets_one_line(capsys, arguments, message):
    assert main(arguments) == 1
    [line] = [line for line in capsys.readouterr().err.splitlines() if "no GPU here" not in line]
    assert message in line


@pytest.mark.parametrize("setting", ["BACKEND", "PROFILE", "STAND_IN", "REPLAY", "LAUNCH_LISTS", "SKIP_PASSES"])
def test_a_wrong_setting_gets_one_line(model_file, monkeypatch, capsys, setting):
    monkeypatch.setenv(f"NORMFUSE_{setting}", "fast")
    assert main(["explain", model_file]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith(f"normfuse: NORMFUSE_{setting} ") and "'fast'" in line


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


@pytest.mark.parametrize("wrong", [None, [], {"a": 1}, float("inf")], ids=str)
@pytest.mark.parametrize(
    "keys", ["format", "model", "input_shapes", "environment", "environment device", "peers", "peers normfuse speedup"]
)
def test_a_chart_of_a_wrong_type_gets_one_line(tmp_path, capsys, keys, wrong):
    result = json.loads((RELEASED / "resnet50.json").read_text())
    *outer, last = keys.split()
    functools.reduce(dict.get, outer, result)[last] = wrong
    (tmp_path / "in.json").write_text(json.dumps(result))
    assert main(["bench", "chart", str(tmp_path / "in.json"), "--output", str(tmp_path / "chart.svg")]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert "in.json" in line


@pytest.mark.gpu
def test_bench_ops_reports_the_share_of_copy_bandwidth(capsys):
    assert main(["bench", "ops", "blend", "64x512", "float32", "--no-compile"]) == 0
    assert "of copy" in capsys.readouterr().out


@pytest.mark.parametrize(
    "path",
    sorted([*ROOT.glob("benchmarks/*.json"), *ROOT.glob("tests/data/**/*.json")]),
    ids=lambda path: f"{path.parent.name}/{path.name}",
)
def test_stored_results_still_render(path):
    result = report.read_json(path)
    tables = (
        report.operator_tables
        if "cases" in result
        else report.suite_tables
        if "rows" in result
        else report.model_tables
    )
    assert tables(result)[1].row_count > 1


def test_bench_chart_draws_stored_results(tmp_path):
    results = [RELEASED / "resnet50.json", *ROOT.glob("tests/data/*.json")]
    assert main(["bench", "chart", *map(str, results), "--output", str(tmp_path / "chart.svg")]) == 0
    assert all(
        word in (tmp_path / "chart.svg").read_text() for word in ("resnet50, batch 256", "1.75", "torch.compile")
    )


def test_bench_model_times_inference(model_file, capsys, launches):
    assert main(["bench", "model", model_file, "--no-compile", "--eval"]) == 0
    assert "forward pass in eval mode" in capsys.readouterr().out
    assert "backward" not in launches[-1].kernel.__name__


def test_check_passes_through_the_kernels(capsys):
    assert main(["check"]) == 0
    out = capsys.readouterr().out
    assert f"torch {torch.__version__}" in out and "PyTorch  " not in out and out.endswith("all passed\n")


@pytest.mark.parametrize(
    ("backend", "reason"), [("auto", "TRITON_INTERPRET=1"), ("torch", "NORMFUSE_BACKEND is torch")]
)
def test_check_says_that_no_kernel_ran(monkeypatch, capsys, backend, reason):
    monkeypatch.setenv("NORMFUSE_BACKEND", backend)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    assert main(["check", "--device", "cpu"]) == 0
    out = capsys.readouterr().out
    assert "all passed" not in out and "no kernel ran" in out.splitlines()[-1] and reason in out.splitlines()[-1]


def test_check_fails_on_a_wrong_kernel(monkeypatch, capsys):
    monkeypatch.setattr(Launch, "__call__", lambda *args, **named: None)
    assert main(["check"]) == 1
    assert "\nok " not in capsys.readouterr().out


@pytest.mark.skipif(torch.cuda.is_available(), reason="on a GPU the demo trains ResNet-50")
def test_the_demo_shows_the_kernels_and_claims_no_speed():
    result = run_python(str(ROOT / "examples/demo.py"))
    assert result.returncode == 0, result.stderr
    assert "No GPU" in result.stdout and "3 of 3 chains fused" in result.stdout and "speed-up" not in result.stdout
    assert float(result.stdout.split()[-1]) < 1e-5


def test_a_built_wheel_runs_outside_the_checkout(tmp_path, model_file):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "src", source / "src", ignore=shutil.ignore_patterns("*.egg-info"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    install = ["install", "-q", "--no-deps", "--no-build-isolation", "--no-index", "--target", site, source]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    assert (site / "normfuse/py.typed").exists() and (site / "bin/normfuse").exists()
    result = run_python("-m", "normfuse", "bench", "model", model_file, "--no-compile", PYTHONPATH=str(site))
    assert result.returncode == 0 and f"normfuse {normfuse.__version__}" in result.stdout, result.stderr
