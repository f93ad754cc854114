"""Writes the pickles that tests/integration/test_compatibility.py loads. Never write them anew with later code.

Run it with the oldest supported torch, and with the source of a release on PYTHONPATH:

    python tools/write_pickles.py tests/data/COMMIT
"""

import os
import sys
from pathlib import Path

os.environ.update(TRITON_INTERPRET="1", NORMFUSE_BACKEND="triton")

import torch
from torch import nn

import normfuse

folder = Path(sys.argv[1])
folder.mkdir(parents=True, exist_ok=True)
torch.manual_seed(0)


def conv() -> nn.Module:
    return nn.Conv2d(4, 4, 1)


def norm(kind: type[nn.Module] = nn.BatchNorm2d) -> nn.Module:
    module = kind(4, momentum=0.3)
    for tensor in (module.weight, module.bias, module.running_mean, module.running_var):
        nn.init.uniform_(tensor, 0.5, 1.5)
    return module


images = torch.randn(3, 4, 2, 3)
model = normfuse.fuse(nn.Sequential(conv(), norm(), nn.ReLU(), conv(), norm()))
model(images)  # A model is saved after it has run.
objects = {
    "fused": model,
    "BatchNormAct": normfuse.nn.BatchNormAct(norm(), "leaky_relu", negative_slope=0.2),
    "ConvBatchNorm": normfuse.nn.ConvBatchNorm(conv(), norm(), "silu"),
    "GateBlendNormalize": normfuse.nn.GateBlendNormalize(1, 0.5, eps_mode="clamp"),
    "LeakyReLU": normfuse.nn.LeakyReLU(0.3),
    "LinearBatchNorm": normfuse.nn.LinearBatchNorm(nn.Linear(4, 4), norm(nn.BatchNorm1d), "relu"),
    "Normalize": normfuse.nn.Normalize(2.0, -1, 1.5),
    "ResidualUnit": normfuse.nn.ResidualUnit(conv(), norm(), conv(), norm(), "relu"),
    "SoftMarginLoss": normfuse.nn.SoftMarginLoss("sum"),
    "Report": normfuse.explain(model, images),
    "Branch": normfuse.Branch(
        images, torch.randn(4, 4, 3, 3), None, torch.zeros(4), torch.ones(4), training=True, eps=0.25, padding=1
    ),
    "finalize": normfuse.batch_norm_finalize(
        torch.tensor([4.0, 8.0]), torch.tensor([16.0, 76.0]), 4, None, None, training=True, eps=1.0
    ),
}
if hasattr(normfuse.nn, "GroupNormAct"):  # From 86efa1a on.
    instance = nn.InstanceNorm2d(4, momentum=0.3, affine=True, track_running_stats=True)
    objects["GroupNormAct"] = normfuse.nn.GroupNormAct(nn.GroupNorm(2, 4, eps=0.25), "silu")
    objects["InstanceNormAct"] = normfuse.nn.InstanceNormAct(instance, "leaky_relu", negative_slope=0.2)
    for inductor in (True, False):
        layers = nn.Sequential(norm(), conv(), nn.Softplus(), nn.Tanh())
        objects[f"fused_inductor_{inductor}"] = normfuse.fuse(layers, inductor=inductor)
for name, value in objects.items():
    torch.save(value, folder / f"{name}.pt")
