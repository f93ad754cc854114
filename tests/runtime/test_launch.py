"""Compiling, loading and launching from several threads and on several devices, over a stub of libcuda."""

import ctypes
import dataclasses
import gc
import importlib.util
import itertools
import sys
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import stub_cuda
import torch
import triton
import triton.language as tl
from support import run_python
from triton.runtime import build

from normfuse.runtime import cuda_driver, cuda_graphs, profiles
from normfuse.runtime.compat import triton as triton_compat
from normfuse.runtime.launch import Launch, only_compiling
from normfuse.runtime.profiles import PROFILES, Unsupported

X = torch.empty(16)
_versions = itertools.count()


@triton.jit(do_not_specialize=["tiles"])
def sum_kernel(x, out, tiles, BLOCK: tl.constexpr, STAGES: tl.constexpr, VERSION: tl.constexpr):
    total = tl.zeros((BLOCK,), tl.float32)
    for tile in tl.range(tiles, num_stages=STAGES):
        total += tl.load(x + tile * BLOCK + tl.arange(0, BLOCK))
    if out is not None:
        tl.store(out, tl.sum(total))


@triton.jit
def users_kernel(unused):
    pass


@triton.jit
def mixed_kernel(pair, absent, rate, small, large, sizes, flag, SHAPE: tl.constexpr, DEPENDENT: tl.constexpr):
    tl.store(pair[0], tl.load(pair[1]) * rate + small + large + sizes[0] + sizes[1] + flag + SHAPE[0])


def planned(version, device=0, block=128, stages=1, tiles=2, profile=PROFILES["nvidia"]):
    """Launches of one `version` share a compiled kernel."""
    return Launch(
        sum_kernel, profile, torch.device("cuda", device), programs=1, warps=8, tile=block, double=False,
        tiles=tiles, BLOCK=block, STAGES=stages, VERSION=version,
    )  # fmt: skip


def counter(name):
    return ctypes.c_int.in_dll(library, name)


def assert_launches(launch, tensors=(X, X)):
    """Once through Triton, and once directly."""
    before = counter("launches").value
    with torch.cuda.device(launch._device):
        launch(x=tensors[0], out=tensors[1])
        assert launch._direct
        launch(x=tensors[0], out=tensors[1])
    assert counter("launches").value == before + 2


def with_tritons_launchers():
    """As on AMD's GPUs."""
    return mock.patch.object(triton_compat, "_calls_driver", lambda device: False)


def check_the_driver_gets_what_tritons_launcher_would_give_it():
    sizes, seen = (
        (ctypes.c_int * 16).in_dll(library, "parameter_bytes"),
        (ctypes.c_int64 * 24).in_dll(library, "last_launch"),
    )
    sizes[:9] = 8, 8, 4, 4, 8, 4, 1, 8, 8
    fixed = {"small": -3, "large": 2**40 + 1, "sizes": (1, 7), "flag": True, "SHAPE": (2, 3), "DEPENDENT": True}
    launch = Launch(
        mixed_kernel, PROFILES["nvidia"], torch.device("cuda", 0), programs=5, warps=2, tile=1, double=False,
        **fixed,
    )  # fmt: skip
    active, stream = triton.runtime.driver.active, lambda index: 2**33
    with (
        mock.patch.object(active, "get_current_stream", stream),
        mock.patch("normfuse.runtime.launch._current_stream", stream),
    ):
        # The first call, a direct one, and one with an unaligned pointer.
        for first, second, rate in ((X, X[4:], 0.1), (X[8:], X, -1e-30), (X[1:], X, 3.0)):
            launch(pair=(first, second), rate=rate)
            ours = list(seen)
            mixed_kernel[(5,)]((first, second), None, rate, *fixed.values(), **launch.options)
            assert ours == list(seen) and ours[8] == first.data_ptr()
    sizes[0] = 0


def check_no_kernel_needs_the_c_compiler():
    with mock.patch.object(build, "_build", side_effect=AssertionError("a launcher was built")):
        assert_launches(planned(next(_versions), tiles=2**33), (X, None))


def check_a_new_thread_can_launch():
    launch = planned(next(_versions))
    assert_launches(launch)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(assert_launches, launch).result()


@with_tritons_launchers()
def check_another_threads_load_does_not_replace_our_launcher():
    theirs, load = users_kernel[(1,)](0), build._load_module_from_path

    def interrupted(name, path):
        module = load(name, path)
        if threading.current_thread() is threading.main_thread():
            with ThreadPoolExecutor(1) as pool:
                pool.submit(triton.runtime.driver.active.launcher_cls, theirs.src, theirs.metadata).result()
        return module

    with mock.patch.object(build, "_load_module_from_path", interrupted):
        assert_launches(planned(next(_versions)))
    users_kernel[(1,)](0)


@with_tritons_launchers()
def check_launchers_are_built_side_by_side_and_loaded_one_at_a_time():
    both, compile_c, create = threading.Barrier(2, timeout=60), build._build, importlib.util.module_from_spec
    loading, overlaps = [], []

    def building(*args, **kwargs):
        path = compile_c(*args, **kwargs)
        both.wait()
        return path

    def creating(spec):
        loading.append(spec)
        time.sleep(0.1)
        overlaps.append(len(loading))
        loading.remove(spec)
        return create(spec)

    calls = [(planned(next(_versions)), (X, None)), (planned(next(_versions), tiles=2**32), (X, X))]
    with (
        mock.patch("os.cpu_count", lambda: 2),
        mock.patch.object(build, "_build", building),
        mock.patch.object(importlib.util, "module_from_spec", creating),
        only_compiling(),
    ):
        for launch, tensors in calls:
            launch(x=tensors[0], out=tensors[1])
    assert overlaps == ([1, 1] if triton_compat.VERSION == (3, 6) else [])  # Later versions have one launcher.
    for call in calls:
        assert_launches(*call)


def check_a_kernel_that_two_threads_compile_at_once_stays_loaded():
    version, both, compile_kernel = next(_versions), threading.Barrier(2, timeout=60), sum_kernel.compile

    def compiling(*args, **kwargs):
        both.wait()
        return compile_kernel(*args, **kwargs)

    pair = [planned(version), planned(version)]
    with mock.patch.object(sum_kernel, "compile", compiling), ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda launch: launch(x=X, out=X), pair))
    gc.collect()
    for launch in pair:
        assert_launches(launch)


def check_each_device_gets_its_own_precompiled_kernel():
    version = next(_versions)
    pair = [planned(version, device) for device in (0, 1)]
    with only_compiling():
        for launch in pair:
            launch(x=X, out=X)
    with mock.patch.object(sum_kernel, "compile", side_effect=AssertionError("not precompiled")):
        for launch in pair:
            assert_launches(launch)


def check_another_device_than_the_current_one_is_launched_on_directly():
    launch, before = planned(next(_versions), device=1), counter("launches").value
    launch(x=X, out=X)
    with mock.patch.object(Launch, "_launch_ordinarily", side_effect=AssertionError("not direct")):
        launch(x=X, out=X)  # The stub refuses a kernel of another device.
    assert counter("launches").value == before + 2 and library.get_device() == 0


def check_a_graph_is_replayed_on_its_own_device():
    graph, seen = object.__new__(cuda_driver._DriverGraph), []
    graph._device, graph._executable, graph._pool = torch.device("cuda", 1), None, None
    with (
        mock.patch.object(cuda_driver, "call", lambda *given: seen.append((library.get_device(), given[-1].value))),
        mock.patch.object(cuda_driver, "_current_stream", lambda index: 6 + index),
    ):
        graph.replay()
    recorder = object.__new__(cuda_graphs.Recorder)
    recorder.device = graph._device
    with mock.patch.object(cuda_graphs, "_current_stream", lambda index: 0 if index == 1 else 7):
        assert recorder.is_current() and seen == [(1, 7)] and library.get_device() == 0


def check_a_failed_precompilation_is_reported_and_tried_again():
    for owner, name in ((sum_kernel, "compile"), (triton.runtime.driver.active.utils, "load_binary")):
        launch = planned(next(_versions))
        with (
            pytest.warns(RuntimeWarning, match=r"could not precompile sum_kernel \(OSError: once\)"),
            mock.patch.object(owner, name, side_effect=OSError("once")),
            only_compiling(),
        ):
            launch(x=X, out=X)
        assert_launches(launch)


def check_a_kernel_that_does_not_fit_runs_with_fewer_stages():
    launch = planned(next(_versions), block=16384, stages=3)  # Two buffers of 64 KB.
    with only_compiling():
        launch(x=X, out=X)
    assert_launches(launch)
    assert launch.fixed[-2] == 2 and counter("last_shared").value in range(65536, 101376)


def check_a_stand_in_holds_kernels_to_its_own_shared_memory():
    profile = dataclasses.replace(PROFILES["nvidia"], shared_memory=40000, is_stand_in=True)
    launch = planned(next(_versions), block=8192, stages=3, profile=profile)  # Two buffers of 32 KB.
    with only_compiling():
        launch(x=X, out=X)
    assert_launches(launch)
    assert launch.fixed[-2] == 2 and counter("last_shared").value in range(32768, 40000)
    before = counter("launches").value
    with pytest.raises(Unsupported, match=r"sum_kernel does not fit .* the limit is 1\)"):
        planned(next(_versions), block=1024, profile=dataclasses.replace(profile, shared_memory=1))(x=X, out=X)
    assert counter("launches").value == before


def check_a_kernel_that_cannot_fit_says_so_and_does_not_run():
    before = counter("launches").value
    counter("shared_limit").value = 1
    with pytest.raises(Unsupported, match=r"sum_kernel does not fit cuda:2 \(shared memory: .* the limit is 1\)"):
        planned(next(_versions), device=2, block=1024, stages=2)(x=X, out=X)
    assert counter("launches").value == before


@pytest.mark.skipif(torch.cuda.is_available(), reason="the stub cannot replace a real driver")
def test_every_check_passes_over_the_stub(tmp_path):
    # In a process of its own, because this one has imported Triton as an interpreter.
    result = run_python("-Werror::RuntimeWarning", __file__, str(tmp_path))
    assert result.returncode == 0, result.stderr[-3000:]


@pytest.mark.parametrize(
    ("name", "reported", "expected"),
    [
        ("nvidia", {"major": 8, "shared_memory_per_block_optin": 101376, "shared_memory_per_block": 49152}, 101376),
        ("amd", {"shared_memory_per_block": 65536}, 65536),
        ("intel", {"local_mem_size": 131072}, 131072),
    ],
)
def test_a_profile_has_the_shared_memory_that_the_device_reports(monkeypatch, name, reported, expected):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: types.SimpleNamespace(**reported))
    assert profiles.device_profile.__wrapped__(torch.device("cuda", 0), name).shared_memory == expected


def nvidia_profile(monkeypatch, major, shared_memory):
    reported = types.SimpleNamespace(major=major, shared_memory_per_block_optin=shared_memory)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: reported)
    return profiles.device_profile.__wrapped__(torch.device("cuda", 0), "nvidia")


@pytest.mark.parametrize("major", [8, 9, 10, 12])
def test_only_hopper_has_the_1x1_routes_and_is_trusted_with_convolutions(monkeypatch, major):
    profile = nvidia_profile(monkeypatch, major, 232448)
    assert profile.convolutions and profile.fused_products == (major == 9) != profile.checks_convolutions


@pytest.mark.parametrize(("card", "shared_memory"), [("a100", 166912), ("rtx", 101376)])
def test_a_stand_in_has_the_other_cards_profile(monkeypatch, card, shared_memory):
    monkeypatch.setenv("NORMFUSE_STAND_IN", card)
    found = profiles.with_stand_in(nvidia_profile(monkeypatch, 9, 232448))
    assert found == dataclasses.replace(nvidia_profile(monkeypatch, 8, shared_memory), is_stand_in=True)


def test_an_unknown_stand_in_is_an_error(monkeypatch):
    monkeypatch.setenv("NORMFUSE_STAND_IN", "v100")
    with pytest.raises(ValueError, match="must be one of a100, rtx"):
        profiles.with_stand_in(PROFILES["nvidia"])


@pytest.mark.gpu
def test_a_profile_has_the_shared_memory_that_triton_allows():
    allowed = triton.runtime.driver.active.utils.get_device_properties(0)["max_shared_mem"]
    assert profiles.device_profile(torch.device("cuda", 0), profiles.native_profile("cuda")).shared_memory == allowed


if __name__ == "__main__":
    library = stub_cuda.install(sys.argv[1])
    for check in [value for name, value in globals().items() if name.startswith("check_")]:
        check()
