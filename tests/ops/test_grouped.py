"""A convolution of few groups runs as a dense one, and values that are not finite stay in their group."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st
from support import assert_accurate, channels_last, compare_function, randn

from normfuse.ops.chain.spec import Conv
from normfuse.ops.conv.grouped import grouped

PAIRS = lambda least, most: st.tuples(*[st.integers(least, most)] * 2)  # noqa: E731


def dense(x, weight, bias, geometry, groups):
    return grouped.convolve(Conv("conv", *geometry, groups), x, weight, bias)


def eager(x, weight, bias, geometry, groups):
    if x.is_cuda or x.element_size() > 2:
        return F.conv2d(x, weight, bias, *geometry, groups)
    return F.conv2d(x.float(), weight.float(), bias.float(), *geometry, groups).to(x.dtype)


def operands(width, groups, size, dtype, side=9):
    x, weight = (
        channels_last(randn(2, width * groups, side, side + 1, dtype=dtype)),
        randn(width * groups, width, *size),
    )
    return [tensor.requires_grad_() for tensor in (x, (weight / 8).to(dtype), randn(width * groups, dtype=dtype))]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_it_is_accurate(launches, dtype):
    both = (lambda *tensors, f=f: f(*tensors, (2, 1, 1), 2) for f in (dense, eager))
    compare_function(*both, operands(24, 2, (3, 3), dtype), launches, scales={2: 8})
    assert {one.kernel.__name__ for one in launches} == {"repair_kernel"}


@settings(max_examples=8, phases=[Phase.explicit, Phase.generate])
@example((12, 2), (1, 1), ((1, 1),) * 3, torch.float16, torch.inf)
@example((12, 2), (1, 1), ((1, 1),) * 3, torch.float16, -torch.inf)
@given(
    st.sampled_from([(12, 2), (24, 3), (48, 2), (120, 2)]),
    PAIRS(1, 3),
    st.tuples(PAIRS(1, 2), PAIRS(0, 2), PAIRS(1, 2)),
    st.sampled_from([torch.float16, torch.bfloat16]),
    st.sampled_from([torch.nan, torch.inf]),
)
def test_what_is_not_finite_stays_in_its_group_in_both_directions(launches, form, size, geometry, dtype, value):
    torch.manual_seed(0)
    x, weight, bias = operands(*form, size, dtype)
    x.data[0, -1, ::2, ::3] = x.data[1, 0, 4, 4] = value
    grad = randn(*eager(x, weight, bias, geometry, form[1]).shape, dtype=dtype)
    grad[0, 0, 1, 1] = grad[1, -1, -1, -1] = value
    found = []
    for convolve, wide in ((dense, dtype), (eager, torch.float64)):
        leaves = [tensor.detach().to(wide).requires_grad_() for tensor in (x, weight, bias)]
        out = convolve(*leaves, geometry, form[1])
        found.append((out.detach(), torch.autograd.grad(out, leaves[0], grad.to(wide))[0]))
    for ours, exact in zip(*found, strict=True):
        finite = exact.isfinite()
        assert torch.equal(ours.isfinite(), finite)
        assert_accurate("the rest", ours[finite], exact[finite].to(dtype), exact[finite])
    assert launches.pop().kernel.__name__ == "repair_kernel"


def test_it_has_second_derivatives():
    found, tensors = [], operands(12, 2, (3, 3), torch.bfloat16, side=4)
    for convolve in (dense, eager):
        out = convolve(*tensors, (1, 1, 1), 2)
        [dx] = torch.autograd.grad(out.float().square().sum(), tensors[0], create_graph=True)
        found.append(torch.autograd.grad(dx.float().square().sum(), tensors[1])[0].float())
    assert (found[0] - found[1]).norm() < 0.03 * found[1].norm()
