"""Stock architectures give the same outputs, gradients and buffers fused and unfused, with every batch norm fused."""

import copy

import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
from fuse_support import assert_same_step, pair
from support import DEVICE, assert_accurate, channels_last, randn

import normfuse
from normfuse.runtime import cuda_graphs
from normfuse.runtime.launch import Launch

MODELS = [
    "torchvision:resnet18",
    "torchvision:resnet50",
    "torchvision:resnext50_32x4d",
    "torchvision:densenet121",
    "torchvision:mobilenet_v2",
    "torchvision:mobilenet_v3_small",
    "torchvision:efficientnet_b0",
    "torchvision:shufflenet_v2_x0_5",
    "timm:regnety_002",
    "timm:cspdarknet53",
    "timm:test_resnet",
    "timm:test_efficientnet",
]
SMALL = ("timm:test_resnet", "timm:test_efficientnet")
TRACED_WITHOUT_A_GPU = ("torchvision:resnet50", "torchvision:efficientnet_b0", "timm:cspdarknet53", *SMALL)


def models(without_a_gpu):
    return [pytest.param(name, marks=() if name in without_a_gpu else pytest.mark.gpu) for name in MODELS]


def build(name):
    library, _, name = name.partition(":")
    return (timm.create_model if library == "timm" else torchvision.models.get_model)(name, num_classes=10)


@pytest.mark.parametrize("name", models(SMALL[1:]))
def test_a_training_step_is_eagers(launches, name):
    fused, stock = pair(build(name).to(memory_format=torch.channels_last))
    size = 32 if name in SMALL else 64
    assert_same_step(fused, stock, channels_last(randn(4, 3, size, size, dtype=torch.float64)), tolerance=1e-7)
    count = sum(isinstance(module, torch.nn.BatchNorm2d) for module in stock.modules())
    assert sum(launch.kernel.__name__ == "forward_kernel" for launch in launches) >= count
    assert all(buffer == 1 for name, buffer in fused.named_buffers() if "num_batches" in name)


@pytest.mark.parametrize("name", models(TRACED_WITHOUT_A_GPU))
def test_every_batch_norm_is_fused(monkeypatch, name):
    monkeypatch.setattr(Launch, "__call__", lambda *args, **named: None)  # The interpreter would take minutes.
    x = randn(2, 3, 32, 32)
    model = build(name).to(x.device)
    monkeypatch.setenv("NORMFUSE_REPLAY", "1")
    monkeypatch.setattr(cuda_graphs, "recorder", lambda device: True)
    report = normfuse.explain(model, x)
    assert report.replay == ("graph 1 is replayed while the step is CPU-bound",)
    names = {name for name, module in model.named_modules() if isinstance(module, torch.nn.BatchNorm2d)}
    assert {entry.name for entry in report.fused} == names and not report.skipped
    if name == "torchvision:resnet50":
        assert sum(entry.ops[-3:] == ("batch_norm", "add", "relu") for entry in report.fused) == 16
        assert sum("fork" in entry.route for entry in report.fused) == 16


def pretrained(name):
    try:
        return timm.create_model(name, pretrained=True)
    except Exception as error:  # Each layer between here and the model hub has its own errors.
        pytest.skip(f"the weights cannot be downloaded: {type(error).__name__}")


@pytest.mark.gpu
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_pretrained_resnet50_is_served_with_eagers_logits(monkeypatch, launches, dtype, autocast):
    monkeypatch.setenv("NORMFUSE_BACKEND", "auto")
    stock = pretrained("resnet50.a1_in1k").to(DEVICE, torch.float32 if autocast else dtype).eval()
    x = F.interpolate(randn(128, 3, 12, 12), 224, mode="bicubic").to(stock.fc.weight.dtype)
    with torch.no_grad():
        exact = torch.cat(list(map(copy.deepcopy(stock).double(), x.double().split(16))))
        with torch.autocast(DEVICE, dtype, autocast):
            ours, theirs = normfuse.fuse(copy.deepcopy(stock))(x), stock(x)
    print(*(f"{(one - exact).norm() / exact.norm():.2e}" for one in (ours, theirs)), "are our error and eager's")
    assert_accurate("logits", ours, theirs, exact)
    assert "product_kernel" in {one.kernel.__name__ for one in launches}


@pytest.mark.parametrize("training", [False, True])
def test_a_pretrained_resnet_gives_the_same_logits(launches, training):
    stock = pretrained("resnet18.a1_in1k")
    size = 224 if DEVICE == "cuda" else 32
    x = channels_last(F.interpolate(randn(4, 3, 12, 12), size, mode="bicubic"))
    stock = stock.to(DEVICE, memory_format=torch.channels_last).train(training)
    with torch.no_grad():
        ours, exact = normfuse.fuse(copy.deepcopy(stock))(x), copy.deepcopy(stock).double()(x.double())
        theirs = stock(x)
    print(f"logits up to {exact.abs().max():.1f} differ by {(ours - theirs).abs().max():.1e}")
    assert_accurate("logits", ours, theirs, exact)
    assert torch.equal(ours.argmax(1), theirs.argmax(1)) and len(launches) >= 20
