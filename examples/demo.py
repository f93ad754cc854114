"""Trains a stock ResNet with and without `normfuse.fuse`, and compares time, memory and results."""

import copy
import importlib.util
import os
import statistics
import warnings

import torch
import torch.nn.functional as F

GPU = torch.cuda.is_available()
INTERPRETS = not GPU and importlib.util.find_spec("triton") is not None
if INTERPRETS:  # Triton reads this when it is imported, which importing torchvision may do.
    os.environ.update(TRITON_INTERPRET="1", NORMFUSE_BACKEND="triton")
    warnings.filterwarnings("ignore", ".* encountered in ")  # The interpreter also computes lanes that are masked.

from torchvision.models import resnet

import normfuse
from normfuse.bench import timing
from normfuse.bench.accuracy import relative_error


def training_step(model, images, labels, losses):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.002, momentum=0.9, fused=True)

    def step():
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, enabled=GPU):
            loss = F.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())

    return step


def tiny_resnet():
    stem = [torch.nn.Conv2d(3, 8, 3), torch.nn.BatchNorm2d(8), torch.nn.ReLU()]
    head = [torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), torch.nn.Linear(8, 10)]
    return torch.nn.Sequential(*stem, resnet.BasicBlock(8, 8), *head)


def main():
    torch.manual_seed(0)
    if GPU:
        # Each GiB of memory holds about ten images of a step.
        device, model, size = "cuda", resnet.resnet50(), 224
        batch = min(256, max(torch.cuda.mem_get_info()[0] >> 30, 1) * 8)
        torch.backends.cudnn.benchmark = True
        print(f"ResNet-50, batch {batch}, bfloat16 autocast, on {torch.cuda.get_device_name()}.")
        print("The first steps tune cuDNN, capture the model and compile the kernels.", flush=True)
    else:
        device, model, size, batch = "cpu", tiny_resnet(), 10, 8
        where = "through the kernels in Triton's interpreter" if INTERPRETS else "in eager, since there is no Triton"
        print(f"No GPU found. A tiny ResNet runs {where}.\nThat says nothing of the kernels' speed.\n")
    stock = model.to(device)
    fused = normfuse.fuse(copy.deepcopy(stock))
    images = torch.randn(batch, 3, size, size, device=device)
    labels = torch.randint(10, (batch,), device=device)
    losses = {"eager": [], "fused": []}
    steps = {name: training_step(m, images, labels, losses[name]) for name, m in (("eager", stock), ("fused", fused))}

    seconds = timing.wall_seconds(steps, calls=5 if GPU else 1, rounds=3)
    if GPU:
        for name, step in steps.items():
            milliseconds, gibibytes = 1e3 * statistics.median(seconds[name]), timing.peak_bytes(step) / 2**30
            print(f"{name}: {milliseconds:.1f} ms a step, {gibibytes:.1f} GiB")
        print(f"speed-up: {timing.median_ratio(seconds['eager'], seconds['fused']):.2f}x")
    else:
        print(normfuse.explain(fused, images), end="\n\n")
    for name, values in losses.items():
        print(f"{name}: the loss went from {values[0]:.4f} to {values[-1]:.4f} in {len(values)} steps")
    difference = relative_error(list(fused.parameters()), list(stock.parameters()))
    print(f"relative difference between the trained weights: {difference:.1e}")


if __name__ == "__main__":
    main()
