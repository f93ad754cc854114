"""An output may get None for its gradient, as behind a backward hook. Then no input gets one, not even zeros."""

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, channels_last, randn
from torch import nn

import normfuse


class Stop(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: None)


class Ending(nn.Module):
    def __init__(self, ending):
        super().__init__()
        self.ending, self.bn, self.gn = ending, nn.BatchNorm2d(24), nn.GroupNorm(2, 24)
        self.dense, self.wide = nn.Conv2d(24, 24, 1), nn.Conv2d(24, 24, 3, padding=1)
        self.depthwise, self.grouped = (nn.Conv2d(24, 24, 3, padding=1, groups=groups) for groups in (24, 2))

    def forward(self, x):
        return self.ending(self, x)


ENDINGS = {
    "batch norm": lambda m, x: m.bn(x).relu(),
    "group norm": lambda m, x: m.gn(x),
    "a product": lambda m, x: m.bn(m.dense(x)),
    "a cancelled bias": lambda m, x: m.bn(m.wide(x)),
    "depthwise": lambda m, x: m.depthwise(m.bn(x)),
    "grouped": lambda m, x: m.grouped(m.bn(x)),
    "a gate": lambda m, x: (y := m.bn(x)) * y.mean((2, 3), keepdim=True).sigmoid(),
    "normalize": lambda m, x: F.normalize(m.dense(x)),
    "a loss": lambda m, x: F.soft_margin_loss(m.dense(x), x.detach().sign()),
}


@pytest.mark.parametrize("name", [*ENDINGS, "leaky_relu"])
def test_no_gradient_leads_to_none(launches, name):
    x = channels_last(randn(2, 24, 4, 4, dtype=torch.float16)).requires_grad_()
    model = Ending(ENDINGS.get(name)).to(DEVICE, torch.float16, memory_format=torch.channels_last)
    Stop.apply(normfuse.fuse(model)(x) if name in ENDINGS else normfuse.leaky_relu(x)).sum().backward()
    assert launches and [name for name, leaf in (("x", x), *model.named_parameters()) if leaf.grad is not None] == []
