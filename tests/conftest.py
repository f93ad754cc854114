"""Without a GPU the kernels run in Triton's interpreter. Either way, falling back to PyTorch is an error."""

import contextlib
import os
import threading

import poison
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
os.environ["NORMFUSE_BACKEND"] = "triton"
os.environ["NORMFUSE_REPLAY"] = "0"  # Tests count launches. The `replays` fixture turns it on.
os.environ.setdefault("NORMFUSE_LAUNCH_LISTS", "0")
os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "0"  # Inductor would first try out each of the CPU's vector instruction sets.
poison.install()

import pytest
import quick
import replay_support
from cli_support import CLASS_FILE, MODEL_FILE
from fuse_support import assert_same_step, batch, pair
from hypothesis import HealthCheck, settings

from normfuse.ops.routes import check
from normfuse.ops.routes.conv1x1 import tuning as product_tuning
from normfuse.runtime import launch, profiles
from normfuse.runtime.launch import Launch
from normfuse.runtime.plans import clear_plans

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, max_examples=25, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")
quick.interpreter()
torch.set_num_threads(1)
torch.backends.cudnn.allow_tf32 = False
# Without a GPU, torch 2.11 crashes once the first thread that entered this mode has ended.
with torch._subclasses.FakeTensorMode():
    pass


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("large"):
            item.add_marker(pytest.mark.xdist_group("large"))
        if not torch.cuda.is_available() and (item.get_closest_marker("gpu") or item.get_closest_marker("large")):
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    yield
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 1 << 30:
        torch.cuda.empty_cache()  # Parallel workers share the GPU.


@pytest.fixture
def launches(monkeypatch):
    """Every kernel launch of the test, in order, except those that check a convolution at its first use."""
    seen = []
    call, verdict = Launch.__call__, check._verdict

    def recording(self, **named):
        if not launch.is_only_compiling():
            seen.append(self)
        call(self, **named)

    def unrecorded(*arguments):
        before, found = len(seen), verdict(*arguments)
        del seen[before:]
        return found

    monkeypatch.setattr(check, "_verdict", unrecorded)
    monkeypatch.setattr(Launch, "__call__", recording)
    return seen


@pytest.fixture(params=["triton", "torch"])
def either_backend(request, monkeypatch, launches):
    """For cases that the PyTorch twin must get right too."""
    monkeypatch.setenv("NORMFUSE_BACKEND", request.param)
    yield
    assert bool(launches) == (request.param == "triton")


@pytest.fixture
def threaded(monkeypatch):
    """The interpreter runs one kernel at a time."""
    lock, run = threading.Lock(), Launch._launch_what_fits

    def in_turn(self, arguments):
        with lock:
            return run(self, arguments)

    if not torch.cuda.is_available():
        monkeypatch.setattr(Launch, "_launch_what_fits", in_turn)


@pytest.fixture
def traces(monkeypatch):
    """One entry for each graph captured."""
    from normfuse.graph.passes import pipeline

    seen, original = [], pipeline.rewrite
    monkeypatch.setattr(pipeline, "rewrite", lambda graph, options: seen.append(graph) or original(graph, options))
    return seen


@pytest.fixture
def replays(request, monkeypatch):
    """Turns replay on, or else launch lists. One entry for each forward pass that followed a template."""
    return replay_support.turn_on(monkeypatch, lists=getattr(request, "param", None) == "lists")


@pytest.fixture
def warm(replays):
    """A fused model whose training step has been recorded, and its stock copy."""
    models = pair(replay_support.Net())
    for _ in range(2):
        assert_same_step(*models, batch())
    assert replays.pop() and not replays
    return models


@pytest.fixture
def fused_products():
    """For tests that expect a 1x1 route."""
    on_gpu = torch.cuda.is_available()
    profile = profiles.device_profile(torch.device("cuda", 0), "nvidia") if on_gpu else profiles.PROFILES["nvidia"]
    if not profiles.with_stand_in(profile).fused_products:
        pytest.skip("only Hopper GPUs have all the 1x1 routes")


@pytest.fixture
def force_route(request):
    """Sends every product that the kernels can take down one route."""

    def force(name):
        if name != "library":
            request.getfixturevalue("fused_products")
        stack.enter_context(product_tuning.only_route(name))

    with contextlib.ExitStack() as stack:
        yield force


@pytest.fixture
def any_rows(monkeypatch):
    """The passes along rows take tensors of any size."""
    monkeypatch.setattr("normfuse.graph.passes.rows.values.SMALLEST", 1)


@pytest.fixture
def fresh_plans():
    """For tests that change what plans are made from."""
    clear_plans()
    yield
    clear_plans()


@pytest.fixture
def model_file(tmp_path):
    path = tmp_path / "model.py"
    path.write_text(MODEL_FILE)
    return str(path)


@pytest.fixture
def class_file(tmp_path):
    (tmp_path / "nets.py").write_text(CLASS_FILE)
    return str(tmp_path / "nets.py")
