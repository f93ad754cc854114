"""Four layers of Linear + batch norm + ReLU, 1,024 wide, for `normfuse bench model`. BATCH sets the batch size."""

import os

import torch
from torch import nn


class Model(nn.Sequential):
    def __init__(self, width, depth):
        layers = ((nn.Linear(width, width), nn.BatchNorm1d(width), nn.ReLU()) for _ in range(depth))
        super().__init__(*(module for layer in layers for module in layer))


def get_init_inputs():
    return [1024, 4]


def get_inputs():
    return [torch.randn(int(os.environ.get("BATCH", "256")), 1024)]
