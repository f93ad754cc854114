"""Model files for the command line's tests."""

from pathlib import Path

ROOT = Path(__file__).parents[1]
RELEASED = ROOT / "tests/data/aeece6d"
MODEL_FILE = """
import torch
from torch import nn

class Model(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear, self.bn = nn.Linear(width, width), nn.BatchNorm1d(width)

    def forward(self, x, scale):
        return torch.relu(self.bn(self.linear(x)) + x) * scale

def get_inputs():
    return [torch.randn(16, 8), 2.0]

def get_init_inputs():
    return [8]
"""


CLASS_FILE = """
import argparse
from torch import nn

argparse.ArgumentParser().parse_args()

class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU())

class Wide(nn.Linear):
    pass

def build():
    return Net()

def number():
    return 3

net = Net()
"""
