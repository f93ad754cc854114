"""Compares a fused model with its unfused copy. In float64, so that any real difference shows."""

import copy

import torch
from support import DEVICE, randn
from torch import nn

import normfuse


class Model(nn.Module):
    """Two convolutions and two batch norms, wired by a function."""

    def __init__(self, wiring, **options):
        super().__init__()
        self.wiring = wiring
        self.conv, self.conv2 = nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 1)
        self.bn, self.bn2 = nn.BatchNorm2d(4, **options), nn.BatchNorm2d(4, **options)

    def forward(self, x):
        return self.wiring(self, x)


def two_blocks(m, x):
    y = torch.relu(m.bn(m.conv(x)))
    return torch.relu(m.bn2(m.conv2(y)) + y)


def batch(size=3):
    return randn(size, 4, 2, 3, dtype=torch.float64)


def pair(model):
    """The model fused, and an unfused copy."""
    model = model.to(DEVICE, torch.float64)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 1:
                parameter.add_(0.2 * torch.randn_like(parameter))
    stock = copy.deepcopy(model)
    return normfuse.fuse(model), stock


def step(model, x):
    """Everything that one forward and backward pass leaves behind."""
    torch.manual_seed(1)
    model.zero_grad()
    leaf = x.clone().requires_grad_()
    given = leaf * 1
    outputs = model(given)
    outputs = [outputs] if isinstance(outputs, torch.Tensor) else list(outputs)
    torch.autograd.backward(outputs, [randn(*out.shape, dtype=out.dtype) for out in outputs])
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    return {
        "outputs": outputs,
        "input": given,
        "dx": leaf.grad,
        "gradients": gradients,
        "buffers": dict(model.named_buffers()),
    }


def assert_same_step(fused, stock, x, tolerance=1e-9):
    torch.testing.assert_close(step(fused, x), step(stock, x), rtol=tolerance, atol=tolerance)


def without_inductor(graph, inputs, settings):
    """Stands in for Inductor: traces forward and backward, and generates no code."""
    return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
