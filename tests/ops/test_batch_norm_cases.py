"""Kinds of fault that batch norm must not have, each with its right values."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from batch_norm_support import ACTIVATIONS, SLOPE, compare
from support import DEVICE, arranged, assert_values, channels_last, column, randn, tensor
from torch import nn

import normfuse
from normfuse.nn import BatchNormAct

both = pytest.mark.usefixtures("either_backend")


def layer(channels=1, activation=None, dtype=torch.float32, **options):
    return BatchNormAct(nn.BatchNorm1d(channels, **options), activation, negative_slope=0.1).to(DEVICE, dtype)


@both
@pytest.mark.parametrize("change_output", [False, True])
def test_a_gradient_with_stride_zero_and_an_output_changed_in_place(change_output):
    module, x = layer(activation="leaky_relu"), column(0, 1, 5, grad=True)
    out = module(x)
    if change_output:
        out += 1
    out.sum().backward()
    assert_values(x.grad, [0.039678, -0.049598, 0.009920])
    assert_values(torch.cat([module.bn.weight.grad, module.bn.bias.grad]), [1.24986, 1.2])


@pytest.mark.parametrize(("arrange", "arrange_grad"), [(channels_last, arranged), (arranged, channels_last)])
def test_output_and_dx_keep_the_inputs_format(launches, arrange, arrange_grad):
    x = arrange(randn(2, 3, 4, 6))
    results = compare(x, launches, arrange_grad=arrange_grad)
    assert results["out"].stride() == results["dx"].stride() == x.stride()


@both
@pytest.mark.parametrize("fused_add", [False, True])
def test_a_gradient_that_is_needed_elsewhere_survives(fused_add):
    x = column(0, 1, 5, grad=True)
    (layer()(x, x) if fused_add else x + layer()(x)).backward(column(1, 0, 0))
    assert_values(x.grad, [1.17635, -0.220433, 0.044086])


@both
def test_the_variance_does_not_cancel():
    assert_values(layer()(column(9999, 10001)), [-1, 1], atol=1e-3)


def test_outliers_where_the_pivot_is_sampled_cost_no_accuracy(launches):
    x = randn(2000, 2)
    x[0, 0] = x[333, 1] = 1e6
    compare(x, launches, activation=None)


def test_two_values_that_agree_by_chance_do_not_blur_the_mean():
    x, mean = randn(6000, 64), torch.zeros(64, device=DEVICE)
    x[[0, 1000, 3000]] = 3
    normfuse.batch_norm(x, mean, torch.ones_like(mean), training=True, momentum=1.0)
    assert (mean - x.double().mean(0)).abs().max() < 2e-8


def test_a_constant_channel_gives_exactly_the_bias():
    assert_values(layer()(torch.full((1000, 1), 0.1, device=DEVICE)), [0] * 1000, atol=0)


@both
def test_the_variance_may_exceed_half_precision():
    module = layer()
    assert_values(module(column(-1000, 1000, dtype=torch.float16)), [-1, 1])
    assert_values(module.bn.running_var, [200001])


@both
def test_overflow_stays_in_its_channel():
    module = layer(2)
    out = module(tensor([[math.inf, 1], [1, 3]], torch.float16))
    assert_values(out, [math.nan, -1, math.nan, 1])
    assert_values(torch.stack([module.bn.running_mean[1], module.bn.running_var[1]]), [0.2, 1.1])


@both
def test_running_statistics_are_optional():
    x = column(1, 3)
    assert_values(normfuse.batch_norm(x, None, None, training=True), [-0.999995, 0.999995], rtol=1e-6)
    assert_values(x, [1, 3])


@both
def test_momentum_none_is_a_cumulative_average():
    module = layer(momentum=None)
    module(column(1, 3))
    module(column(4, 8))
    assert_values(torch.stack([buffer.sum() for buffer in module.buffers()]), [4, 5, 2])


@both
def test_backward_in_eval_mode():
    module, x = layer().eval(), column(1, 3, grad=True)
    module.bn.running_mean.fill_(1)
    module.bn.running_var.fill_(4)
    module(x).sum().backward()
    assert_values(torch.cat([x.grad.flatten(), module.bn.weight.grad, module.bn.bias.grad]), [0.5, 0.5, 1, 2])


def test_eval_backward_uses_the_statistics_of_its_forward():
    module, x = layer().eval(), column(1, 3, grad=True)
    out = module(x)
    module.train()(column(10, 50))
    out.sum().backward()
    assert_values(x.grad, [1, 1])


def test_an_empty_batch_changes_nothing():
    module = layer(4, "relu")
    out = module(randn(0, 4).requires_grad_())
    out.sum().backward()
    assert out.shape == (0, 4)
    assert_values(torch.cat([module.bn.weight.grad, module.bn.bias.grad, module.bn.running_mean]), [0] * 12)
    assert_values(module.bn.running_var, [1] * 4)


@both
def test_the_first_call_updates_once(fresh_plans):
    module = layer()
    module(column(1, 3))
    assert_values(torch.stack([buffer.sum() for buffer in module.buffers()]), [0.2, 1.1, 1])


@both
def test_the_second_derivative():
    x = column(0, 1, 5, dtype=torch.float64, grad=True)
    [dx] = torch.autograd.grad(layer(1, "leaky_relu", torch.float64)(x).sum(), x, create_graph=True)
    penalty = dx.square().sum()
    assert_values(penalty, [0.00413264], atol=0)
    assert_values(torch.autograd.grad(penalty, x)[0], [-0.00590378, 0.00944604, -0.00354226], atol=0)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("training", [True, False])
def test_second_and_batched_derivatives_are_pytorchs(launches, activation, training):
    x, residual, grad = (channels_last(randn(3, 8, 2, 2, dtype=torch.float64)).requires_grad_() for _ in range(3))
    weight, bias = (randn(8, dtype=torch.float64).requires_grad_() for _ in range(2))
    inputs, grads = (x, weight, bias, residual), randn(2, *x.shape, dtype=torch.float64)

    def derivatives(out):
        batched = None
        if not (training and x.is_cuda):  # cuDNN's own backward cannot be batched.
            batched = torch.autograd.grad(out, inputs, grads, is_grads_batched=True, retain_graph=True)
        first = torch.autograd.grad(out, inputs, grad, create_graph=True)
        penalty = sum(gradient.square().sum() for gradient in first)
        return batched, first, torch.autograd.grad(penalty, (*inputs, grad), materialize_grads=True)

    def arguments():
        return x, torch.full_like(weight, 0.5), torch.full_like(weight, 2), weight, bias, training

    ours = normfuse.batch_norm(*arguments(), residual=residual, activation=activation, negative_slope=SLOPE)
    assert launches
    torch.testing.assert_close(
        derivatives(ours), derivatives(ACTIVATIONS[activation](F.batch_norm(*arguments()) + residual))
    )


@both
@pytest.mark.parametrize("with_residual", [False, True])
@pytest.mark.parametrize(
    ("activation", "slope", "values", "out", "dx"),
    [
        ("relu", 0, [math.nan, -1, 1], [math.nan, 0, 1], [1, 0, 1]),
        ("relu6", 0, [0, 6, math.inf], [0, 6, 6], [0, 0, 0]),
        ("leaky_relu", 0.01, [0, math.inf, -math.inf], [0, math.inf, -math.inf], [0.01, 1, 0.01]),
        ("leaky_relu", -2, [0, math.inf, -math.inf], [0, math.inf, math.inf], [-2, 1, -2]),
        ("leaky_relu", 0, [0, math.inf, -math.inf], [0, math.inf, math.nan], [0, 1, 0]),
    ],
)
def test_activations_at_their_edges(with_residual, activation, slope, values, out, dx):
    x, residual = column(*values, grad=True), column(0, 0, 0) if with_residual else None
    result = normfuse.batch_norm(
        x, tensor([0]), tensor([0.75]), eps=0.25, residual=residual, activation=activation, negative_slope=slope
    )
    result.sum().backward()
    assert_values(result, out)
    assert_values(x.grad, dx)


def test_strided_and_misaligned_per_channel_tensors_work(launches):
    x, values = randn(9, 8), [randn(8).abs() for _ in range(4)]
    for gap, offset in ((1, 0), (1, 1), (2, 0), (1, 0)):
        ours, theirs = [arranged(value, gap=gap, offset=offset) for value in values], copy.deepcopy(values)
        torch.testing.assert_close(
            (normfuse.batch_norm(x, *ours, True), ours), (F.batch_norm(x, *theirs, True), theirs)
        )
    assert launches


def test_a_lazily_negated_input_is_read_as_negative():
    x = torch._neg_view(column(1, 3))
    assert_values(layer()(x), [1, -1])


def test_saved_tensors_may_come_back_with_other_strides():
    x, grad = channels_last(randn(3, 4, 2, 2)).requires_grad_(), randn(3, 4, 2, 2)
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved.contiguous(), lambda saved: saved):
        out = normfuse.batch_norm(x, None, None, training=True, residual=x, activation="silu")
    expected = F.silu(F.batch_norm(x, None, None, training=True) + x)
    torch.testing.assert_close(torch.autograd.grad(out, x, grad), torch.autograd.grad(expected, x, grad))


def test_backward_keeps_the_input_and_one_bit_an_element_and_no_grad_keeps_nothing():
    module, x, residual = layer(8, "relu"), randn(64, 8), randn(64, 8)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda kept: saved.append(kept.nbytes) or kept, lambda kept: kept):
        with torch.no_grad():
            assert not module(x, residual).requires_grad and not saved
        module(x, residual)
    assert sum(saved) == x.nbytes + x.numel() // 8 + (1 + 4) * 8 * 4  # The weight, and the table's rows.


def test_inference_mode_works():
    module = layer()
    with torch.inference_mode():
        assert_values(module(column(1, 3)), [-1, 1])
        assert_values(layer()(column(1, 3)), [-1, 1])
    assert module.bn.num_batches_tracked == 1


@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda: {"input": randn(1, 2)}, ValueError, "Expected more than 1 value per channel"),
        (lambda: {"input": [1.0]}, TypeError, "input is a list"),
        (lambda: {"input": randn(2)}, RuntimeError, "input has shape"),
        (lambda: {"input": randn(3, 2).long()}, RuntimeError, "input has dtype torch.int64"),
        (lambda: {"input": randn(3, 2).to_sparse()}, RuntimeError, "input is sparse"),
        (lambda: {"weight": randn(3)}, RuntimeError, r"weight has shape \(3,\), but needs \(2,\)"),
        (lambda: {"bias": randn(2).double()}, RuntimeError, "bias has dtype torch.float64"),
        (lambda: {"weight": torch.ones(2, device="meta")}, RuntimeError, "weight is on meta"),
        (lambda: {"running_var": None}, ValueError, "both be None"),
        (lambda: {"running_var": None, "training": False}, RuntimeError, "running_var is None"),
        (lambda: {"running_var": randn(1).expand(2)}, RuntimeError, "running_var is an expanded"),
        (lambda: {"running_var": randn(2).requires_grad_()}, RuntimeError, "running_var requires grad"),
        (lambda: {"residual": randn(4, 2)}, RuntimeError, r"residual has shape \(4, 2\)"),
        (lambda: {"residual": 1.0}, TypeError, "residual is a float"),
        (lambda: {"activation": "sine"}, ValueError, "activation is 'sine'"),
        (lambda: {"activation": ["relu"]}, ValueError, "activation is"),
        (lambda: {"momentum": None}, TypeError, "momentum is None"),
        (lambda: {"eps": -1.0}, ValueError, "eps is -1.0"),
        (lambda: {"negative_slope": "0.1"}, TypeError, "negative_slope is '0.1'"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(monkeypatch, launches, backend, change, error, message):
    monkeypatch.setenv("NORMFUSE_BACKEND", backend)
    mean = tensor([0, 0])
    arguments = {"input": randn(3, 2), "running_mean": mean, "running_var": tensor([1, 1]), "training": True}
    with pytest.raises(error, match=message):
        normfuse.batch_norm(**(arguments | change()))
    assert not launches and not mean.any()


def test_a_module_that_raises_has_not_counted_the_batch():
    module = layer(2)
    for bad in (randn(1, 2), randn(2, 2, 2, 2)):
        with pytest.raises(ValueError):
            module(bad)
    assert module.bn.num_batches_tracked == 0


def test_the_module_survives_update_bn_and_conversion_to_sync_batch_norm(launches):
    module = layer(activation="relu")
    torch.optim.swa_utils.update_bn([column(1, 3), column(4, 8)], module)
    assert_values(torch.cat([module.bn.running_mean, module.bn.running_var]), [4, 5])
    converted = nn.SyncBatchNorm.convert_sync_batchnorm(module)
    launches.clear()
    assert_values(converted(column(1, 3)), [0, 1])
    assert isinstance(converted.bn, nn.SyncBatchNorm) and launches


def test_the_module_runs_its_childs_hooks_and_initializes_a_lazy_one():
    module = BatchNormAct(nn.LazyBatchNorm1d(device=DEVICE), "relu")
    assert_values(module(column(1, 3)), [0, 1])
    module.bn.register_forward_hook(lambda module, args, out: -out)
    assert_values(module(column(1, 3)), [1, 0])
