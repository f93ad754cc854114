"""Changes a fused model and its eager twin between steps as scripts do, and compares them after every step.

For a long run, MACHINE_SECONDS is the time after which no new change is made, and MACHINE_SEED chooses the examples.
Nothing is shrunk. A failure prints its changes and steps, after the MACHINE_SEED that repeats them soonest.
"""

import collections
import contextlib
import copy
import itertools
import logging
import os
import pickle
import time

import hypothesis
import pytest
import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from replay_support import both_ways
from support import DEVICE, randn
from torch import nn
from torch.nn.modules import module as global_hooks
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

import normfuse
from normfuse.graph.capture import trial
from normfuse.graph.replay import kinds

SEED = int(os.environ.get("MACHINE_SEED", "0"))
SECONDS = float(os.environ.get("MACHINE_SECONDS", "0"))
TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-3}
REPLAYED_SHARE = 0.25


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.bn, self.act = nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.SiLU()

    def forward(self, x):
        y = self.act(self.bn(self.conv(x)) + x)
        return (y.sin() + y) * 0.5  # With fewer calls it would not be replayed on its own.


class Net(nn.Module):
    """Returns features, a head on them, and a head that shares only the input with them."""

    def __init__(self):
        super().__init__()
        self.bn, self.dropout, self.block = nn.BatchNorm2d(4), nn.Dropout(0.25), Block()
        self.head, self.apart, self.style = nn.Linear(4, 3), nn.Linear(4, 2), "plain"
        self.register_buffer("mask", torch.rand(4))

    def features(self, x):
        y = self.dropout(F.silu(self.bn(x)))
        if self.style == "graph break in a method":
            torch._dynamo.graph_break()
        if self.style in ("checkpoint", "reentrant checkpoint"):
            return checkpoint(self.block, y, use_reentrant=self.style != "checkpoint")
        return self.block(y)

    def forward(self, x):
        features = self.features(x)
        if self.style == "graph break":
            torch._dynamo.graph_break()
        head, apart = self.head(features.mean((2, 3)) * self.mask), self.apart(x[..., 0, 0]).sin()
        if self.style == "autocast":
            # It leaves float64 alone. No gradient is in bfloat16, where the order of a sum would show.
            with torch.autocast(DEVICE, torch.bfloat16):
                apart = apart * F.linear(x.detach()[..., 0, 0].float(), self.mask.float()[None])
        return features, head, apart


def replica(module):
    """What DataParallel runs on each device."""
    clone = module._replicate_for_data_parallel()
    clone._modules.update({name: replica(child) for name, child in module.named_children()})
    for name, parameter in module._parameters.items():
        setattr(clone, name, None if parameter is None else parameter * 1)
    return clone


def under_autocast(model, x):
    with torch.autocast(DEVICE, torch.bfloat16, enabled=x.dtype == torch.float64):
        return model(x)


CALLS = {
    "model(x)": lambda model, x: model(x),
    "model(x=x)": lambda model, x: model(x=x),
    "model.forward(x)": lambda model, x: model.forward(x),
    "method": lambda model, x: (model.features(x),),
    "child": lambda model, x: (model.block(x),),
    "autocast": under_autocast,
    "shallow copy": lambda model, x: copy.copy(model)(x),
    "replica": lambda model, x: replica(model)(x),
    "checkpoint": lambda model, x: checkpoint(model, x, use_reentrant=False),
    "reentrant checkpoint": lambda model, x: checkpoint(model, x, use_reentrant=True),
}


class Script:
    """One twin, and how its steps call it. Each kind of step returns what it saw."""

    def __init__(self, model):
        self.model, self.handles, self.kept = model, [], None
        self.call, self.used, self.size, self.layout = "model(x)", (0, 1, 2), 3, torch.channels_last
        self.dtype, self.input_needs_grad, self.accumulates = torch.float64, False, False
        self.inputs = []

    def forward(self, size=None):
        x = randn(size or self.size, 4, 2, 2, dtype=self.dtype).contiguous(memory_format=self.layout)
        self.inputs.append(x.requires_grad_(self.input_needs_grad))
        return CALLS[self.call](self.model, x.clone())

    def loss(self, outputs, used=None):
        chosen = [outputs[index % len(outputs)] for index in used or self.used]
        return sum((output * randn(*output.shape, dtype=self.dtype)).sin().mean() for output in chosen)

    def leaves(self):
        return [leaf for leaf in (*self.inputs, *self.model.parameters()) if leaf.requires_grad]

    @torch.no_grad()
    def optimize(self):
        for parameter in self.model.parameters():
            if parameter.grad is not None:
                parameter.sub_(parameter.grad.tanh(), alpha=0.02)

    def usual(self, used=None):
        self.loss(outputs := self.forward(), used).backward()
        return outputs

    def uses_the_features(self):
        return self.usual([0])

    def uses_the_head(self):
        return self.usual([1])

    def uses_the_other_head(self):
        return self.usual([2])

    def uses_both_heads(self):
        return self.usual([1, 2])

    def goes_backward_from_each_head(self):
        outputs = self.forward()
        self.loss(outputs, [2]).backward()
        self.loss(outputs, [1]).backward()
        return outputs

    def skips_backward(self):
        return self.forward()

    def keeps_its_outputs(self):
        """Later steps must not overwrite them."""
        before, self.kept = self.kept, self.forward()
        return before

    def without_grad(self, mode=torch.no_grad):
        with mode():
            return [self.forward() for _ in range(2)]

    def in_inference_mode(self):
        return self.without_grad(torch.inference_mode)

    def retains_the_graph(self):
        outputs = self.forward()
        self.loss(outputs).backward(retain_graph=True)
        self.loss(outputs).backward()
        return outputs

    def goes_backward_once_too_often(self):
        self.loss(self.usual()).backward()

    def asks_for_some_gradients(self):
        return torch.autograd.grad(self.loss(self.forward()), self.leaves()[::3], allow_unused=True)

    def accumulates_some_gradients(self):
        self.loss(self.forward()).backward(inputs=self.leaves()[1::2])

    def differentiates_by_the_features(self):
        outputs = self.forward()
        found = torch.autograd.grad(self.loss(outputs, [1]), outputs[0], retain_graph=True)
        self.loss(outputs).backward()
        return found

    def penalizes_gradients(self):
        loss = self.loss(self.forward())
        grads = torch.autograd.grad(loss, self.leaves(), create_graph=True, allow_unused=True)
        (loss + sum(grad.sin().mean() for grad in grads if grad is not None)).backward()
        return tree_map_only(torch.Tensor, torch.detach, grads)  # A bias before a norm gets a constant zero.

    def hooks_the_features(self):
        outputs = self.forward()
        outputs[0].register_hook(doubled)
        outputs[0].retain_grad()
        self.loss(outputs).backward()
        return outputs[0].grad

    def writes_to_an_output(self):
        *others, last = self.forward()
        self.loss([*others, last.mul_(2)]).backward()

    def sums_two_forwards(self):
        outputs = [self.forward() for _ in range(2)]
        sum(map(self.loss, outputs)).backward()
        return outputs

    def goes_backward_in_the_order_of_forward(self):
        outputs = [self.forward() for _ in range(2)]
        for each in outputs:
            self.loss(each).backward()
        return outputs

    def has_a_teacher(self):
        outputs = self.forward()
        with torch.no_grad():
            targets = self.forward()
        self.loss([output - target for output, target in zip(outputs, targets, strict=True)]).backward()

    def alternates_shapes(self):
        for size in (2, 5, 2, 5):
            self.loss(outputs := self.forward(size)).backward()
        return outputs

    def overlaps_shapes(self):
        outputs = [self.forward(size) for size in (2, 5)]
        self.loss(outputs[1]).backward()
        outputs.append(self.forward(5))
        (self.loss(outputs[0]) + self.loss(outputs[2])).backward()
        return outputs

    def evaluates_before_backward(self):
        outputs, modes = self.forward(), [(part, part.training) for part in self.model.modules()]
        try:
            self.model.eval()
            with torch.no_grad():
                seen = [self.forward(size) for size in (2, 5, 2)]
        finally:
            for part, training in modes:
                part.training = training
        self.loss(outputs).backward()
        return seen

    def goes_backward_steps_later(self):
        first = self.forward(2)
        for size in (5, 2, 5):
            self.loss(self.forward(size)).backward()
        self.loss(first).backward(retain_graph=self.accumulates)
        return first

    def gets_bad_input(self):
        self.model(randn(3, 5, 2, 2, dtype=self.dtype))

    def run(self, step, seed):
        """The step's error, or else all that it returns or leaves behind."""
        torch.manual_seed(seed)
        self.inputs = []
        if not self.accumulates:
            self.model.zero_grad()
        try:
            seen = getattr(self, step)()
        except (RuntimeError, TypeError, ValueError) as error:
            self.model.zero_grad()  # How far a backward pass that raises has got depends on the order of its nodes.
            return error, {"state": self.model.state_dict()}
        return None, {
            "seen": tree_map_only(torch.Tensor, lambda t: (t.detach(), t.requires_grad), seen),
            "input gradients": [x.grad for x in self.inputs],
            "gradients": {name: parameter.grad for name, parameter in self.model.named_parameters()},
            "state": self.model.state_dict(),
            "random": (torch.rand(2), torch.rand(2, device=DEVICE)),
            "modes": (torch.is_grad_enabled(), torch.is_autocast_enabled(DEVICE)),
        }


def doubled(grad):
    return grad * 2


def halve_grad(parameter):
    if parameter.grad is not None:
        parameter.grad.mul_(0.5)


def scale_first(module, values, *_):
    return tuple(value * 0.9 if place == 0 and value is not None else value for place, value in enumerate(values))


def scale_output(module, args, output):
    return scale_first(module, output) if isinstance(output, tuple) else output * 0.9


HOOKS = {
    "forward_hook": scale_output,
    "forward_pre_hook": scale_first,
    "full_backward_hook": scale_first,
    "full_backward_pre_hook": scale_first,
}
LAYERS = {
    "relu": ("block.act", nn.ReLU),
    "leaky relu in place": ("block.act", lambda: nn.LeakyReLU(0.2, inplace=True)),
    "norm": ("block.bn", lambda: nn.BatchNorm2d(4)),
    "norm with no weights": ("block.bn", lambda: nn.BatchNorm2d(4, affine=False)),
    "norm with no statistics": ("bn", lambda: nn.BatchNorm2d(4, track_running_stats=False)),
    "convolution": ("block.conv", lambda: nn.Conv2d(4, 4, 3, padding=1, bias=False)),
    "head": ("head", lambda: nn.Linear(4, 5)),
    "block": ("block", Block),
}
one_of = st.sampled_from
HELPERS = ("forward", "loss", "leaves", "optimize", "run")
STEPS = one_of([name for name, value in vars(Script).items() if callable(value) and name not in ("__init__", *HELPERS)])
PARTS = one_of(["", "bn", "dropout", "block", "block.conv", "block.bn", "head", "apart"])
NORMS = one_of(["bn", "block.bn"])
STYLES = one_of(["plain", "autocast", "graph break", "graph break in a method", "checkpoint", "reentrant checkpoint"])


class Machine(RuleBasedStateMachine):
    """Each rule is a change. Steps follow it: enough usual ones to record, with other kinds before and after."""

    def __init__(self, replays, counts, deadline):
        super().__init__()
        self.replays, self.counts, self.deadline = replays, counts, deadline
        self.log, self.seeds = [], itertools.count()
        torch.manual_seed(0)
        model = Net().to(DEVICE, torch.float64)
        self.scripts = self.fused, self.eager = Script(normfuse.fuse(copy.deepcopy(model))), Script(model)

    def teardown(self):
        torch.compiler.reset()

    def both(self, *description):
        """The scripts, each with the same random numbers."""
        self.log.append(" ".join(map(str, description)))
        self.counts[description[0]] += 1
        seed = next(self.seeds)
        for script in self.scripts:
            torch.manual_seed(seed)
            yield script

    def parts(self, change, part, *details):
        return (script.model.get_submodule(part) for script in self.both(change, repr(part), *details))

    def step(self, *steps):
        for step in steps:
            if time.monotonic() > self.deadline and not self.counts["failures"]:
                return
            self.log.append(f"    {step}")
            try:
                self.compare(step)
            except Exception:
                self.counts["failures"] += 1
                print("\n".join(["The changes and steps, of which the last failed:", *self.log]))
                raise

    def compare(self, step):
        seed, before = next(self.seeds), len(self.replays)
        (error, found), (expected_error, expected) = (script.run(step, seed) for script in self.scripts)
        replayed = len(self.replays) > before
        self.log[-1] += " (replayed)" * replayed + f" (eager raised {expected_error!r:.100})" * bool(expected_error)
        self.counts.update(steps=1, replayed=replayed, raised=bool(expected_error))
        if type(error) is not type(expected_error):
            raise AssertionError(f"fused raised {error!r}, and eager {expected_error!r}") from error or expected_error
        tolerance = TOLERANCES[self.eager.dtype]
        torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)
        for script in self.scripts:
            script.optimize()

    @initialize(data=st.data(), input_needs_grad=st.booleans())
    def start(self, data, input_needs_grad):
        self.data = data
        self.set(input_needs_grad=input_needs_grad)
        before = len(self.replays)
        self.step("usual", "usual")
        assert len(self.replays) > before or time.monotonic() > self.deadline

    @invariant()
    def trains_like_eager(self):
        first, *others = self.data.draw(st.tuples(st.just("usual") | STEPS, STEPS, STEPS))
        self.step(first, "usual", "usual", *others)

    def set(self, **habits):
        for script in self.both("set", habits):
            vars(script).update(habits)

    @contextlib.contextmanager
    def meanwhile(self, **habits):
        before = {name: getattr(self.eager, name) for name in habits}
        self.set(**habits)
        yield
        self.set(**before)

    @rule(call=one_of(list(CALLS)), step=STEPS)
    def call_otherwise(self, call, step):
        with self.meanwhile(call=call):
            self.step("usual", "usual", step)
        if call not in ("replica", "checkpoint", "reentrant checkpoint"):  # Those would end most replays.
            self.set(call=call)

    @rule(used=st.lists(st.integers(0, 2), min_size=1, unique=True), accumulates=st.booleans(), needs=st.booleans())
    def change_the_loss(self, used, accumulates, needs):
        self.set(used=used, accumulates=accumulates, input_needs_grad=needs)

    @rule(size=one_of([2, 3, 5, 1]), layout=one_of([torch.channels_last, torch.contiguous_format]))
    def change_the_batch(self, size, layout):
        self.set(size=size, layout=layout)

    @rule(style=STYLES, step=STEPS)
    def change_the_forward(self, style, step):
        for model in self.parts("style", "", style):
            model.style = style
        if style not in ("plain", "autocast", "graph break"):  # The others would end most replays.
            self.step("usual", "usual", step)
            self.change_the_forward("plain", "usual")

    @rule(part=PARTS, trained=st.booleans())
    def freeze(self, part, trained):
        for module in self.parts("requires_grad_", part, trained):
            module.requires_grad_(trained)
        if not part and not trained:
            self.step("usual", "usual")
            self.freeze("head", True)

    @rule(part=PARTS, training=st.booleans())
    def switch_mode(self, part, training):
        for module in self.parts("train", part, training):
            module.train(training)

    @rule(part=PARTS, kind=one_of(list(HOOKS)))
    def hook_a_module(self, part, kind):
        for script in self.both("hook", repr(part), kind):
            script.handles.append(getattr(script.model.get_submodule(part), f"register_{kind}")(HOOKS[kind]))

    @rule(part=PARTS, accumulated=st.booleans())
    def hook_parameters(self, part, accumulated):
        for script in self.both("hook parameters", repr(part), accumulated):
            for p in script.model.get_submodule(part).parameters():
                if p.requires_grad:
                    register = p.register_post_accumulate_grad_hook if accumulated else p.register_hook
                    script.handles.append(register(halve_grad if accumulated else doubled))

    @precondition(lambda self: self.eager.handles)
    @rule()
    def remove_hooks(self):
        for script in self.both("remove hooks"):
            while script.handles:
                script.handles.pop().remove()

    @rule(kind=one_of(["forward_hook", "forward_pre_hook"]), step=STEPS)
    def hook_all_modules(self, kind, step):
        self.log.append(f"global {kind}")
        with getattr(global_hooks, f"register_module_{kind}")(HOOKS[kind]):
            self.step("usual", step)
        self.log.append("remove the global hook")

    @rule(part=PARTS, how=one_of(["write", "assign", "reverse strides", "new tensor"]))
    def change_data(self, part, how):
        for module in self.parts("data", part, how):
            for name, tensor in module.state_dict(keep_vars=True).items():
                if not tensor.is_floating_point():
                    continue
                if how == "write":
                    tensor.data.mul_(0.9)
                elif how == "assign":
                    tensor.data = tensor.data * 1.1
                elif how == "reverse strides" and tensor.dim() > 1 and tensor.size(0) == tensor.size(1):
                    tensor.data = tensor.data.transpose(0, 1)  # At the same address.
                elif how == "new tensor":
                    owner, _, attribute = name.rpartition(".")
                    new = tensor.detach() * 0.9
                    new = nn.Parameter(new, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else new
                    setattr(module.get_submodule(owner), attribute, new)

    @rule(layout=one_of([torch.channels_last, torch.contiguous_format]))
    def change_the_layout(self, layout):
        for model in self.parts("layout", "", layout):
            model.to(memory_format=layout)

    @rule()
    def visit_float32(self):
        if self.eager.model.style == "autocast":  # bfloat16 would magnify float32's rounding.
            self.change_the_forward("plain", "usual")
        with self.meanwhile(dtype=torch.float32):
            for model in self.parts("float", ""):
                model.float()
            self.step("usual", "usual", "usual")
        for model in self.parts("double", ""):
            model.double().zero_grad()
        self.fused.model.load_state_dict(self.eager.model.state_dict())

    @rule(assign=st.booleans())
    def load(self, assign):
        for model in self.parts("load_state_dict", "", f"{assign=}"):
            state = {name: value * 0.9 if value.dim() else value * 0 for name, value in model.state_dict().items()}
            model.load_state_dict(state, assign=assign)

    @rule(pickled=st.booleans())
    def go_on_with_a_copy(self, pickled):
        for script in self.both("pickle" if pickled else "deepcopy"):
            both = script.model, script.handles
            script.model, script.handles = pickle.loads(pickle.dumps(both)) if pickled else copy.deepcopy(both)

    @rule(part=one_of(["", "block"]))
    def unfuse_and_fuse(self, part):
        self.log.append(f"unfuse {part!r}")
        normfuse.unfuse(self.fused.model.get_submodule(part))
        self.step("usual")
        self.log.append("fuse")
        normfuse.fuse(self.fused.model)

    @rule(
        number=st.tuples(NORMS, st.just("momentum"), one_of([None, 0.1, 0.3, 0.0, 1.0]))
        | st.tuples(NORMS, st.just("eps"), one_of([1e-2, 1e-3, 1e-5]))
        | st.tuples(st.just("dropout"), st.just("p"), one_of([0.5, 0.0, 0.25, 0.1]))
    )
    def change_a_number(self, number):
        for module in self.parts("number", *number):
            setattr(module, *number[1:])

    @rule(layer=one_of(list(LAYERS)))
    def replace_a_layer(self, layer):
        name, new = LAYERS[layer]
        for script in self.both("replace", layer):
            script.model.set_submodule(name, new().to(DEVICE, torch.float64))


@pytest.mark.filterwarnings("ignore:Full backward hook is firing", "ignore:None of the inputs have requires_grad")
@pytest.mark.filterwarnings("ignore:normfuse. (nothing in|.* traced anew)", "ignore:backward hook .* will not be seri")
@both_ways
def test_a_fused_model_trains_like_its_eager_twin(monkeypatch, replays):
    monkeypatch.setattr(kinds, "RETRY_CALLS", 0)
    monkeypatch.setattr(trial, "PATIENCE", 1 << 40)  # No clock decides, so a seed always does the same.
    monkeypatch.setattr(logging.getLogger("torch.__trace"), "handlers", [])  # pytest's make tracing slow and loud.
    counts, deadline = collections.Counter(), time.monotonic() + (SECONDS or float("inf"))
    settings = hypothesis.settings(
        max_examples=10 if SECONDS else 4,
        stateful_step_count=15 if SECONDS else 7,
        derandomize=False,
        phases=[hypothesis.Phase.generate],
        report_multiple_bugs=False,
    )
    for seed in itertools.count(SEED, 1000):
        print(f"MACHINE_SEED={seed}")
        run_state_machine_as_test(hypothesis.seed(seed)(lambda: Machine(replays, counts, deadline)), settings=settings)
        if not SECONDS or time.monotonic() > deadline:
            break
    print(dict(counts))
    assert counts["replayed"] >= REPLAYED_SHARE * counts["steps"] > 0


@pytest.mark.filterwarnings("ignore:Full backward hook is firing")
def test_behind_a_backward_hook_an_unused_output_gives_no_gradients():
    model, found = Net().to(DEVICE, torch.float64), []
    for script in (Script(normfuse.fuse(copy.deepcopy(model))), Script(model)):
        for part, kind in (("", "full_backward_hook"), ("apart", "full_backward_hook"), ("block.bn", "forward_hook")):
            getattr(script.model.get_submodule(part), f"register_{kind}")(HOOKS[kind])
        found.append(script.run("uses_the_other_head", 0))
    torch.testing.assert_close(*found)
