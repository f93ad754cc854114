"""DCGAN's discriminator for 64-pixel images, for `normfuse bench model`. BATCH sets the batch size."""

import os

import torch
from torch import nn


class Model(nn.Sequential):
    def __init__(self, width):
        super().__init__(nn.Conv2d(3, width, 4, 2, 1, bias=False), nn.LeakyReLU(0.2, inplace=True))
        for inputs in (width, 2 * width, 4 * width):
            conv = nn.Conv2d(inputs, 2 * inputs, 4, 2, 1, bias=False)
            self.extend([conv, nn.BatchNorm2d(2 * inputs), nn.LeakyReLU(0.2, inplace=True)])
        self.extend([nn.Conv2d(8 * width, 1, 4, bias=False), nn.Sigmoid()])


def get_init_inputs():
    return [64]


def get_inputs():
    return [torch.randn(int(os.environ.get("BATCH", 1024)), 3, 64, 64)]
