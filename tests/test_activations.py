"""Each row of the table of activations agrees with its device code, and with every spelling that it claims."""

import traceback

import pytest
import torch
from batch_norm_support import SLOPE, compare
from fuse_support import Model, assert_same_step, batch, pair
from support import randn

import normfuse
from normfuse.ops import activations
from normfuse.ops.activations import ACTIVATIONS, SPELLINGS


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_a_rows_mask_and_kinks_describe_its_derivative(name):
    row, z = ACTIVATIONS[name], (torch.arange(-8000, 8000, dtype=torch.float64) + 0.5).div(1000).requires_grad_()
    [slopes] = torch.autograd.grad(row.reference(z, SLOPE).sum(), z)
    assert z[1:][slopes.diff().abs() > 0.01].round(decimals=2).tolist() == list(row.kinks)
    if row.mask is not None:
        assert torch.equal(slopes, torch.where(row.mask(z), z.new_ones(()), SLOPE * row.has_slope))


@pytest.mark.parametrize("spelling", SPELLINGS, ids=lambda target: getattr(target, "__name__", f"method {target}"))
def test_every_spelling_is_matched(spelling):
    name, bind = SPELLINGS[spelling]
    arguments = next(given for given in [(), (0.0, 6.0), ("tanh",)] if bind(None, *given) is not None)
    function = getattr(torch.Tensor, spelling) if isinstance(spelling, str) else spelling
    fused, stock = pair(Model(lambda m, x: function(m.bn(x), *arguments)))
    assert normfuse.explain(fused, batch()).fused[0].ops == ("batch_norm", name)
    assert_same_step(fused, stock, batch())


def test_a_row_with_no_device_code_does_not_compile(monkeypatch, fresh_plans, launches):
    monkeypatch.setitem(ACTIVATIONS, "tanh", activations.Activation(lambda z, slope: z.tanh(), {}))
    with pytest.raises(Exception) as failure:
        normfuse.batch_norm(randn(4, 3), None, None, training=True, activation="tanh")
    assert "no device code" in "".join(traceback.format_exception(failure.value))  # The compiler names it as a cause.
    compare(randn(4, 3), launches, activation="silu")
