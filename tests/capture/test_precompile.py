"""Before a captured graph first runs, its kernels are compiled side by side."""

import contextlib

import torch
import torchvision
from support import DEVICE, channels_last, randn

import normfuse
from normfuse.runtime import launch
from normfuse.runtime.compat import triton as triton_compat
from normfuse.runtime.launch import Launch


def test_the_first_step_launches_only_kernels_that_were_compiled_ahead(monkeypatch, force_route):
    force_route("gram")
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
    resnet = torchvision.models.resnet
    model = resnet.ResNet(resnet.Bottleneck, [2, 1, 1, 1], width_per_group=8)
    model.layer3 = model.layer4 = model.fc = torch.nn.Identity()
    normfuse.fuse(model.to(DEVICE, memory_format=torch.channels_last))
    with torch.autocast(DEVICE, torch.bfloat16):
        model(channels_last(randn(2, 3, 32, 32))).sum().backward()
    assert len(later) > 20 and later <= ahead
    if DEVICE == "cuda":
        assert model.bn1.num_batches_tracked == 1 and model.conv1.weight.grad.isfinite().all()
