"""The examples run as their docstrings say."""

import re
from pathlib import Path

import pytest
from support import DEVICE, run_python

EXAMPLES = Path(__file__).parents[2] / "examples"
QUICKLY = (
    f"import runpy, sys; sys.path.append({str(Path(__file__).parents[1])!r}); import quick; quick.interpreter();"
    "sys.argv.pop(0); runpy.run_path(sys.argv[0], run_name='__main__')"
)


def test_digits_learns_alike_fused_and_unfused(tmp_path):
    small = ["--images", "96", "--width", "16", "--epochs", "2"] * (DEVICE == "cpu")
    settings = {"NORMFUSE_BACKEND": "triton"} | ({"TRITON_INTERPRET": "1"} if small else {})
    result = run_python(
        "-c", QUICKLY, EXAMPLES / "digits.py", "--seeds", "1", *small, "--plot", tmp_path / "loss.svg", **settings
    )
    assert result.returncode == 0, result.stderr[-3000:]
    stock, fused = (
        list(map(float, line)) for line in re.findall(r"loss (\S+), held-out accuracy (\S+)%", result.stdout)
    )
    if small:
        assert fused == pytest.approx(stock, abs=2e-4)
    else:
        assert min(stock[1], fused[1]) > 97
    assert "<svg" in (tmp_path / "loss.svg").read_text()


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["unets.py", "attention.py"])
def test_small_models_train_to_eagers_loss(name):
    result = run_python(EXAMPLES / name, "--seeds", "2", "--steps", "100")
    assert result.returncode == 0, result.stderr[-3000:]
    runs = [tuple(map(float, pair)) for pair in re.findall(r"loss (\S+) to (\S+)", result.stdout)]
    assert len(runs) == 4 and all(last < first / 2 for first, last in runs)
    assert [last for _, last in runs[1::2]] == pytest.approx([last for _, last in runs[::2]], rel=0.02)


@pytest.mark.gpu
def test_torchrun_keeps_the_ranks_statistics_together():
    local = ["--nnodes", "1", "--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    result = run_python(
        "-m",
        "torch.distributed.run",
        *local,
        "--nproc-per-node",
        "2",
        EXAMPLES / "distributed.py",
        GLOO_SOCKET_IFNAME="lo",
    )
    assert result.returncode == 0, result.stderr[-3000:]
    ranks = re.findall(r"loss (\S+) to (\S+), running mean (\S+)", result.stdout)
    assert len(ranks) == 2 and ranks[0][2] == ranks[1][2]
    assert all(float(last) < float(first) for first, last, _ in ranks)
