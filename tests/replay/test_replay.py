"""Replaying a fused model as CUDA graphs changes nothing that its caller can see."""

import copy

import pytest
import torch
import torch.nn.functional as F
from fuse_support import assert_same_step, batch, pair
from replay_support import Net, alike, both_ways, penalizes_gradients, reasons, trains
from support import DEVICE, channels_last, randn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import normfuse

pytestmark = pytest.mark.usefixtures("replays")


def accumulates(model, x):
    for scale in (1, 2):
        model(x.detach().requires_grad_() * scale).sin().sum().backward()


def two_forwards_first(model, x):
    (model(x) * model(x * 2)).sum().backward()


def overwrites_its_output(model, x):
    model(x).relu_().sum().backward()


def drops_an_output(model, x):
    model(x)
    model(x).sum().backward()


def goes_backward_twice(model, x):
    out = model(x)
    out.sum().backward(retain_graph=True)
    model(x * 3).sum().backward(retain_graph=True)
    out.square().sum().backward()


def steps_between_two_backward_passes(model, x):
    out, body = model(x), [*model.conv.parameters(), *model.bn.parameters()]
    out.sum().backward(inputs=body, retain_graph=True)
    torch.optim.SGD(body, 0.5).step()
    model.bn2.weight.data.mul_(2)
    x.data += 1
    out.square().sum().backward(inputs=list(model.head.parameters()))


def freezes_before_backward(model, x):
    out = model(x)
    model.head.requires_grad_(False)
    found = torch.autograd.grad(out.sum(), x, retain_graph=True)
    model.head.requires_grad_(True)
    return found


def changes_a_setting_before_backward(model, x):
    out = model(x)
    with torch.backends.cudnn.flags(enabled=False, allow_tf32=False):
        out.sum().backward()


def writes_through_data_before_backward(model, x):
    out = model(x)
    model.head.weight.data.mul_(2)
    model.bn2.weight.data = model.bn2.weight.data.clone()
    out.sum().backward(retain_graph=True)


def hooks_a_parameter(model, x):
    seen = []
    with model.conv.weight.register_hook(seen.append):
        model(x).sum().backward()
    return seen


def replaces_a_parameter(model, x):
    model.head.weight.data = model.head.weight.data * 2
    for _ in range(4):
        model(x.detach().requires_grad_() * 1).sum().backward()


def loads_a_state(model, x):
    model.load_state_dict({name: value * 2 for name, value in model.state_dict().items()})
    model(x).sum().backward()


def is_checkpointed(model, x):
    for reentrant in (True, False):
        checkpoint(model, x.detach().requires_grad_() * 1, use_reentrant=reentrant).sum().backward()


@pytest.mark.parametrize(
    ("use", "count"),
    [
        (trains, 3),
        (accumulates, 2),
        (two_forwards_first, 2),
        (overwrites_its_output, 1),
        (drops_an_output, 2),
        (goes_backward_twice, 2),
        (penalizes_gradients, 1),
        (steps_between_two_backward_passes, 1),
        (freezes_before_backward, 1),
        (changes_a_setting_before_backward, 1),
        (writes_through_data_before_backward, 1),
        (hooks_a_parameter, 1),
        (replaces_a_parameter, 3),
        (loads_a_state, 1),
        (is_checkpointed, 0),
    ],
)
@both_ways
def test_a_replayed_model_does_what_eager_does(warm, replays, use, count):
    alike(warm, use)
    assert len(replays) == count
    assert_same_step(*warm, batch())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@both_ways
def test_inference_is_replayed_and_follows_the_statistics(replays, mode):
    def infers(model, x):
        outputs = []
        for scale in range(1, 5):
            model.bn.running_mean += 1
            with mode():
                outputs.append(model.eval()(x.detach() * scale))
        return outputs

    alike(pair(Net()), infers)
    assert len(replays) == 3


@both_ways
def test_a_batched_backward_pass_sees_the_buffers_that_forward_saw(replays):
    def use(model, x):
        for _ in range(2):
            model.eval()(x.detach().requires_grad_() * 1).sum().backward()
        out = model(x)
        if model is models[0]:  # Stock batch norm would read them again, and be wrong.
            model.bn.running_var.data += 1
        found = torch.autograd.grad(out, x, randn(2, *out.shape, dtype=out.dtype), is_grads_batched=True)
        model.bn.running_var.fill_(1)
        return found

    alike(models := pair(Net()), use)
    assert len(replays) == 2


@pytest.mark.parametrize("changed", ["head.weight", "mask"])
@both_ways
def test_what_changes_before_backward_raises_as_in_eager(warm, replays, changed):
    for model in warm:
        out = model(batch().requires_grad_() * 1)
        model.state_dict()[changed].add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            out.sum().backward()
        out = None
        loss = model(batch().requires_grad_() * 1).sum()
        loss.backward()
        with pytest.raises(RuntimeError, match="a second time"):
            loss.backward()
    assert replays  # Autograd's thread may still hold the failed call when the second starts.


@both_ways
def test_a_late_retain_graph_needs_no_reproducible_forward_pass(replays):
    """On a GPU, `index_add` gives other bits in each run."""
    index = torch.zeros(64, dtype=torch.long, device=DEVICE)
    ending = lambda m, x, y: torch.zeros_like(y).index_add(0, index, y).sin()  # noqa: E731
    model, x = normfuse.fuse(Net(ending, dropout=0).to(DEVICE)), batch(64).float()
    for keep in (False, False, True):
        with torch.autocast(DEVICE, torch.bfloat16 if DEVICE == "cuda" else torch.float16):
            out = model(x)
        kept = torch.autograd.grad(out.sum(), model.head.weight, retain_graph=keep)
    torch.testing.assert_close(torch.autograd.grad(out.sum(), model.head.weight), kept)
    assert len(replays) == 2


@both_ways
def test_a_second_derivative_uses_the_attention_that_forward_chose(replays):
    def use(model, x):
        for last in (False, False, True):
            with sdpa_kernel(SDPBackend.MATH):  # Only this one has second derivatives.
                out = model(given := x.detach().requires_grad_() * 1)
                if not last:
                    out.sum().backward()
        torch.autograd.grad(out.sum(), given, create_graph=True)[0].square().sum().backward()

    alike(pair(Net(lambda m, x, y: F.scaled_dot_product_attention(*[y[None, None]] * 3))), use)
    assert len(replays) == 2


@pytest.mark.parametrize(
    ("reentrant", "dropout", "replayed"), [(False, 0, True), (True, 0, False), (False, 0.25, False)]
)
def test_a_checkpoint_inside_is_right_and_replayed_where_it_can_be(replays, reentrant, dropout, replayed):
    class Checkpointed(Net):
        def block(self, x):
            return Net.forward(self, x)

        def forward(self, x):
            return checkpoint(self.block, x.sin(), use_reentrant=reentrant).cos()

    models = pair(Checkpointed(dropout=dropout))
    for use in [accumulates] + [accumulates, goes_backward_twice, trains] * (not reentrant):
        alike(models, use)
    assert (reasons(models[0]) == "replayed") == replayed == bool(replays)


@both_ways
def test_third_derivatives(replays):
    def use(model, x, order=1):
        value = model.eval()(x).sin().sum()
        for _ in range(order - 1):
            value = value + torch.autograd.grad(value, x, create_graph=True)[0].square().sum()
        value.backward()

    alike(models := pair(Net()), use)
    alike(models, lambda model, x: use(model, x, 3))
    assert replays


def test_an_input_that_is_part_of_a_buffer_sees_its_update(replays):
    def use(model, x):
        with torch.no_grad():
            return [model(model.mask.view(1, 4, 2, 3)) for _ in range(3)]

    alike(pair(Net(lambda m, x, y: y + m.mask.mul_(0.5).sum() + x.sum())), use)


def test_a_shared_weight_gets_the_same_bits_replayed_or_not(monkeypatch, replays):
    model, x, results = Net(lambda m, x, y: y + m.head(x.flatten(1))).to(DEVICE), batch().float(), []
    for setting in "01":
        monkeypatch.setenv("NORMFUSE_REPLAY", setting)
        fused = normfuse.fuse(copy.deepcopy(model))
        for _ in range(2):
            torch.manual_seed(0)
            with torch.autocast(DEVICE, torch.float16):
                out = fused(x)
            out.sin().sum().backward()
        results.append(fused.head.weight.grad)
    assert replays and torch.equal(*results)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["resnet18", "mobilenet_v2", "efficientnet_b0"])
def test_replayed_training_has_the_same_bits_as_ordinary_training(monkeypatch, replays, name):
    import torchvision

    model = torchvision.models.get_model(name, num_classes=10).to(DEVICE, memory_format=torch.channels_last)
    batches, results = [channels_last(randn(8, 3, 64, 64)) for _ in range(4)], []
    for setting in "01":
        monkeypatch.setenv("NORMFUSE_REPLAY", setting)
        fused = normfuse.fuse(copy.deepcopy(model))
        optimizer = torch.optim.SGD(fused.parameters(), 0.01)
        torch.manual_seed(0)
        for x in batches:
            optimizer.zero_grad()
            with torch.backends.cudnn.flags(enabled=True, deterministic=True):
                with torch.autocast(DEVICE, torch.bfloat16):
                    loss = fused(x).float().square().mean()
                loss.backward()
            optimizer.step()
        results.append(fused.state_dict())
    assert len(replays) == 3
    torch.testing.assert_close(*results, rtol=0, atol=0)
