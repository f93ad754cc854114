"""The harness of benchmarks/scripts, in its dry run on the CPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

RUN = Path(__file__).parents[2] / "benchmarks/scripts/run.py"


def test_a_script_is_timed_both_ways_and_compared_with_eager(tmp_path):
    path = tmp_path / "scripts.json"
    command = [sys.executable, RUN, "mlp", "--tiny", "--json", path]
    done = subprocess.run(command, env={**os.environ, "NORMFUSE_BACKEND": "torch"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    result = json.loads(path.read_text())
    row = result["scripts"]["mlp"]
    assert (result["format"], result["environment"]["device"]) == (1, "cpu")
    assert row["speedup"] > 0 and len(row["rounds_ms"]) == 5
    assert "NORMFUSE_BACKEND is torch" in row["status"]
    # Both runs used PyTorch's operators on the same data, and the perturbed one did not have that data.
    assert row["equal"] and all(error["fused"] == 0 < error["noise"] for error in row["errors"].values())
    assert done.stdout.splitlines()[-1].startswith("mlp")
