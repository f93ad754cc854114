"""Before a captured graph first runs, its kernels are compiled side by side."""

import contextlib

import pytest
import torch
import torchvision
from support import DEVICE, channels_last, randn
from torch import nn

import normfuse
from normfuse.graph.capture import precompile
from normfuse.runtime import launch
from normfuse.runtime.compat import triton as triton_compat
from normfuse.runtime.launch import Launch


@pytest.fixture
def kernels(monkeypatch, fresh_plans):
    """Those compiled ahead, and those launched."""
    ahead, later, ordinary = set(), set(), Launch._launch_ordinarily

    def noting(self, arguments):
        compiling = launch._compiling.get() is not None
        dtypes = tuple(getattr(value, "dtype", None) for value in arguments)
        (ahead if compiling else later).add((self.kernel.__name__, self.fixed, dtypes))
        return ordinary(self, arguments) if DEVICE == "cuda" else None  # The interpreter would take minutes.

    monkeypatch.setattr(Launch, "_launch_ordinarily", noting)
    if DEVICE == "cpu":
        monkeypatch.setattr(launch, "is_compiled", lambda tensor: True)
        monkeypatch.setattr(triton_compat, "compiling_in_parallel", lambda: contextlib.nullcontext(print))
    return ahead, later


def test_the_first_step_launches_only_kernels_that_were_compiled_ahead(kernels, force_route):
    force_route("gram")
    ahead, later = kernels
    resnet = torchvision.models.resnet
    model = resnet.ResNet(resnet.Bottleneck, [2, 1, 1, 1], width_per_group=8)
    model.layer3 = model.layer4 = model.fc = nn.Identity()
    normfuse.fuse(model.to(DEVICE, memory_format=torch.channels_last))
    with torch.autocast(DEVICE, torch.bfloat16):
        model(channels_last(randn(2, 3, 32, 32))).sum().backward()
    assert len(later) > 20 and later <= ahead
    if DEVICE == "cuda":
        assert model.bn1.num_batches_tracked == 1 and model.conv1.weight.grad.isfinite().all()


def server():
    layers = nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.Hardswish()
    return normfuse.fuse(nn.Sequential(*layers).to(DEVICE).eval())


def serve(model, *sizes, mode=torch.no_grad):
    with mode():
        for size in sizes:
            model(randn(size, 4, 9, 9))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_servers_second_batch_size_compiles_the_kernels_of_the_others(kernels, traces, mode):
    (ahead, later), model = kernels, server()
    serve(model, 2, 3, mode=mode)
    at_first = set(later)
    serve(model, *range(4, 16), mode=mode)  # On the CPU, a convolution has another backend from 16 on.
    assert len(traces) == 2 and at_first < later <= ahead


def test_no_large_tensor_is_made_for_a_batch_size_that_has_not_come(kernels, monkeypatch):
    monkeypatch.setattr(precompile, "LARGEST_BLANK", 5 * 8 * 7 * 7 * 4)
    (ahead, later), model = kernels, server()
    serve(model, 2, 3, 4, 5)
    assert later <= ahead
    serve(model, 6)
    assert not later <= ahead
