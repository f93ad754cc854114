"""A second try at tracing, between a checkpoint's forward pass and its recomputation."""

import pytest
import torch
from fuse_support import Model, batch, pair, two_blocks
from torch import nn
from torch.utils.checkpoint import checkpoint


def normalizes(m, x):
    return m.bn(m.conv(x))


class SetsUp(nn.Module):
    def __init__(self, needs_setup=True):
        super().__init__()
        self.a, self.b, self.ready = Model(normalizes), Model(two_blocks), not needs_setup

    def forward(self, x):
        if not self.ready:
            print("setting up")
            self.ready = True
        return self.b(torch.relu(self.a(x) + x))


def saved(model, x):
    return checkpoint(model, x, use_reentrant=False)


class Stack(nn.ModuleList):
    def __init__(self, blocks, checkpointed):
        super().__init__(blocks)
        self.checkpointed = checkpointed

    def forward(self, x):
        print(end="")
        for number, block in enumerate(self):
            x = saved(block, x) if number in self.checkpointed else block(x)
        return x


def same(model, use):
    x, found = batch().contiguous(memory_format=torch.channels_last).requires_grad_(), []
    for one in pair(model):
        for _ in range(2):
            use(one, x).sin().sum().backward()
        found.append([p.grad for p in one.parameters()])
    torch.testing.assert_close(*found)


def teacher(m, x):
    out = saved(m, x)
    with torch.no_grad():
        target = m(x)
    return out * target


USES = {
    "checkpointed_then_plain": lambda m, x: saved(m, x) + m(x),
    "checkpointed_then_no_grad": teacher,
    "plain_checkpointed_plain": lambda m, x: m(x) + saved(m, x) + m(x),
}


@pytest.mark.parametrize("name", USES)
def test_a_model_that_sets_itself_up_recomputes_as_it_computed(name):
    same(SetsUp(), USES[name])


@pytest.mark.parametrize(("checkpointed", "setup"), [((0,), (1, 1, 1)), ((0, 2), (1, 0, 0))], ids=str)
def test_equal_blocks_recompute_as_they_computed(checkpointed, setup):
    blocks = [SetsUp(False) for _ in range(3)]
    for block, needs in zip(blocks, setup, strict=True):
        block.ready = not needs
    same(Stack(blocks, checkpointed), lambda m, x: m(x))
