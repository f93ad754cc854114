"""`verify` passes what is right, fails what is planted and names it, and leaves everything as it was."""

import collections
import copy
import dataclasses
import random
import types

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from fuse_support import Model, two_blocks
from replay_support import Net
from support import DEVICE, randn
from torch import nn
from torch.utils.checkpoint import checkpoint

import normfuse
from normfuse.graph.replay import call
from normfuse.ops.pieces import plan as pieces_plan
from normfuse.ops.routes.group_norm.plan import GroupNormPlan
from normfuse.verification.comparison import Key, Yardstick
from normfuse.verification.steps import Call


def images(dtype=torch.float32):
    return randn(3, 4, 2, 3, dtype=dtype)


def network():
    inner = nn.Sequential(nn.Conv2d(4, 4, 1), nn.GroupNorm(2, 4), nn.SiLU())
    return nn.Sequential(nn.BatchNorm2d(4), nn.Sequential(nn.Identity(), inner), nn.Conv2d(4, 2, 1)).to(DEVICE)


@pytest.mark.parametrize("mode", ["training", "inference", "bfloat16", "float16 weights", "float64"])
def test_a_right_model_passes(launches, mode):
    dtype = {"float16 weights": torch.float16, "float64": torch.float64}.get(mode, torch.float32)
    model, x = network().to(dtype).train(mode != "inference"), images(dtype).requires_grad_()
    with torch.autocast(DEVICE, torch.bfloat16, enabled=mode == "bfloat16"), torch.inference_mode(mode == "inference"):
        verdict = normfuse.verify(model, x)
    names = {one.name for one in verdict.comparisons}
    gradients = {"args[0]", *dict(model.named_parameters())} if mode != "inference" else set()
    assert launches and verdict.ok and verdict and names == {"output", *gradients, *dict(model.named_buffers())}
    assert verdict.against == {"training": "float64", "inference": "float64", "float64": "eager"}.get(mode, "float32")
    assert str(verdict).startswith("OK") and max(map(len, str(verdict).splitlines())) <= 100
    assert (verdict.fused is not None and verdict.eager.milliseconds > 0) == (DEVICE == "cuda")


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(("field", "tensor"), [("weight", "1.1.1.weight"), ("x", "1.1.0.weight")])
def test_a_wrong_kernel_is_named(monkeypatch, fresh_plans, field, tensor, autocast):
    def wrong(*arguments, backward=GroupNormPlan.backward):
        found = backward(*arguments)
        return found._replace(**{field: getattr(found, field) * (1.2 if autocast else 1.01)})

    monkeypatch.setattr(GroupNormPlan, "backward", wrong)
    with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
        verdict = normfuse.verify(network(), randn(6, 4, 5, 5))
    assert not verdict.ok and not verdict and tensor in {one.name for one in verdict.differences}
    assert (verdict.module, verdict.option) == ("1.1.1", None) and "skip=['1.1.1']" in str(verdict)
    assert "2.weight" not in {one.name for one in verdict.differences}


def test_a_wrong_piece_is_named(monkeypatch, fresh_plans):
    monkeypatch.setattr(pieces_plan, "check", lambda *_: None)  # It would find the fault itself.
    monkeypatch.setattr(torch._inductor, "compile", lambda graph, *_: lambda *given: [1.01 * t for t in graph(*given)])
    ending = nn.Sequential(nn.BatchNorm2d(4), nn.Softplus(), nn.Tanh())
    model = normfuse.fuse(nn.Sequential(nn.BatchNorm2d(4), nn.Conv2d(4, 4, 1), ending).to(DEVICE), inductor=True)
    verdict = normfuse.verify(model, images())
    assert not verdict.ok and verdict.option == "inductor" and "inductor=False" in str(verdict)
    assert verdict.differences[0].name == "output"


@pytest.mark.parametrize("is_stale", [False, True])
def test_a_stale_replay_is_named(monkeypatch, replays, is_stale):
    def stale(recording, arguments, replay=call.follow):
        recording.copies = [copy.clone() for copy in recording.copies]  # The graphs go on reading the first input.
        return replay(recording, arguments)

    if is_stale:
        monkeypatch.setattr(call, "follow", stale)
    verdict = normfuse.verify(Net().to(DEVICE), images())
    assert verdict.replayed and verdict.ok != is_stale
    assert not is_stale or (verdict.option == "replay" and "in a later call" in verdict.differences[0].problem)


@dataclasses.dataclass
class Output:
    loss: torch.Tensor
    extras: dict


class Busy(nn.Module):
    """It changes all that it can reach."""

    def __init__(self, teacher):
        super().__init__()
        self.body, self.table = Model(two_blocks), nn.Embedding(5, 3, max_norm=0.1, sparse=True)
        self.calls, self.history, self.plain, self.teacher = 0, [], torch.ones(3, device=DEVICE), [teacher]

    def training_step(self, batch, *, scale):
        self.calls += 1
        self.history.append(self.calls)
        self.latest = self.plain.add_(random.random() + np.random.rand())
        y = checkpoint(self.body, batch["images"].mul_(scale), use_reentrant=False) + self.table(batch["rows"]).sum(0)
        y = F.dropout(y + self.teacher[0](self.plain.to(self.teacher[0].weight)).to(y), 0.5) * len(self.history)
        return Output(y.square().mean(), {"classes": y.argmax(1), "kept": y[y > 0], "name": "text"})


@pytest.mark.parametrize("tool", [normfuse.verify, normfuse.explain])
@pytest.mark.parametrize("is_fused", [False, True])
def test_everything_is_left_as_it_was(launches, tool, is_fused):
    model, hooked = Busy(teacher := nn.Linear(3, 3).to(DEVICE)).to(DEVICE), []
    model = normfuse.fuse(model, layout=False) if is_fused else model
    model.body.conv.weight.grad = torch.ones_like(model.body.conv.weight)
    for parameter in (*model.parameters(), *teacher.parameters()):
        parameter.register_hook(hooked.append)
    batch = {"images": images(), "rows": torch.tensor([1, 2], device=DEVICE)}

    def state():
        tensors = [*model.parameters(), *model.buffers(), model.plain, *batch.values()]
        numbers = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
        numbers += (torch.cuda.get_rng_state().tolist(),) if DEVICE == "cuda" else ()
        attributes = [{name: id(value) for name, value in vars(part).items()} for part in model.modules()]
        values = [(id(t), t._version, t.tolist(), t.grad is not None and t.grad.tolist()) for t in tensors]
        return numbers, attributes, values, list(model.history), teacher.weight.grad, len(hooked)

    before, result = state(), tool(model.training_step, batch, scale=2)
    assert state() == before and launches and not normfuse.status(model).regions
    assert result.ok if tool is normfuse.verify else [entry.name for entry in result.fused] == ["body.bn", "body.bn2"]


def test_a_model_that_cannot_run_in_higher_precision_is_held_to_eagers_noise(launches):
    verdict = normfuse.verify(Model(lambda m, x: two_blocks(m, x.float())).to(DEVICE), images())
    assert verdict.ok and launches and verdict.against == "eager" and "raises RuntimeError" in str(verdict)


def test_it_says_so_if_nothing_was_fused(monkeypatch):
    monkeypatch.setenv("NORMFUSE_BACKEND", "torch")
    assert "Nothing was fused" in str(normfuse.verify(network(), images()))


def test_ddp_goes_on_training_afterwards(tmp_path, monkeypatch, launches):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", init_method=(tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        stock, x = network(), images()
        model = nn.parallel.DistributedDataParallel(normfuse.fuse(copy.deepcopy(stock)))
        assert normfuse.verify(model, x).ok and launches
        for one in (model, model, stock, stock):
            one(x).square().sum().backward()
        torch.testing.assert_close(model.module[2].weight.grad, stock[2].weight.grad)
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize(
    ("model", "error", "message"),
    [
        (lambda x: x, TypeError, "or a method of one"),
        (nn.LazyLinear(3), ValueError, "lazy modules"),
        (nn.Linear(5, 3, device=DEVICE), RuntimeError, "shapes cannot be multiplied"),
    ],
)
def test_bad_input_gets_a_clear_error(model, error, message):
    with pytest.raises(error, match=message):
        normfuse.verify(model, images())


@pytest.mark.parametrize("fault", ["none", "one channel", "NaN", "missing", "dtype"])
def test_the_comparison_finds_what_a_whole_norm_hides(fault):
    key, exact = Key("gradients", "w"), randn(512, 512)
    yardstick = Yardstick({key: exact}, torch.finfo(torch.bfloat16).eps)
    yardstick.add_eager({key: exact.bfloat16()})
    ours = exact.bfloat16()
    ours[:, 7] *= 1.2 if fault == "one channel" else 1
    ours[3, 3] *= torch.nan if fault == "NaN" else 1
    [found] = yardstick.compare({} if fault == "missing" else {key: ours.float() if fault == "dtype" else ours})
    assert bool(found.problem) == (fault != "none")


@dataclasses.dataclass(slots=True)
class Slotted:
    value: torch.Tensor


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.Sigmoid()).to(DEVICE)
        self.twin = copy.deepcopy(self.body).requires_grad_(False)
        self.pairs = list(zip(self.body.parameters(), self.twin.parameters(), strict=True))
        self.optimizer = torch.optim.AdamW(self.body.parameters(), 0.1)
        self.notes = types.SimpleNamespace(
            step=0, losses={"all": []}, counts=collections.Counter(), sums=[torch.ones(2)]
        )
        self.generators = torch.Generator(), np.random.default_rng(0), random.Random(0)

    def optimizes(self, x, outer):
        (loss := self.body(x).square().mean()).backward()
        for optimizer in (self.optimizer, outer()):
            optimizer.step()
            optimizer.zero_grad()
        return loss

    def averages(self, x, _):
        for weight, average in self.pairs:
            average.data.lerp_(weight.data + 1, 0.1)
        return self.body(x) * self.twin(x)

    def takes_notes(self, x, _):
        self.notes.step += 1
        self.notes.losses["all"].append(1)
        self.notes.counts.update(["step"])
        return self.body(x) * self.notes.step * float(self.notes.sums[0].mul_(2)[0])

    def draws(self, x, _):
        ours, numpys, pythons = self.generators
        return self.body(x) * int(torch.randint(1, 99, (), generator=ours)) * numpys.random() * pythons.random()

    def has_a_mask(self, x, _):
        return Slotted(F.binary_cross_entropy(self.body(x.value.mul_(2)), x.value.new_ones(x.value.shape)))

    def state(self):
        ours, numpys, pythons = self.generators
        return copy.deepcopy([
            self.state_dict(), [p.grad for p in self.parameters()], len(self.optimizer.state), self.notes.step,
            self.notes.losses, dict(self.notes.counts), self.notes.sums, ours.get_state(),
            numpys.bit_generator.state["state"]["state"] % 997, pythons.getstate()[1][-1],
        ])  # fmt: skip


@pytest.mark.parametrize("method", ["optimizes", "averages", "takes_notes", "draws", "has_a_mask"])
def test_state_at_any_depth_is_the_same_for_each_run_and_afterwards(method):
    model, x = Stateful(), torch.randn(3, 4, 2, 2, device=DEVICE)
    model.body(x).sum().backward()
    outer, before = torch.optim.AdamW(model.body.parameters(), 0.1), (model.state(), x.clone())
    verdict = normfuse.verify(getattr(model, method), Slotted(x) if method == "has_a_mask" else x, lambda: outer)
    assert verdict.ok and verdict.errors["outputs"][0] < 1e-5, verdict
    torch.testing.assert_close((model.state(), x), before, rtol=0, atol=0)
    assert not outer.state and model.pairs[0][0] is model.body[0].weight


def test_labels_stay_labels_and_a_teacher_stays_as_it_was():
    class Student(Stateful):
        def forward(self, x, mask, teacher):
            y = outside(checkpoint(self.body, x, use_reentrant=True)).sigmoid()
            return F.binary_cross_entropy(y, mask) + (y * teacher(x) * mask.long()).mean()

    teacher, outside = nn.BatchNorm2d(4).to(DEVICE), nn.Conv2d(4, 4, 1).to(DEVICE)
    x = torch.randn(3, 4, 2, 2, device=DEVICE, requires_grad=True)
    verdict = normfuse.verify(Student(), x, (x > 0).float(), teacher)
    assert verdict.ok and verdict.errors["gradients"][1] < 1e-3, verdict
    assert teacher.num_batches_tracked == 0 and outside.weight.grad is None is teacher.weight.grad


def test_each_timed_step_gets_the_arguments_as_they_were():
    model, seen = Stateful(), []
    model.forward = lambda x: seen.append(x.mul_(2).sum().item())
    with Call(model, (torch.ones(2, device=DEVICE),), {}).steps(lambda model: None) as steps:
        steps.run([])
        steps.step(), steps.step()
    assert seen == [4, 4, 4]
