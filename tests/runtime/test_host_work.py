"""A second identical call finds its plan in a cache: it builds no launch and checks no argument.

A replayed call runs no Python for each of the model's tensors.
"""

import collections
import sys

import pytest
import replay_support
import torch
from fuse_support import Model, batch, two_blocks
from support import DEVICE, channels_last, randn
from torch import nn
from torch._dynamo.guards import GuardBuilder

import normfuse
from normfuse.ops.shared import checks
from normfuse.runtime.launch import Launch
from normfuse.runtime.python import without_collections

ROUTES = ["whole", "gram", "epilogue", "library"]


@pytest.fixture
def work(monkeypatch, fresh_plans):
    """Counts launches built, launches made and arguments checked. No kernel runs, since no value matters here."""
    counts = collections.Counter()

    def count(owner, name, label, function):
        def counting(*args, **kwargs):
            if not torch.compiler.is_dynamo_compiling():
                counts[label] += 1
            return function(*args, **kwargs)

        monkeypatch.setattr(owner, name, counting)

    count(Launch, "__init__", "built", Launch.__init__)
    count(Launch, "__call__", "launched", lambda *_, **named: None)
    count(checks, "tensor", "checked", checks.tensor)
    count(checks, "number", "checked", checks.number)
    return counts


def first_and_second(work, call):
    """The work of two calls, each with its backward pass."""
    found = []
    for _ in range(2):
        work.clear()
        out = call()
        if out.requires_grad:
            out.backward(torch.ones_like(out))
        found.append(work.copy())
    return found


def assert_planned_once(work, call, checked_again=0):
    first, second = first_and_second(work, call)
    assert first["built"] and first["checked"] and second["launched"]
    assert not second["built"]
    assert second["checked"] == checked_again


def images():
    return channels_last(randn(2, 8, 4, 4, dtype=torch.float16)).requires_grad_()


def rows():
    return randn(32, 8, dtype=torch.float16).requires_grad_()


def matrix(*ones):
    return randn(8, 8, *ones, dtype=torch.float16).requires_grad_()


def state():
    return randn(8), randn(8).abs(), randn(8).requires_grad_(), randn(8).requires_grad_()


def branch(training):
    return normfuse.Branch(images(), matrix(1, 1), None, *state(), training)


NORMS = {
    "batch_norm": lambda mode: normfuse.batch_norm(images(), *state(), mode, residual=images(), activation="relu"),
    "batch_norm_max_pool": lambda mode: normfuse.batch_norm_max_pool(images(), *state(), mode, kernel_size=2),
    "group_norm": lambda mode: normfuse.group_norm(images(), 2, *state()[2:], activation="silu"),
    "instance_norm": lambda mode: normfuse.instance_norm(images(), *state(), mode),
    "batch_norm_finalize": lambda mode: normfuse.batch_norm_finalize(randn(8), randn(8), 4, *state(), mode).scale,
}
PRODUCTS = {
    "linear_batch_norm": lambda mode: normfuse.linear_batch_norm(rows(), matrix(), None, *state(), mode),
    "conv_batch_norm": lambda mode: normfuse.conv_batch_norm(*branch(mode)[:8], activation="relu"),
    "residual_unit": lambda mode: normfuse.residual_unit(branch(mode), branch(mode), activation="relu"),
}
ALONG_ROWS = {
    "layer_norm": lambda: normfuse.layer_norm(rows(), 8, *state()[2:], activation="gelu"),
    "rms_norm": lambda: normfuse.rms_norm(rows(), 8, state()[2]),
    "add_layer_norm": lambda: normfuse.add_layer_norm(rows(), rows(), 8, *state()[2:])[0],
    "add_rms_norm": lambda: normfuse.add_rms_norm(rows(), rows(), 8, state()[2])[0],
}
OTHERS = {
    "gate_blend_normalize": lambda: normfuse.gate_blend_normalize(rows(), rows(), rows()),
    "normalize": lambda: normfuse.normalize(rows()),
    "leaky_relu": lambda: normfuse.leaky_relu(rows()),
    "soft_margin_loss": lambda: normfuse.soft_margin_loss(rows(), rows()),
}


def test_every_public_operator_is_covered():
    others = {"nn", "fuse", "unfuse", "explain", "status", "verify", "disabled"}
    functions = {name for name in normfuse.__all__ if name.islower()} - others
    assert functions == {*NORMS, *PRODUCTS, *ALONG_ROWS, *OTHERS}


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("name", NORMS)
def test_a_norm_is_planned_once(work, name, training):
    assert_planned_once(work, lambda: NORMS[name](training))


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", PRODUCTS)
def test_a_product_is_planned_once(work, force_route, name, route, training):
    force_route(route)
    assert_planned_once(work, lambda: PRODUCTS[name](training))


@pytest.mark.parametrize("name", ALONG_ROWS)
def test_so_is_a_norm_along_rows(work, name):
    """Its inputs are checked again, since `normalized_shape` is compared with them before a plan is looked up."""
    assert_planned_once(work, ALONG_ROWS[name], checked_again=3 if name.startswith("add") else 1)


@pytest.mark.parametrize("name", OTHERS)
def test_a_small_operator_is_planned_once(work, name):
    assert_planned_once(work, OTHERS[name])


def excited(m, x):
    y = torch.relu(m.bn(m.conv(x)))
    return y * m.conv2(y.mean((2, 3), keepdim=True)).sigmoid()


WIRINGS = {
    "blocks": two_blocks,
    "unit": lambda m, x: torch.relu(m.bn(m.conv(x)) + m.bn2(m.conv2(x))),
    "pool": lambda m, x: nn.functional.max_pool2d(torch.relu(m.bn(x)), 2),
    "excited": excited,
}


@pytest.mark.parametrize(
    ("name", "route"),
    [*(("blocks", route) for route in ROUTES), ("unit", "gram"), *((n, "library") for n in WIRINGS if n != "blocks")],
)
def test_a_fused_model_is_planned_once(work, force_route, name, route):
    force_route(route)
    model = Model(WIRINGS[name])
    model.conv, model.conv2 = nn.Conv2d(8, 8, 1).half(), nn.Conv2d(8, 8, 1).half()
    model.bn, model.bn2 = nn.BatchNorm2d(8), nn.BatchNorm2d(8)
    normfuse.fuse(model.to(DEVICE, memory_format=torch.channels_last))
    assert_planned_once(work, lambda: model(images()))


def test_an_operator_under_torch_compile_is_planned_once(work):
    compiled = torch.compile(normfuse.batch_norm, backend="aot_eager", fullgraph=True, dynamic=False)
    assert_planned_once(work, lambda: compiled(images(), *state(), True))


def replayed(blocks, replays, training):
    """A model of this many blocks, and a function that makes a replayed call of it."""
    parts = [part for _ in range(blocks) for part in (nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.ReLU())]
    model, x = normfuse.fuse(nn.Sequential(*parts).to(DEVICE, torch.float64).train(training)), batch()

    def call():
        with torch.set_grad_enabled(training):
            return model(x)

    replays.clear()
    for _ in range(3):
        call().sum().backward() if training else call()
    assert len(replays) == 2
    return model, call


@pytest.fixture
def empty_graphs(work, monkeypatch):
    monkeypatch.setattr(replay_support.Tape, "replay", lambda tape: None)


def lines_of(call):
    """The lines of Python that it runs, by function."""
    lines, before = collections.Counter(), sys.gettrace()

    def count(frame, event, value):
        lines[frame.f_code.co_filename, frame.f_code.co_name.rstrip("0123456789")] += 1
        return count

    with without_collections():  # They would run finalizers.
        sys.settrace(count)
        try:
            call()
        finally:
            sys.settrace(before)
    return lines


@pytest.mark.parametrize("training", [True, False])
def test_a_replayed_call_runs_as_much_python_for_any_number_of_tensors(empty_graphs, replays, training):
    few, many = (lines_of(replayed(blocks, replays, training)[1]) for blocks in (5, 8))
    assert few == many


def test_a_replayed_call_reads_each_address_once(empty_graphs, replays, monkeypatch):
    model, call = replayed(5, replays, training=False)
    reads, data_ptr = collections.Counter(), torch.Tensor.data_ptr
    monkeypatch.setattr(torch.Tensor, "data_ptr", lambda tensor: reads.update([id(tensor)]) or data_ptr(tensor))
    call()
    assert len(replays) == 3
    assert {reads[id(tensor)] for tensor in model.state_dict(keep_vars=True).values() if tensor.dim()} == {1}


def test_a_module_with_no_hooks_has_one_guard_for_each_kind_of_hook(work, monkeypatch):
    names, guard_length = set(), GuardBuilder.SEQUENCE_LENGTH
    monkeypatch.setattr(GuardBuilder, "SEQUENCE_LENGTH", lambda *both: names.add(both[1].name) or guard_length(*both))
    normfuse.fuse(nn.Sequential(nn.BatchNorm2d(4), nn.ReLU()).to(DEVICE, torch.float64))(batch())
    kinds = {name.rpartition(".")[2] for name in names if "_hooks" in name}
    assert kinds == {"_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"}
