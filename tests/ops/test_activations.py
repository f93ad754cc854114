"""Each row of the table of activations agrees with its device code, and with every spelling that it claims."""

import traceback

import pytest
import torch
from batch_norm_support import SLOPE, compare
from fuse_support import Model, assert_same_step, batch, pair
from support import randn, tensor

import normfuse
from normfuse.ops import activations
from normfuse.ops.activations import ACTIVATIONS


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_a_rows_mask_and_kinks_describe_its_derivative(name):
    row, z = ACTIVATIONS[name], (torch.arange(-8000, 8000, dtype=torch.float64) + 0.5).div(1000).requires_grad_()
    [slopes] = torch.autograd.grad(row.reference(z, SLOPE).sum(), z)
    assert z[1:][slopes.diff().abs() > 0.01].round(decimals=2).tolist() == list(row.kinks)
    if row.mask is not None:
        assert torch.equal(slopes, torch.where(row.mask(z), z.new_ones(()), SLOPE * row.has_slope))


@pytest.mark.parametrize(
    ("name", "spelling"),
    [(name, spelling) for name, row in ACTIVATIONS.items() for spelling in row.spellings],
    ids=lambda target: getattr(target, "__name__", target),
)
def test_every_spelling_is_matched(name, spelling):
    bind = ACTIVATIONS[name].spellings[spelling]
    options = {"approximate": "tanh"} if name == "gelu_tanh" else {}
    arguments = next(given for given in [(), (0.0, 6.0)] if bind(None, *given, **options) is not None)
    function = getattr(torch.Tensor, spelling) if isinstance(spelling, str) else spelling
    fused, stock = pair(Model(lambda m, x: function(m.bn(x), *arguments, **options)))
    assert normfuse.explain(fused, batch()).fused[0].ops == ("batch_norm", name)
    assert_same_step(fused, stock, batch())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", ["gelu_tanh", "mish", "elu", "tanh", "sigmoid"])
def test_tiny_and_huge_values_keep_their_digits(name, dtype, launches):
    z = tensor([[1e-20, -1e-7, 1e-3, -0.29, 0.31, -2.5, 19, 21, -200, 1e4, -1e4]], dtype, grad=True)
    zeros = torch.zeros_like(z[0])
    out = normfuse.batch_norm(z, zeros, zeros + 1, eps=0.0, activation=name)
    exact = ACTIVATIONS[name].reference(z.double(), 0.0)
    found, expected = ((y.double(), *torch.autograd.grad(y.sum(), z)) for y in (out, exact))
    unit = torch.finfo(dtype).eps
    torch.testing.assert_close(found[0], expected[0], rtol=200 * unit, atol=1e-40)
    torch.testing.assert_close(found[1], expected[1], rtol=8 * unit, atol=8 * unit)
    assert len(launches) == 2


def test_a_row_with_no_device_code_does_not_compile(monkeypatch, fresh_plans, launches):
    monkeypatch.setitem(ACTIVATIONS, "sine", activations.Activation(lambda z, slope: z.sin(), {}))
    with pytest.raises(Exception) as failure:
        normfuse.batch_norm(randn(4, 3), None, None, training=True, activation="sine")
    assert "no device code" in "".join(traceback.format_exception(failure.value))  # The compiler names it as a cause.
    compare(randn(4, 3), launches, activation="silu")
