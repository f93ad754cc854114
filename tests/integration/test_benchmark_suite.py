"""The harness of benchmarks/, in its dry run on the CPU, and the results that it has stored."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from normfuse.bench import report
from normfuse.cli import main

ROOT = Path(__file__).parents[2]


def test_a_script_and_a_model_are_timed_both_ways_and_compared_with_eager(tmp_path):
    path = tmp_path / "results.json"
    command = [sys.executable, ROOT / "benchmarks/run.py", "mlp", "pointnet:float32", "--tiny", "--json", path]
    environment = {**os.environ, "NORMFUSE_BACKEND": "torch"}
    done = subprocess.run([*command, "--peers", "eager", "fuse"], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    result = json.loads(path.read_text())
    assert (result["format"], result["environment"]["device"]) == (1, "cpu")
    for row in result["rows"]:
        assert (
            row["equal"]
            and row["fuse"]["speedup"] > 0
            and len(row["fuse"]["rounds_ms"]) == (3 if "dtype" in row else 5)
        )
        assert "NORMFUSE_BACKEND is torch" in str(row["fuse"]["status"]) and row["model"] in done.stdout
    # Both runs used PyTorch's operators on the same weights, and the nudged ones had others.
    assert all(error == 0 < noise for error, noise in result["rows"][0]["errors"].values())


@pytest.mark.parametrize(("name", "model", "speedup"), [("zoo", "resnet50", 4.14), ("scripts", "mlp", 1.4)])
def test_the_results_of_86efa1a_open(tmp_path, name, model, speedup):
    stored = ROOT / f"tests/data/86efa1a/{name}.json"
    result = report.read_json(stored)
    assert (result["format"], result["environment"]["device"]) == (1, "NVIDIA H200")
    assert result["rows"][0]["model"] == model and report.speedup(result["rows"][0], "fuse") == pytest.approx(
        speedup, 0.03
    )
    assert main(["bench", "chart", str(stored), "--output", str(tmp_path / "chart.svg")]) == 0
    assert model in (tmp_path / "chart.svg").read_text()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_result_is_read_in_any_locale_and_its_text_stays_text(tmp_path, monkeypatch, encoding):
    result = report.read_json(ROOT / "tests/data/86efa1a/zoo.json")
    result["rows"][0]["model"] = "größe $x^$"
    (tmp_path / "in.json").write_text(json.dumps(result, ensure_ascii=False), encoding=encoding)
    monkeypatch.setattr(Path, "read_text", None)  # It would use the locale's encoding.
    assert main(["bench", "chart", str(tmp_path / "in.json"), "--output", str(tmp_path / "chart.svg")]) == 0
    assert "größe $x^$".encode() in (tmp_path / "chart.svg").read_bytes()
