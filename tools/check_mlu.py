"""Checks the kernels under the `mlu` profile with a Triton as old as Cambricon's. `make test-mlu` runs this.

Put that Triton on PYTHONPATH. `interpret` runs `normfuse check` in its interpreter, without the CUDA extras, which
Cambricon's builds lack. The interpreter is Python, and accepts more than the compiler, so `compile` takes the same
kernels through the compiler, for an NVIDIA target in the place of the MLU's.
"""

import argparse
import contextlib
import io
import os
import sys
import types
from typing import Any
from unittest import mock

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("mode", choices=["interpret", "compile"])
parser.add_argument("version", help="of the Triton that must be found, such as 3.2")
options = parser.parse_args()
os.environ.update(NORMFUSE_PROFILE="mlu", NORMFUSE_BACKEND="triton")
os.environ["TRITON_INTERPRET"] = "1" if options.mode == "interpret" else "0"

import torch
import torch.nn.functional as F
import triton
from triton.backends.compiler import GPUTarget

import normfuse
from normfuse.bench import selfcheck
from normfuse.cli import main
from normfuse.runtime import backend, profiles
from normfuse.runtime.launch import Launch

HAS_TUPLES = options.version != "3.2"
REASON = "needs Triton 3.4 for tuple arguments"


def interpret() -> None:
    for name in [name for name in sys.modules if name.startswith("triton.language.extra.cuda")]:
        del sys.modules[name]
    sys.modules["triton.language.extra.cuda"] = None
    vars(triton.language.extra).pop("cuda", None)
    with contextlib.redirect_stdout(io.StringIO()) as output:
        status = main(["check", "--device", "cpu"])
    print(output.getvalue(), end="")
    assert status == 0
    rows = [row for row in output.getvalue().splitlines() if row.startswith("ok") and "float64" not in row]
    for name in ("leaky_relu ", "batch_norm_finalize", "bn+relu ", "bn+relu+pool", "blend 9x77", "soft_margin"):
        runs = HAS_TUPLES or name in ("leaky_relu ", "batch_norm_finalize")
        found = [row for row in rows if row[7:].startswith(name)]
        assert found and all(" kernels " in row if runs else " skipped " in row and REASON in row for row in found), (
            name
        )
    with mock.patch.dict(os.environ, NORMFUSE_PROFILE="nvidia"):
        assert "older than 3.6" in backend.why_not(torch.device("cpu"))
    if not HAS_TUPLES:
        falls_back()


def falls_back() -> None:
    """Under `auto`, what this Triton cannot run goes to PyTorch."""
    profile, x = backend.kernel_profile(torch.device("cpu")), torch.randn(4, 8)
    # `auto` never uses the interpreter, so pretend that the CPU is an MLU.
    with (
        mock.patch.dict(os.environ, NORMFUSE_BACKEND="auto"),
        mock.patch.object(backend, "kernel_profile", lambda *_, **__: profile),
        mock.patch("normfuse.graph.notes.has_no_gpu", return_value=False),
    ):
        torch.testing.assert_close(normfuse.normalize(x), F.normalize(x))
        torch.testing.assert_close(normfuse.soft_margin_loss(x, x), F.soft_margin_loss(x, x))
        model = torch.nn.BatchNorm1d(8)
        torch.testing.assert_close(normfuse.nn.BatchNormAct(model, "relu")(x), model(x).relu())
        [entry] = normfuse.explain(torch.nn.Sequential(model), x).skipped
        assert REASON in entry.reason


def compile_kernels() -> None:
    target, compiled = GPUTarget("cuda", 80, 32), set()
    triton.runtime.driver.set_active(
        types.SimpleNamespace(
            get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target
        )
    )

    def compile_only(launch: Launch, **given: Any) -> None:
        launch.kernel.run(*launch.arguments(given), *launch.fixed, grid=(1,), warmup=True, **launch.options)
        compiled.add(launch.kernel.fn)

    with (
        mock.patch.object(backend, "kernel_profile", lambda *_: profiles.PROFILES["mlu"]),
        mock.patch.object(Launch, "__call__", compile_only),
    ):
        for name, ours, _, inputs in selfcheck._trials("cpu"):
            if "float16" in name and not name.startswith("leaky_relu"):  # For time.
                continue
            with contextlib.suppress(profiles.Unsupported):
                out = ours(*inputs)
                if out.requires_grad:
                    out.backward(torch.ones_like(out))
    print(f"Triton {triton.__version__} compiled {len(compiled)} kernels")
    assert {"leaky_relu_kernel", "finalize_kernel"} <= {kernel.__name__ for kernel in compiled}
    assert len(compiled) > 2 or not HAS_TUPLES


assert triton.__version__.startswith(f"{options.version}."), f"found Triton {triton.__version__}"
(interpret if options.mode == "interpret" else compile_kernels)()
