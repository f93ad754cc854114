"""`normfuse explain`, `verify` and `check`, and the errors that all commands share."""

import pytest
import torch
from cli_support import MODEL_FILE, RELEASED, ROOT
from support import DEVICE

from normfuse.cli import main
from normfuse.runtime.launch import Launch


def test_verify_exits_with_one_on_a_mismatch(model_file, monkeypatch, capsys):
    assert main(["verify", model_file]) == 0
    assert "OK: " in capsys.readouterr().out
    monkeypatch.setattr(Launch, "__call__", lambda *args, **named: None)
    assert main(["verify", model_file, "--eval"]) == 1
    assert "skip=['bn']" in capsys.readouterr().out


def test_explain_verify_and_bench_have_the_same_defaults(class_file, capsys):
    for command in (["explain"], ["verify"], ["bench", "model", "--no-compile"]):
        assert main([*command, f"{class_file}:Net", "--size", "4"]) == 0
        out, err = capsys.readouterr()
        assert ("256x3x4x4, bfloat16" if DEVICE == "cuda" else "4x3x4x4, float32") in out and "as written" in out
    assert err.startswith("There is no GPU") == (DEVICE == "cpu")


def test_explain_prints_the_chains(model_file, capsys):
    assert main(["explain", model_file]) == 0
    assert "batch_norm + add + relu" in capsys.readouterr().out


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_explain_shows_a_gpus_routes_in_the_dtype(tmp_path, monkeypatch, capsys, dtype, inference):
    monkeypatch.delenv("NORMFUSE_BACKEND")
    probe = f"assert (self.linear(x).dtype, torch.is_grad_enabled()) == (torch.{dtype}, {not inference})"
    (tmp_path / "model.py").write_text(MODEL_FILE.replace("return torch.relu", f"{probe}; return torch.relu"))
    assert main(["explain", str(tmp_path / "model.py"), "--dtype", dtype, *["--eval"] * inference]) == 0
    out = capsys.readouterr().out
    assert "1 of 1 chains fused" in out and ("on a Hopper GPU" in out) == (DEVICE == "cpu")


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
