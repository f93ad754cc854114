"""What a new user runs first: the demo, and a built wheel."""

import shutil
import subprocess
import sys

import pytest
import torch
from cli_support import ROOT
from support import run_python

import normfuse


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
