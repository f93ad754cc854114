"""The gradients of a product's parts are joined, and summed for its bias."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import DTYPES, assert_accurate, randn

from normfuse.ops.layout.parts.parts import column_sums, take_apart

ORDERS = [(0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3), (0, 1, 3, 2)]


def stored_in(order, shape, dtype, gap):
    """A gradient with its dimensions in this order, and with rows to spare."""
    wider = [size + gap * (dim == 2) for dim, size in enumerate(shape)]
    memory = randn(*[wider[dim] for dim in order], dtype=dtype) + 0.25
    return memory.permute([order.index(dim) for dim in range(4)])[:, :, : shape[2]]


def compare(launches, sizes, dtype, layouts):
    (samples, rows, heads, width), count = sizes, len(layouts)
    product = randn(samples, rows, count * heads * width, dtype=dtype).requires_grad_()
    bias = randn(product.shape[2], dtype=torch.promote_types(dtype, torch.float32)).requires_grad_()
    whole = product.view(samples, rows, count, heads, width).permute(2, 0, 3, 1, 4)
    grads = [stored_in(order, whole.shape[1:], dtype, gap) for order, gap in layouts]
    launches.clear()
    joined, dbias = torch.autograd.grad(take_apart(whole, bias, 0, count, True), [product, bias], grads)
    [expected] = torch.autograd.grad(whole.unbind(0), product, grads)
    assert [launch.kernel.__name__ for launch in launches] == ["join_kernel"] * -(-count // 3) + ["bias_kernel"]
    assert torch.equal(joined, expected)
    sums = (expected.to(wide).sum((0, 1)) for wide in (dbias.dtype, torch.float64))
    assert_accurate("dbias", dbias, *sums, (samples * rows) ** 0.5)


@given(
    st.tuples(st.integers(1, 3), st.integers(1, 20), st.integers(1, 3), st.sampled_from([2, 3, 8, 40])),
    st.sampled_from(DTYPES),
    st.lists(st.tuples(st.sampled_from(ORDERS), st.sampled_from([0, 7])), min_size=2, max_size=5),
)
def test_any_parts_in_any_layouts(launches, sizes, dtype, layouts):
    compare(launches, sizes, dtype, layouts)


@pytest.mark.gpu
def test_a_vision_transformers_sizes(launches):
    compare(launches, (96, 197, 12, 64), torch.bfloat16, [(ORDERS[1], 0), (ORDERS[0], 3), (ORDERS[1], 0)])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(1, 5), (700, 24), (33, 1000)], ids=str)
def test_column_sums(launches, shape, dtype):
    rows = randn(*shape, dtype=dtype) + 0.25
    assert_accurate("sums", column_sums(rows), rows.sum(0), rows.double().sum(0), shape[0] ** 0.5)
    assert len(launches) == 2
