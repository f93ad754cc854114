"""A model that sets itself up is traced again, but not between a checkpoint's forward pass and its recomputation."""

import pytest
import torch
from fuse_support import Model, batch, pair, two_blocks
from torch import nn
from torch.utils.checkpoint import checkpoint

from normfuse.graph.capture.install import regions
from normfuse.graph.capture.policy import MOST_SET_UPS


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


class Head(nn.Module):
    """Like a detector's, it builds a grid for each new size."""

    def __init__(self, always=False):
        super().__init__()
        self.body, self.stride, self.size, self.always = Model(normalizes), torch.tensor(8.0), None, always

    def forward(self, x):
        y = self.body(x)
        if self.always or self.size != y.shape:
            self.grid, self.size = y.new_full(y.shape[2:], self.stride.tolist()), y.shape
        return y + self.grid


def served(model, inputs):
    """The fused model's regions, after these calls."""
    fused, eager = (one.eval() for one in pair(model))
    with torch.no_grad():
        for x in inputs:
            torch.testing.assert_close(fused(x), eager(x))
    return regions(fused)


def test_a_server_that_sets_itself_up_for_each_size_compiles_none_of_its_parts():
    found = served(Head(), [batch()[:, :, :2], batch(), batch()])
    assert found[""].latest.startswith("1 fused") and found["body"].runner is None


def test_one_that_does_so_in_every_call_gets_its_parts_fused():
    assert served(Head(always=True), [batch()] * (MOST_SET_UPS + 1))["body"].latest.startswith("1 fused")
