"""The normalizations and losses that `fuse` finds."""

import pytest
import torch
import torch.nn.functional as F
from fuse_support import assert_same_step, pair
from support import DEVICE, randn
from torch import nn

import normfuse

BLEND, ALONE, LOSS = [("blend", "normalize")], [("normalize",)], [("soft_margin_loss",)]


class Gated(nn.Module):
    def __init__(self, wiring):
        super().__init__()
        self.wiring, self.linear = wiring, nn.Linear(6, 18)

    def forward(self, x):
        a, b, gate = self.linear(x).chunk(3, -1)
        return self.wiring(a, b, gate.sigmoid())


def by_hand(v):
    return v * torch.rsqrt((v * v).sum(-1, keepdim=True) + 0.5)


def blend_returned(a, b, g):
    v = g * a + (1 - g) * b
    return by_hand(v), v


def norm_returned(a, b, g):
    inverse = torch.rsqrt((a * a).sum(-1, keepdim=True) + 0.5)
    return a * inverse, inverse


def shared_complement(a, b, g):
    rest = 1 - g
    return by_hand(g * a + rest * b), rest


def input_changed_after_the_blend(a, b, g):
    a = a.clone()
    v = torch.lerp(b, a, 0.3)
    a.mul_(2)
    return F.normalize(v), a


def complement_changed(a, b, g):
    rest = 1 - g
    rest[0] = 3
    return by_hand(g * a + rest * b)


@pytest.mark.parametrize(
    ("wiring", "expected"),
    [
        (lambda a, b, g: F.normalize(a, eps=2.0), ALONE),
        (lambda a, b, g: by_hand(a), ALONE),
        (lambda a, b, g: a / (0.5 + a.pow(2).sum(dim=0, keepdim=True)).sqrt(), ALONE),
        (lambda a, b, g: (torch.sum(a.square(), [1], True) + 0.5).rsqrt() * a, ALONE),
        (lambda a, b, g: by_hand(g * a + (1 - g) * b), BLEND),
        (lambda a, b, g: F.normalize(b * (1.0 - g) + a * g, dim=-1, eps=1.0), BLEND),
        (lambda a, b, g: F.normalize(torch.lerp(a, b, g)), BLEND),
        (lambda a, b, g: by_hand(a.lerp(b, 0.25)), BLEND),
        (lambda a, b, g: normfuse.gate_blend_normalize(a, b, g[0], eps=0.5), BLEND),
        (lambda a, b, g: by_hand(g * a + (2 - g) * b), ALONE),
        (lambda a, b, g: by_hand(g * a + (1 - a) * b.exp() * 2), ALONE),
        (blend_returned, ALONE),
        (shared_complement, BLEND),
        (input_changed_after_the_blend, ALONE),
        (complement_changed, ALONE),
        (norm_returned, []),
        (lambda a, b, g: F.normalize(a, p=1), []),
        (lambda a, b, g: b * torch.rsqrt((a * a).sum(-1, keepdim=True) + 0.5), []),
        (lambda a, b, g: a * torch.rsqrt((a * a).sum(-1) + 0.5), []),
        (lambda a, b, g: a * torch.rsqrt((a * a).mean(-1, keepdim=True) + 0.5), []),
        (lambda a, b, g: F.soft_margin_loss(a, b.detach().sign()), LOSS),
        (lambda a, b, g: F.soft_margin_loss(a, b.detach().sign(), reduction="none"), LOSS),
        (lambda a, b, g: normfuse.soft_margin_loss(a, b.detach().sign()), LOSS),
    ],
)
def test_what_is_found_gives_eagers_results(launches, wiring, expected):
    fused, stock = pair(Gated(wiring))
    x = randn(6, 6, dtype=torch.float64)
    assert_same_step(fused, stock, x)
    assert bool(launches) == bool(expected)
    assert [entry.ops for entry in normfuse.explain(fused, x).fused] == expected


@pytest.mark.parametrize(
    "wiring",
    [
        lambda a, b, g: by_hand(g * a + (1 - g) * b),
        lambda a, b, g: F.normalize(a),
        lambda a, b, g: F.soft_margin_loss(a, b.detach()),
    ],
)
def test_autocast_gives_eagers_dtypes(launches, wiring):
    fused, stock = (model.float() for model in pair(Gated(wiring)))
    x = randn(6, 6)
    with torch.autocast(DEVICE, torch.bfloat16):
        torch.testing.assert_close(fused(x), stock(x), rtol=0.02, atol=0.02)
    assert launches


def test_our_leaky_relu_keeps_its_kernel_inside_a_fused_model(launches):
    fused, stock = pair(Gated(lambda a, b, g: normfuse.leaky_relu(a * b, 0.3, inplace=True)))
    assert_same_step(fused, stock, randn(6, 6, dtype=torch.float64))
    assert len(launches) == 4


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b, g: normfuse.gate_blend_normalize(a, b, g),
        lambda a, b, g: normfuse.normalize(a),
        lambda a, b, g: normfuse.leaky_relu(a),
        lambda a, b, g: normfuse.soft_margin_loss(a, b),
        lambda a, b, g: normfuse.batch_norm(a, None, None, training=True, residual=b, activation="silu"),
        lambda a, b, g: a * normfuse.batch_norm_finalize(b[0], g[0] + 9, 4, None, None, training=True).scale,
    ],
)
def test_the_operators_trace_and_transform_as_pytorchs_do(function):
    a, b, g = (randn(5, 6) for _ in range(3))
    expected = function(a.requires_grad_(), b, g)
    torch.testing.assert_close(
        torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)(a, b, g), expected
    )
    torch.testing.assert_close(
        torch.func.grad(lambda a: (function(a, b, g) * g).sum())(a), torch.autograd.grad((expected * g).sum(), a)[0]
    )
