"""What scripts do around a fused call: exceptions, steps between backward passes, and values that are not finite."""

import copy

import pytest
import torch
import torch.nn.functional as F
from fuse_support import Model, assert_same_step, batch, pair, two_blocks
from hypothesis import given
from hypothesis import strategies as st
from support import DEVICE, randn
from torch import nn
from torch.utils.checkpoint import checkpoint

import normfuse
from normfuse.runtime.launch import Launch


def half(enabled=True):
    return torch.autocast(DEVICE, torch.float16, enabled)


def same(model, script, tolerance=1e-4, **options):
    model, found = model.to(DEVICE), []
    for one in (normfuse.fuse(copy.deepcopy(model), **options), model):
        torch.manual_seed(0)
        found.append(script(one))
    torch.testing.assert_close(*found, rtol=tolerance, atol=tolerance, equal_nan=True)


@pytest.mark.parametrize("error", [KeyboardInterrupt, torch.OutOfMemoryError])
@pytest.mark.parametrize("mode", [torch.no_grad, half, lambda: half(False)], ids=["no_grad", "autocast", "no autocast"])
@pytest.mark.parametrize("checkpointed", [False, True])
def test_an_exception_inside_a_mode_leaves_training_as_it_was(monkeypatch, mode, error, checkpointed):
    def inner(m, x):
        with mode():
            return m.bn(x)

    def interrupt(*_, **named):
        raise error

    wiring = (lambda m, x: checkpoint(inner, m, x + 1, use_reentrant=False)) if checkpointed else inner
    model, x = normfuse.fuse(Model(wiring, track_running_stats=False).to(DEVICE)), batch().float()
    with half():
        model(x)
    with monkeypatch.context() as patches, pytest.raises(error), half():
        patches.setattr(Launch, "__call__", interrupt)
        model(x)
    assert torch.is_grad_enabled() and not torch.is_autocast_enabled(DEVICE)
    head, losses = nn.Linear(2, 1).to(DEVICE), []
    for _ in range(3):  # With autocast's count left above zero, this layer would keep its first cast for good.
        with half():
            loss = (head(torch.ones(1, 2, device=DEVICE)).float() - 3).square().mean()
        head.zero_grad()
        loss.backward()
        torch.optim.SGD(head.parameters(), 0.1).step()
        losses.append(loss.item())
    assert losses[2] < losses[1] / 2 < losses[0] / 4


def conv(**options):
    return nn.Conv2d(4, 4, 3, padding=1, **options)


class Scaled(nn.Module):
    def forward(self, x):
        return x * torch.arange(1.0, 5, device=x.device).view(4, 1, 1)


DISCRIMINATORS = {
    "instance norm": lambda: [conv(), nn.InstanceNorm2d(4), nn.LeakyReLU(0.2)],
    "with parameters": lambda: [conv(bias=False), nn.InstanceNorm2d(4, affine=True), nn.SiLU()],
    "with a factor": lambda: [conv(), nn.InstanceNorm2d(4, affine=True), Scaled(), nn.SiLU()],
    "with PReLU": lambda: [conv(), nn.InstanceNorm2d(4, affine=True), nn.PReLU(4)],
    "group norm": lambda: [conv(), nn.GroupNorm(2, 4, affine=False), nn.SiLU()],
    "activation first": lambda: [conv(), nn.SiLU(), nn.BatchNorm2d(4, affine=False)],
    "linear": lambda: [nn.Flatten(), nn.Linear(64, 64), nn.BatchNorm1d(64, affine=False), nn.Unflatten(1, (4, 4, 4))],
    "no norm": lambda: [conv(), nn.SiLU(), conv(), nn.Tanh(), nn.SiLU()],
}


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("name", DISCRIMINATORS)
def test_a_gan_may_step_its_discriminator_between_two_backward_passes(monkeypatch, name, create_graph):
    """Under autocast eager saves casts of weights, and instance norm saves a copy of its own."""
    monkeypatch.setattr(torch._inductor, "compile", lambda graph, *_: graph.forward)

    def script(model):
        fake = randn(8, 4, 4, 4).requires_grad_()
        with half():
            score = model(fake).float()
        score.square().mean().backward(retain_graph=True)
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.add_(torch.randn_like(parameter))
        return torch.autograd.grad((score - 1).square().sum(), fake, create_graph=create_graph)

    same(nn.Sequential(*DISCRIMINATORS[name](), nn.Conv2d(4, 1, 1)), script, 2e-2, inductor=True)


CHAINS = {
    "batch norm": lambda: [conv(), nn.BatchNorm2d(4), nn.ReLU()],
    "eval mode": lambda: [conv(), nn.BatchNorm2d(4).eval(), nn.SiLU()],
    "a 1x1 convolution": lambda: [conv(), nn.Conv2d(4, 8, 1), nn.BatchNorm2d(8), nn.SiLU()],
    "depthwise": lambda: [conv(), conv(groups=4), nn.BatchNorm2d(4), nn.ReLU6()],
    "a pool": lambda: [conv(), nn.BatchNorm2d(4), nn.SiLU(), nn.MaxPool2d(2)],
    "group norm": lambda: [conv(), nn.GroupNorm(2, 4), nn.SiLU()],
    "a factor": lambda: [conv(), nn.GroupNorm(2, 4), Scaled(), nn.SiLU()],
    "a piece": lambda: [conv(), nn.SiLU(), nn.Softplus(), conv()],
}


@pytest.mark.parametrize("how", ["data", "in place", "second derivative"])
@pytest.mark.parametrize("name", CHAINS)
def test_a_bias_may_change_before_backward(monkeypatch, name, how):
    monkeypatch.setattr(torch._inductor, "compile", lambda graph, *_: graph.forward)

    def script(model):
        x = randn(2, 4, 4, 4).requires_grad_()
        out = model(x)
        for layer in model:
            if getattr(layer, "bias", None) is not None:
                (layer.bias.data if how == "data" else layer.bias.detach()).add_(torch.randn_like(layer.bias))
        [dx] = torch.autograd.grad(out, x, randn(*out.shape), create_graph=how == "second derivative")
        return dx, torch.autograd.grad(dx.square().sum(), model[0].weight) if dx.requires_grad else None

    same(nn.Sequential(*CHAINS[name]()), script, 2e-3, inductor=True)


def branches(m, x):
    return torch.relu(m.bn(m.conv(x))) + torch.relu(m.bn2(m.conv2(x)))


@pytest.mark.parametrize("replayed", [False, True])
def test_two_partial_backward_passes_may_follow_whole_ones(request, replayed):
    replays = request.getfixturevalue("replays") if replayed else []

    def script(model):
        x = batch().float()
        for _ in range(3):
            with half():
                model(x).float().square().mean().backward()
        with half():
            total = model(x).sum()
        return [torch.autograd.grad(total, layer.weight) for layer in (model.conv, model.conv2)]

    same(Model(branches), script, 3e-2)
    assert bool(replays) == replayed


@pytest.mark.parametrize("replayed", [False, True])
def test_layers_may_be_stepped_between_partial_passes_that_follow_whole_ones(request, replayed):
    replays = request.getfixturevalue("replays") if replayed else []

    def script(model):
        x, first, second = randn(3, 4, 4, 4), list(model[:2].parameters()), list(model[2:].parameters())
        for _ in range(3):
            model(x).sin().sum().backward()
        loss = model(x).sin().sum()
        loss.backward(inputs=first, retain_graph=True)
        torch.optim.SGD(first, 0.01).step()
        loss.backward(inputs=second)
        return [parameter.grad for parameter in second]

    same(nn.Sequential(conv(), nn.BatchNorm2d(4), conv(bias=False), nn.BatchNorm2d(4)), script, 1e-3)
    assert bool(replays) == replayed


@pytest.mark.parametrize("replayed", [False, True])
def test_parameters_may_be_swapped(request, launches, replayed):
    request.getfixturevalue("replays" if replayed else "launches")
    models = pair(Model(two_blocks))
    for _ in range(3):
        assert_same_step(*models, batch())
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        for model in models:
            model.load_state_dict({name: value * 2 for name, value in model.state_dict().items()})
            model.float().double()
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    launches.clear()
    assert_same_step(*models, batch(), 1e-5)
    assert launches


SPREADERS = {
    **{
        f"a stem of {n}": lambda n=n: nn.Conv2d(3, 8 if DEVICE == "cpu" else 32, n, 2, (n - 1) // 2)
        for n in range(3, 9)
    },
    "groups of 12": lambda: nn.Conv2d(24, 24, 3, padding=1, groups=2),
    "groups of 4": lambda: nn.Conv2d(24, 24, 3, padding=1, groups=6),
    "depthwise": lambda: nn.Conv2d(8, 8, 5, 2, 2, groups=8),
    "odd channels": lambda: nn.Conv2d(17, 19, 3, padding=1),
}


@pytest.mark.parametrize("name", SPREADERS)
@pytest.mark.newest_only
def test_values_that_are_not_finite_land_where_eagers_do(name):
    layer, shape = SPREADERS[name](), (1, 12, 13)
    stock = nn.Sequential(layer, nn.BatchNorm2d(layer.out_channels), nn.LeakyReLU()).to(DEVICE).eval()
    fused, clean = normfuse.fuse(copy.deepcopy(stock)), randn(shape[0], layer.in_channels, *shape[1:])
    exact = copy.deepcopy(stock).double()

    @given(
        st.tuples(*(st.integers(0, size - 1) for size in clean.shape)), st.sampled_from([torch.nan, 1e5, -torch.inf])
    )
    def compare(place, value):
        x = clean.clone()
        x[place] = value
        with half():
            ours, eager = fused(x), stock(x)
        # cuDNN itself spreads them over narrow groups, and the CPU's half-precision convolutions are no yardstick.
        with torch.backends.cudnn.flags(enabled=False):
            others = (exact(x.half().double()), *[eager] * eager.is_cuda)
        ours, *others = (torch.stack((one.isnan(), one.isinf())).nonzero().tolist() for one in (ours, *others))
        assert ours in others

    compare()


@pytest.mark.gpu
@pytest.mark.parametrize(("channels", "dims"), [(3, 2), (8, 2), (3, 3), (4, 1)])
def test_a_float32_convolution_of_few_channels_is_as_exact_as_in_eager(monkeypatch, channels, dims):
    monkeypatch.setenv("NORMFUSE_BACKEND", "auto")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    layers = getattr(nn, f"Conv{dims}d")(channels, 64, 3), getattr(nn, f"BatchNorm{dims}d")(64)
    stock, x = nn.Sequential(*layers).to(DEVICE), randn(16, channels, *[round(4096 ** (1 / dims))] * dims)
    ours, eager, exact = normfuse.fuse(copy.deepcopy(stock))(x), stock(x), stock.double()(x.double())
    assert (ours - exact).norm() <= 2 * (eager - exact).norm() + 1e-6 * exact.norm()


def test_a_float32_convolution_of_few_channels_keeps_eagers_layout(monkeypatch, traces):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    model = nn.Sequential(nn.Conv2d(8, 16, 3), nn.BatchNorm2d(16), nn.Conv2d(16, 16, 3), nn.BatchNorm2d(16))
    normfuse.fuse(model.to(DEVICE))(randn(2, 8, 6, 6))
    inputs = [node.args[0].meta["example_value"] for node in traces[0].graph.nodes if node.target is F.conv2d]
    assert [x.is_contiguous() for x in inputs] == [True, False]


def with_gradients_inside(m, x):
    with torch.enable_grad():
        return F.layer_norm(two_blocks(m, x), [3], m.bn.weight[:3])


@pytest.mark.parametrize("is_inside", [False, True])
def test_gradients_that_are_switched_on_under_inference_mode_record_nothing(replays, is_inside):
    def script(model):
        with torch.inference_mode(), torch.set_grad_enabled(not is_inside):
            found = [model(batch().float()) for _ in range(3)]
            found.append(normfuse.batch_norm(found[0], None, None, model.bn.weight, training=True))
        assert not any(one.requires_grad for one in found)
        return found

    same(Model(with_gradients_inside if is_inside else two_blocks).eval(), script)
