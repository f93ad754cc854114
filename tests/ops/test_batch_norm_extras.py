"""What only `fuse` asks of batch norm: an activation before it, drop-path, PReLU, other dtypes, a global pool."""

import pytest
import torch
from chain_support import compare
from hypothesis import given, settings
from hypothesis import strategies as st
from support import DEVICE, DTYPES, arranged, arrangements, channels_last, randn, tensor

from normfuse.ops.chain import dispatch
from normfuse.ops.chain.norms import Norm
from normfuse.ops.chain.operands import Operands
from normfuse.ops.chain.spec import GLOBAL_POOL, ChainSpec, Conv
from normfuse.ops.routes.batch_norm import tuning

TRAINING, EVAL, FROZEN = Norm("batch", True), Norm("batch", False), Norm("frozen_batch", False, float32_out=True)
SPECS = [
    ChainSpec(TRAINING, pre_activation=("relu", 0.0), input_bias=True),
    ChainSpec(EVAL, pre_activation=("leaky_relu", 0.2), input_bias=True, activation="prelu"),
    ChainSpec(TRAINING, drop_path=True, residual=True, activation="relu"),
    ChainSpec(TRAINING, drop_path=True, residual=True, activation="prelu", fork=True),
]
NAMED = pytest.mark.parametrize("spec", SPECS, ids=lambda spec: " ".join(spec.stage_names))


@NAMED
@pytest.mark.parametrize("count", [1, 2, 3])
@pytest.mark.parametrize(("shape", "layout"), [((4, 12, 5, 3), channels_last), ((4, 2, 7, 7), arranged)])
def test_in_any_number_of_launches(spec, shape, layout, count, launches, monkeypatch, fresh_plans):
    tiles = tuning.Pass(128, 4, 2, programs=6 if count > 1 else 1)
    monkeypatch.setattr(
        tuning, "choose_schedule", lambda layout, *_: tuning.Schedule(count, layout.vector, tiles, tiles)
    )
    compare(spec, layout(randn(*shape)), launches)


@pytest.mark.gpu
@NAMED
@pytest.mark.parametrize(
    ("shape", "layout"),
    [((64, 24, 28, 28), channels_last), ((64, 80, 15, 15), channels_last), ((64, 64, 19, 19), arranged)],
)
def test_the_layouts_of_large_tensors(spec, shape, layout, launches):
    compare(spec, layout(randn(*shape, dtype=torch.bfloat16)), launches)


def test_drop_path_in_rows_that_hold_several_pixels(launches):
    x = channels_last(randn(6, 3, 250, 236))
    compare(ChainSpec(TRAINING, drop_path=True), x, launches)
    assert launches[0].argument("TILING").layout == "columns"


@pytest.mark.parametrize("activation", [None, "relu"])
def test_drop_path_after_a_fused_convolution(activation, launches, force_route):
    force_route("gram")
    x, residual = (channels_last(randn(5, width, 6, 5, dtype=torch.float16)) for width in (16, 32))
    spec = ChainSpec(TRAINING, Conv("conv"), True, activation, drop_path=True)
    compare(spec, x, launches, conv_weight=randn(32, 16, 1, 1, dtype=torch.float16) / 4, residual=residual)
    assert launches[0].kernel.__name__ == "gram_kernel"


@NAMED
def test_second_derivatives(spec, launches):
    compare(spec, randn(4, 3, 5, dtype=torch.float64), launches, seconds=True)


@pytest.mark.parametrize("layout", [arranged, channels_last])
@pytest.mark.parametrize(
    "spec",
    [
        ChainSpec(FROZEN, activation="relu", dtype="bfloat16"),
        ChainSpec(FROZEN, activation="silu"),
        ChainSpec(FROZEN, residual=True, activation="relu", fork=True, fork_dtype="bfloat16"),
        ChainSpec(TRAINING, residual=True, dtype="float32"),
    ],
)
def test_half_precision_input_in_a_float32_stream(spec, layout, launches):
    x, given = layout(randn(3, 16, 5, 4, dtype=torch.bfloat16)), {"residual": layout(randn(3, 16, 5, 4))}
    frozen = ("weight", "bias") if spec.norm is FROZEN else ()
    compare(spec._replace(keeps_order=True), x, launches, frozen=frozen, **(given if spec.residual else {}))


def test_frozen_batch_norm_saves_one_bit_for_each_value():
    x, ones, sizes = randn(4, 8, 32).requires_grad_(), torch.ones(8, device=DEVICE), []
    t = Operands(x, weight=ones, bias=ones, running_mean=ones, running_var=ones, eps=1e-5)
    with torch.autograd.graph.saved_tensors_hooks(lambda v: sizes.append(v.nbytes) or v, lambda v: v):
        out = dispatch.run(ChainSpec(FROZEN, activation="relu", keeps_order=True), t)
    assert max(sizes) == x.numel() // 8
    grad = randn(4, 8, 32).requires_grad_()
    [again] = torch.autograd.grad(torch.autograd.grad(out, x, grad, create_graph=True)[0].sum(), grad)
    torch.testing.assert_close(again, (out > 0) / (1 + 1e-5) ** 0.5)


@settings(max_examples=15)
@given(st.data())
def test_a_global_max_pool_of_any_shape_strides_and_dtype(launches, data):
    sizes = data.draw(st.sampled_from([(300,), (2,), (5, 7), (2, 3, 4)]))
    shape, dtype = (3, data.draw(st.sampled_from([1, 5, 24])), *sizes), data.draw(st.sampled_from(DTYPES))
    # One value of each sample and channel stands out on each side, so that rounding cannot change the choice.
    x = randn(*shape).clamp(-2, 2).flatten(2)
    x.scatter_(2, torch.rand_like(x).argsort(2)[..., :2], tensor([3, -3]) + 0.2 * randn(*shape[:2], 2))
    norm, activation = data.draw(st.sampled_from([(TRAINING, "relu"), (TRAINING, None), (EVAL, "leaky_relu")]))
    x = arranged(x.view(shape).to(dtype), *data.draw(arrangements(len(shape))))
    compare(ChainSpec(norm, activation=activation, pool=GLOBAL_POOL), x, launches, seconds=dtype == torch.float64)
    assert "global_pool_kernel" in [launch.kernel.__name__ for launch in launches]


@pytest.mark.parametrize("layout", [arranged, channels_last])
def test_a_global_max_pool_takes_the_first_maximum_or_a_nan(layout):
    x = torch.full((1, 3, 3000), -5.0, device=DEVICE)
    x[0, 0, [2900, 70, 2100]], x[0, 1, 2500], x[0, 2] = -1, torch.nan, -torch.inf
    x, zeros = layout(x).requires_grad_(), torch.zeros(3, device=DEVICE)
    out = dispatch.run(ChainSpec(EVAL, pool=GLOBAL_POOL), Operands(x, running_mean=zeros, running_var=zeros + 1))
    torch.testing.assert_close(out.flatten(), tensor([-1, torch.nan, -torch.inf]), equal_nan=True)
    assert torch.autograd.grad(out.sum(), x)[0][0].nonzero().tolist() == [[0, 70], [1, 2500], [2, 0]]
