"""Backend choice, device profiles, the plan cache, and the private names that normfuse relies on."""

import dataclasses
import math
import re
import types
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, compare_function, randn, run_python

import normfuse
from normfuse.cli import main
from normfuse.ops.shared.memory import conform
from normfuse.runtime import backend, profiles
from normfuse.runtime.compat import cuda, dynamo, names
from normfuse.runtime.compat import triton as triton_compat
from normfuse.runtime.plans import GuardedPlans, PlanCache
from normfuse.runtime.profiles import PROFILES

interpreted = pytest.mark.skipif(DEVICE != "cpu", reason="other devices' profiles are tested in the interpreter")


def test_the_private_names_exist():
    assert names.why_unsupported() is None and backend._start_triton()
    assert triton_compat.VERSION in triton_compat.DIRECT_LAUNCH_VERSIONS
    assert all(hasattr(torch._dynamo.config, name) for name in dynamo._DYNAMO_SETTINGS)
    if torch.cuda.is_available():
        assert cuda.cuda_accessors() == (torch._C._cuda_getDevice, torch._C._cuda_getCurrentRawStream)


@pytest.mark.gpu
@pytest.mark.parametrize("known", [True, False])
def test_only_a_known_triton_is_launched_directly(monkeypatch, fresh_plans, launches, known):
    if not known:
        monkeypatch.setattr(triton_compat, "VERSION", (4, 0))
    compare_function(normfuse.normalize, F.normalize, [randn(9, 64).requires_grad_()], launches)
    assert all((launch._direct is not None) == known for launch in launches)


def test_a_guard_never_answers_for_another_signature():
    plans, x, y = GuardedPlans(), randn(4, 6), randn(6)
    plans.remember((x, y, None), (), "plan")
    assert [plans.find((x.clone(), y.clone(), None), ()) for _ in range(3)] == ["plan"] * 3
    different = [x.t().contiguous().t(), x.double(), x.clone().requires_grad_(), x.to("meta"), x[:3], x.to_sparse(), 1]
    for tensors in [*((other, y, None) for other in different), (x, None, y), (x, y[:5], None), (x, y, y)]:
        with pytest.raises(LookupError):
            plans.find(tensors, ())


@pytest.mark.parametrize(
    "operator",
    [
        lambda x: normfuse.batch_norm(x, None, None, training=True),
        lambda x: normfuse.linear_batch_norm(x, x, None, None, None, training=True),
        lambda x: normfuse.soft_margin_loss(x, x.detach()),
        normfuse.normalize,
        normfuse.leaky_relu,
    ],
)
def test_a_gradient_of_zeros_with_no_memory_reaches_no_kernel(operator):
    x = randn(4, 4).requires_grad_()
    assert not torch.autograd.grad(operator(x).sgn().sum(), x)[0].any()


@pytest.mark.usefixtures("fused_products")
def test_check_launches_every_kernel(launches):
    assert main(["check"]) == 0
    sources = (path.read_text(encoding="utf-8") for path in Path(normfuse.__file__).parent.glob("ops/**/*.py"))
    kernels = {name for source in sources for name in re.findall(r"^def (\w+_kernel)\(", source, re.MULTILINE)}
    assert kernels == {launch.kernel.__name__ for launch in launches}


def test_the_plan_cache_is_bounded():
    cache = PlanCache(capacity=3)
    for number in range(5):
        cache.remember((number,), number)
    assert list(cache.values()) == [2, 3, 4]


@pytest.mark.parametrize("variable", ["NORMFUSE_BACKEND", "NORMFUSE_PROFILE"])
def test_an_unknown_setting_is_named(monkeypatch, variable):
    normfuse.normalize(randn(2, 3))
    monkeypatch.setenv(variable, "fast")
    with pytest.raises(ValueError, match=f"{variable} is 'fast'"):
        normfuse.normalize(randn(2, 3))


def test_triton_says_why_it_cannot_run():
    script = "import torch, normfuse; normfuse.normalize(torch.ones(2, 2))"
    assert "the kernels do not run on cpu tensors" in run_python("-c", script, NORMFUSE_BACKEND="triton").stderr


def test_a_subclass_goes_to_pytorch_and_stays_one(monkeypatch):
    class Tagged(torch.Tensor):
        pass

    x = randn(4, 3).as_subclass(Tagged)
    with pytest.raises(RuntimeError, match="plain tensors, not Tagged"):
        normfuse.batch_norm(x, None, None, training=True)
    monkeypatch.setenv("NORMFUSE_BACKEND", "auto")
    assert type(normfuse.batch_norm(x, None, None, training=True)) is Tagged


WITHOUT = f"""
import torch, torch.nn.functional as F, normfuse
x = torch.randn(4, 3, device="{DEVICE}")
for _ in range(2):
    torch.testing.assert_close(normfuse.normalize(x), F.normalize(x))
    model = normfuse.fuse(torch.nn.BatchNorm1d(3).to(x))
    torch.testing.assert_close(model(x), F.batch_norm(x, None, None, training=True))
"""


@pytest.mark.parametrize("lacking", ["Triton", "C compiler"])
def test_without_triton_or_a_compiler_pytorch_runs_with_one_warning_on_a_gpu(tmp_path, lacking):
    if lacking == "Triton":
        result = run_python("-Walways", "-c", "import sys; sys.modules['triton'] = None" + WITHOUT)
    else:
        result = run_python("-Walways", "-c", WITHOUT, CC=str(tmp_path / "cc"), TRITON_CACHE_DIR=str(tmp_path))
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("RuntimeWarning: normfuse uses PyTorch") == (DEVICE == "cuda")


@pytest.fixture
def imagined_amd_gpu(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setenv("NORMFUSE_BACKEND", "auto")
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: types.SimpleNamespace(multi_processor_count=304))
    monkeypatch.setattr(backend, "_triton_problem", lambda *_: None)
    yield torch.device("cuda", 7)
    profiles.device_profile.cache_clear()


def test_auto_leaves_an_untested_device_to_pytorch_until_the_user_opts_in(monkeypatch, imagined_amd_gpu):
    with pytest.warns(RuntimeWarning, match="untested on amd devices; NORMFUSE_PROFILE=amd opts in"):
        assert backend.why_not(imagined_amd_gpu)
    monkeypatch.setenv("NORMFUSE_PROFILE", "amd")
    assert backend.kernel_profile(imagined_amd_gpu) == dataclasses.replace(PROFILES["amd"], cores=304)


def assert_within_limits(launches, name):
    profile = PROFILES[name]
    for launch in launches:
        fixed = dict(zip(reversed(launch.kernel.arg_names), reversed(launch.fixed), strict=False))
        if tiling := fixed.get("TILING"):
            fixed |= {"BLOCK_ROWS": tiling.rows, "BLOCK_COLUMNS": tiling.columns, "INT64": tiling.int64}
        sides = [
            size for name, size in fixed.items() if name.startswith(("BLOCK_", "TILE", "OUT_")) and "DEPTH" not in name
        ]
        tile = max(fixed.get("BLOCK") or math.prod(sides), launch.tile)
        assert (
            launch.options.keys() == {"num_warps", *["enable_fp_fusion"] * (name == "amd")}
            and launch.options["num_warps"] in profile.warps
        )
        assert not fixed.get("DEPENDENT") and "shared" not in fixed.get("WALK", ())
        assert profile.float64 or not fixed.get("DOUBLE")
        if name == "mlu":
            assert launch.options["num_warps"] in (1, 4) and launch.programs <= profile.cores
            assert tile <= 8192 and not fixed.get("INT64")


@interpreted
@pytest.mark.parametrize("name", ["amd", "intel", "mlu"])
def test_every_operator_is_right_within_each_profiles_limits(monkeypatch, launches, capsys, name):
    monkeypatch.setenv("NORMFUSE_PROFILE", name)
    assert main(["check"]) == 0
    assert_within_limits(launches, name)
    assert len({launch.kernel for launch in launches}) == (22 if name == "mlu" else 29)  # Some exceed its grid.
    assert "leaky_relu 16x16384 float16 kernels" in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize(
    ("device", "profile", "version", "oldest"),
    [
        ("cuda", "", (3, 5), "3.6"),
        ("cuda", "mlu", (3, 4), "3.6"),
        ("cpu", "amd", (3, 4), "3.6"),
        ("cpu", "mlu", (3, 1), "3.2"),
    ],
)
def test_only_cambricon_may_have_a_triton_older_than_3_6(monkeypatch, device, profile, version, oldest):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setenv("NORMFUSE_PROFILE", profile)
    monkeypatch.setattr(triton_compat, "VERSION", version)
    monkeypatch.setattr(backend, "_triton_problem", backend._triton_problem.__wrapped__)
    assert f"older than {oldest}" in backend.why_not(torch.device(device))


@interpreted
def test_under_torch_compile_a_triton_without_tuples_is_refused_while_tracing(monkeypatch):
    monkeypatch.setenv("NORMFUSE_PROFILE", "mlu")
    monkeypatch.setattr(triton_compat, "VERSION", (3, 2))
    with pytest.raises(RuntimeError, match=r"under torch\.compile needs Triton 3\.4"):
        torch.compile(lambda x: normfuse.normalize(x), backend="aot_eager")(randn(2, 3))


@interpreted
def test_what_does_not_fit_a_profile_is_refused_under_triton(monkeypatch):
    monkeypatch.setenv("NORMFUSE_PROFILE", "mlu")
    with pytest.raises(RuntimeError, match="the mlu profile has no float64"):
        normfuse.leaky_relu(randn(2, dtype=torch.float64))
    with pytest.raises(RuntimeError, match="64-bit indices"):
        normfuse.leaky_relu(randn(1).expand(2**31))
    with pytest.raises(RuntimeError, match="exceed the mlu profile"):
        normfuse.batch_norm(randn(4, 64, 8), None, None, training=True)


@pytest.mark.gpu
def test_what_does_not_fit_a_profile_goes_to_pytorch_under_auto(monkeypatch, launches):
    monkeypatch.setenv("NORMFUSE_BACKEND", "auto")
    monkeypatch.setenv("NORMFUSE_PROFILE", "mlu")
    x = randn(4, 8, dtype=torch.float64)
    assert torch.equal(normfuse.normalize(x), F.normalize(x)) and not launches
    compare_function(normfuse.leaky_relu, F.leaky_relu, [randn(2**23 + 1).requires_grad_()], launches)


@pytest.mark.parametrize(("first", "last"), [(0, 16), (8, 24), (4, 20), (8, 21)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_slice_of_channels_is_copied_bit_for_bit(first, last, dtype):
    whole = torch.randint(256, (8, 80, 80, 24 * dtype.itemsize), dtype=torch.uint8, device=DEVICE).view(dtype)
    part = whole[..., first:last]
    copy = conform(part.movedim(-1, 1), part.contiguous().movedim(-1, 1).stride())
    assert torch.equal(copy.movedim(1, -1).view(torch.uint8), part.contiguous().view(torch.uint8))
