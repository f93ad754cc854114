import functools
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import run_python

import normfuse
from normfuse.bench import report
from normfuse.cli import main
from normfuse.runtime.launch import Launch

ROOT = Path(__file__).parent.parent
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
    monkeypatch.setattr(Launch, "__call__", lambda *args: None)
    assert main(["bench", "model", model_file, "--no-compile"]) == 1
    assert "the error against float64 is nan" in capsys.readouterr().err


def test_explain_prints_the_chains(model_file, capsys):
    assert main(["explain", model_file]) == 0
    assert "batch_norm + add + relu" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["explain", "resnet50"], "is not torchvision:NAME"),
        (["explain", "torchvision:resnet5"], "try resnet50"),
        (["explain", "timm:nothing"], "timm has no model 'nothing'"),
        (["bench", "model", "missing.py"], "missing.py does not exist"),
        (["bench", "model", str(ROOT / "tests/support.py")], "does not define Model, get_inputs, get_init_inputs"),
        (["bench", "model", str(ROOT / "Makefile")], "is not a Python file"),
        (["bench", "model", "timm:resnet18", "--json", str(ROOT / "missing/out.json")], "cannot write"),
        (["bench", "ops", "softmax"], "no case has softmax"),
        (["bench", "chart", "missing.json", "--output", "chart.svg"], "cannot read missing.json"),
        (
            ["bench", "chart", str(ROOT / "benchmarks/operators.json"), "--output", "chart.svg"],
            "not the JSON of bench model",
        ),
        (["check", "--device", "abacus"], "--device abacus"),
        (["check", "--device", "meta"], "--device meta"),
    ],
)
def test_a_wrong_name_gets_one_line(capsys, arguments, message):
    assert main(arguments) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize("source", ["def broken(:", MODEL_FILE.replace("16, 8", "16, 9")])
def test_a_broken_file_gets_one_line(tmp_path, capsys, source):
    (tmp_path / "model.py").write_text(source)
    assert main(["explain", str(tmp_path / "model.py")]) == 1
    assert len(capsys.readouterr().err.splitlines()) == 1


COMMANDS = {"explain": ["explain"], "bench": ["bench", "model", "--no-compile"]}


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
    def broken(*arguments):
        raise kind("our bug")

    monkeypatch.setattr(Launch, "__call__", broken)
    with pytest.raises(kind, match="our bug"):
        main([*COMMANDS[command], model_file])


@pytest.mark.parametrize("wrong", [None, [], {"a": 1}, float("inf")], ids=str)
@pytest.mark.parametrize(
    "keys", ["format", "model", "input_shapes", "environment", "environment device", "peers", "peers normfuse speedup"]
)
def test_a_chart_of_a_wrong_type_gets_one_line(tmp_path, capsys, keys, wrong):
    result = json.loads((ROOT / "benchmarks/resnet50.json").read_text())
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
    "path", sorted([*ROOT.glob("benchmarks/*.json"), *ROOT.glob("tests/data/*.json")]), ids=lambda path: path.name
)
def test_stored_results_still_render(path):
    result = json.loads(path.read_text())
    assert (report.operator_tables if "cases" in result else report.model_tables)(result)[1].row_count > 1


def test_bench_chart_draws_stored_results(tmp_path):
    results = [ROOT / "benchmarks/resnet50.json", *ROOT.glob("tests/data/*.json")]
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


def test_check_fails_on_a_wrong_kernel(monkeypatch, capsys):
    monkeypatch.setattr(Launch, "__call__", lambda *args: None)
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
