"""Which chains `fuse` takes, which it leaves, and that the results are eager's either way."""

import pytest
import timm
import torch
import torch.nn.functional as F
from fuse_support import Model, assert_same_step, batch, pair, two_blocks
from support import DEVICE
from torch import nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import normfuse


def chains(model, x=None):
    report = normfuse.explain(model, batch() if x is None else x)
    return {entry.name: " ".join(entry.ops[1:]) for entry in report.fused}


@pytest.mark.parametrize(
    ("activation", "name"),
    [
        (nn.ReLU(inplace=True), "relu"),
        (lambda x: x.relu_(), "relu"),
        (nn.ReLU6(inplace=True), "relu6"),
        (F.relu6, "relu6"),
        (nn.LeakyReLU(0.3), "leaky_relu"),
        (nn.SiLU(inplace=True), "silu"),
        (nn.GELU(), "gelu"),
        (nn.Hardswish(), "hardswish"),
        (nn.GELU("tanh"), "gelu_tanh"),
        (nn.Hardtanh(0, 5), ""),
        (nn.ELU(0.5), ""),
        (nn.Sigmoid(), "sigmoid"),
        (lambda x: x * F.softplus(x).tanh(), "mish"),
    ],
)
def test_activations_are_recognised_exactly(activation, name):
    fused, stock = pair(Model(lambda m, x: activation(m.bn(x))))
    assert chains(fused) == {"bn": name}
    assert_same_step(fused, stock, batch())


def projection(m, x):
    out = m.bn(m.conv(x))
    out += m.bn2(m.conv2(x))
    return F.relu(out, inplace=True)


def result_of_in_place_dropped(m, x):
    out = m.bn(x)
    out.add_(m.conv(x))
    out.relu_()
    return out


def into_private_residual(m, x):
    residual = m.conv(x)
    residual += m.bn(x)
    return F.silu(residual, inplace=True)


def into_the_input(m, x):
    x += m.bn(m.conv(x.clone()))
    return x.relu()


def into_viewed_residual(m, x):
    residual = m.conv(x)
    view = residual.flatten(1)
    residual += m.bn(x)
    return residual.relu(), view


def intermediate_returned(m, x):
    out = m.bn(x)
    return out.relu(), out


def statistics_read_before_the_add(m, x):
    out = m.bn(x)
    return out + x * m.bn.running_mean.clone().view(4, 1, 1)


def one_module_twice(m, x):
    return (m.bn(x) + m.bn(m.conv(x))).relu()


def grad_mode_changes(m, x):
    out = m.bn(x)
    with torch.no_grad():
        gate = out.relu()
    return gate * x


def residual_overwritten_later(m, x):
    residual = m.conv(x)
    out = F.silu(m.bn(x) + residual)
    residual.mul_(2)
    return out, residual


def graph_break(m, x):
    y = m.bn(x).relu()
    torch._dynamo.graph_break()
    return (m.bn2(y) + y).relu()


def dropout_between(m, x):
    return (m.bn(x) + F.dropout(x)).relu()


@pytest.mark.parametrize(
    ("wiring", "expected"),
    [
        (two_blocks, {"bn": "relu", "bn2": "add relu"}),
        (projection, {"bn": "add relu", "bn2": ""}),
        (result_of_in_place_dropped, {"bn": "add relu"}),
        (into_private_residual, {"bn": "add silu"}),
        (into_the_input, {"bn": ""}),
        (into_viewed_residual, {"bn": ""}),
        (intermediate_returned, {"bn": ""}),
        (statistics_read_before_the_add, {"bn": ""}),
        (one_module_twice, {"bn": ""}),
        (grad_mode_changes, {"bn": ""}),
        (residual_overwritten_later, {"bn": "add"}),
        (graph_break, {"bn": "relu", "bn2": "add relu"}),
        (dropout_between, {"bn": "add relu"}),
        (lambda m, x: x + m.bn(x), {"bn": "add"}),
        (lambda m, x: torch.add(m.bn(x), x, alpha=2).relu(), {"bn": ""}),
        (lambda m, x: (m.bn(x) + x.mean(0)).relu(), {"bn": ""}),
        (lambda m, x: (m.bn(x) + 1).relu(), {"bn": ""}),
    ],
    ids=lambda value: getattr(value, "__name__", None),
)
def test_chains_go_as_far_as_is_safe(launches, wiring, expected):
    fused, stock = pair(Model(wiring))
    assert_same_step(fused, stock, batch())
    assert launches
    assert chains(fused) == expected


def test_an_input_overwritten_before_the_add_ends_the_chain():
    def wiring(m, x):
        y = m.conv(x)
        out = m.bn(y)
        y.flatten(1).zero_()
        return out + x

    fused, stock = pair(Model(wiring))
    x = batch()
    with torch.no_grad():
        torch.testing.assert_close(fused(x), stock(x))
        assert "may touch" in normfuse.explain(fused, x).fused[0].reason


def test_a_result_with_two_users_forks():
    fused, _ = pair(Model(two_blocks))
    assert ["fork" in entry.route for entry in normfuse.explain(fused, batch()).fused] == [True, False]


def test_a_result_that_escapes_gets_its_whole_gradient():
    def wiring(m, x):
        y = m.bn(x).relu()
        return y, m.conv(y) * m.conv2(y)

    x = batch()
    found = []
    for model in pair(Model(wiring)):
        y, out = model(x)
        found.append(torch.autograd.grad(out.square().sum(), y))
    torch.testing.assert_close(*found)


@pytest.mark.parametrize(
    "options",
    [{"affine": False}, {"track_running_stats": False}, {"affine": False, "track_running_stats": False}],
    ids=str,
)
def test_batch_norms_without_some_state_are_fused_and_named(options):
    fused, stock = pair(Model(two_blocks, **options))
    assert chains(fused) == {"bn": "relu", "bn2": "add relu"}
    assert_same_step(fused, stock, batch())


def test_momentum_none_is_fused():
    fused, stock = pair(Model(two_blocks, momentum=None))
    for _ in range(3):
        assert_same_step(fused, stock, batch())
    assert [entry.name for entry in normfuse.explain(fused, batch()).fused] == ["bn", "bn2"]


def test_momentum_none_leaves_what_an_unfused_call_saved_usable():
    models, x = pair(Model(two_blocks, momentum=None)), batch()
    for model in models:
        (model.bn(x).square().sum() + model(x).sum()).backward()
    torch.testing.assert_close(*((model.state_dict(), model.bn.weight.grad) for model in models))


def test_momentum_none_in_a_forward_of_its_own_is_right_and_explained():
    model = Model(two_blocks)
    model.bn = timm.layers.BatchNormAct2d(4, momentum=None)
    fused, stock = pair(model)
    for _ in range(2):
        assert_same_step(fused, stock, batch())
    report = normfuse.explain(fused, batch())
    assert [entry.name for entry in report.fused] == ["bn2"]
    [skipped] = report.skipped
    assert skipped.name == "bn" and "does not trace in one piece" in skipped.reason and "norm_act.py" in skipped.reason


def test_our_own_modules_are_fused_inside_a_fused_model():
    fused, stock = pair(nn.Sequential(nn.Conv2d(4, 4, 1), normfuse.nn.BatchNormAct(nn.BatchNorm2d(4), "gelu")))
    assert chains(fused) == {"1.bn": "gelu"}
    assert_same_step(fused, stock, batch())


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_block_is_fused_and_recomputed(launches, reentrant):
    fused, stock = pair(Model(lambda m, x: checkpoint(lambda x: two_blocks(m, x), x, use_reentrant=reentrant)))
    assert_same_step(fused, stock, batch())
    assert sum(launch.kernel.__name__ == "forward_kernel" for launch in launches) == 4


def test_checkpoint_sequential_is_right():
    class Segments(nn.Sequential):
        def forward(self, x):
            return checkpoint_sequential(list(self), 2, x, use_reentrant=False)

    assert_same_step(*pair(Segments(nn.BatchNorm2d(4), nn.ReLU(), nn.BatchNorm2d(4), nn.ReLU())), batch())


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return 3 * ctx.saved_tensors[0] ** 2 * grad


@pytest.mark.parametrize("wiring", [two_blocks, lambda m, x: Cube.apply(two_blocks(m, x))])
def test_second_derivatives_are_eagers(wiring):
    x, found = batch().requires_grad_(), []
    for model in pair(Model(wiring)):
        [dx] = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        found.append(torch.autograd.grad(dx.square().sum(), [x, *model.parameters()]))
    # As one vector, since the gradient of a bias before a norm is all rounding noise.
    ours, eagers = (torch.cat([gradient.flatten() for gradient in gradients]) for gradients in found)
    assert (ours - eagers).norm() <= 1e-12 * eagers.norm()


def test_autocast_gives_eagers_dtypes(launches):
    fused, stock = (model.float() for model in pair(Model(two_blocks)))
    x = batch(16).float()
    with torch.autocast(DEVICE, torch.bfloat16):
        ours, theirs = fused(x), stock(x)
    assert launches and ours.dtype == torch.bfloat16
    assert (ours - theirs).norm() < 0.01 * theirs.norm()
