"""A checkpoint around a fused model recomputes just what forward computed, whatever has happened in between."""

import contextlib

import pytest
import torch
from fuse_support import Model, batch, pair, two_blocks
from support import DEVICE, assert_values, column
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import normfuse


@pytest.mark.parametrize(
    "prepare", [normfuse.fuse, normfuse.nn.BatchNormAct, lambda bn: bn], ids=["fuse", "nn", "eager"]
)
def test_a_cumulative_average_moves_when_recomputation_stops_early(launches, prepare):
    bn = nn.BatchNorm1d(1, momentum=None).to(DEVICE)
    model = prepare(bn)
    for mean in (0, 10, 20):
        checkpoint(model, column(mean - 1, mean + 1, grad=True), use_reentrant=False).square().sum().backward()
    assert_values(torch.stack([bn.running_mean[0], bn.running_var[0], bn.num_batches_tracked]), [10, 2, 6])


def results_alike(models, use):
    found = []
    for model in models:
        torch.manual_seed(3)
        use(model).backward()
        found.append(([parameter.grad for parameter in model.parameters()], model.state_dict()))
    torch.testing.assert_close(*found)


def test_giving_up_between_forward_and_backward():
    class Tagged(Model):
        def forward(self, x, tag):
            return two_blocks(self, x) * len(tag)

    def use(model):
        return sum(checkpoint(model, batch(), "x" * count, use_reentrant=False).sin().sum() for count in range(13))

    with pytest.warns(RuntimeWarning, match="no longer traced"):
        results_alike(pair(Tagged(None)), use)


def test_a_later_and_more_general_graph_is_not_used_to_recompute(force_route):
    """With symbolic sizes the first convolution joins its chain, and so saves its tensors after the second."""

    def wiring(m, x):
        y = m.conv(x.sin())
        return m.bn(y) + m.conv2(x.cos())

    force_route("library")
    results_alike(
        pair(Model(wiring)),
        lambda model: sum(checkpoint(model, batch(size), use_reentrant=False).sin().sum() for size in (3, 5, 3)),
    )


@pytest.mark.parametrize(
    "watching",
    [
        lambda: FlopCounterMode(display=False),
        lambda: nn.modules.module.register_module_forward_hook(lambda *_: None),
        contextlib.nullcontext,
    ],
    ids=["dispatch mode", "global hook", "nothing"],
)
@pytest.mark.parametrize("inside", [False, True])
def test_what_made_forward_run_in_eager_may_be_gone_by_backward(watching, inside):
    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.block = Model(two_blocks)

        def forward(self, x):
            return checkpoint(self.block, x, use_reentrant=False) if inside else self.block(x)

    def use(model):
        with watching():
            return (model(batch()) if inside else checkpoint(model, batch(), use_reentrant=False)).sin().sum()

    results_alike(pair(Outer()), use)
