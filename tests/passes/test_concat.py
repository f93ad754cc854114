"""`fuse` lets the parts of a `cat` lie in its result from the start. Nothing of that may show."""

import os

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from layout_support import assert_nothing_shows, observe, pair
from support import DEVICE, channels_last, randn
from torch import nn
from torch.utils.checkpoint import checkpoint

from normfuse.graph.ir.fusion import fusions
from normfuse.graph.passes.layout import concat as concat_pass
from normfuse.ops.chain import dispatch
from normfuse.ops.chain.plan import Declined
from normfuse.ops.layout import concat

EXAMPLES = int(os.environ.get("NORMFUSE_LAYOUT_EXAMPLES", 20))
# In float64 cuDNN returns contiguous tensors, so on a GPU nothing would lie in place.
IN_PLACE, TOLERANCE = (torch.float32, 1e-3) if DEVICE == "cuda" else (torch.float64, 1e-8)


@pytest.fixture(autouse=True)
def any_size(monkeypatch):
    monkeypatch.setattr(concat_pass, "SMALLEST", 0)


@pytest.fixture
def copied(monkeypatch):
    """The channels of each part that was not in place."""
    widths, copy = [], concat.copy_into
    monkeypatch.setattr(concat, "copy_into", lambda target, part: widths.append(part.shape[1]) or copy(target, part))
    return widths


class Net(nn.Module):
    """It has a norm, and convolutions to 8 and 16 channels, for each width that `wiring` may reach."""

    def __init__(self, wiring, dims=2):
        super().__init__()
        conv, norm = getattr(nn, f"Conv{dims}d"), getattr(nn, f"BatchNorm{dims}d")
        self.wiring = wiring
        self.norms = nn.ModuleList(norm(width) for width in range(8, 65, 8))
        self.convs = nn.ModuleList(conv(width, 8, 3, padding=1) for width in range(8, 65, 8))
        self.widen = conv(8, 16, 1)

    def norm(self, x):
        return self.norms[x.shape[1] // 8 - 1](x)

    def conv(self, x):
        return self.convs[x.shape[1] // 8 - 1](x)

    def block(self, x):
        return F.silu(self.norm(self.conv(x)))

    def layer(self, x):
        return self.conv(F.relu(self.norm(x), inplace=True))

    def forward(self, x):
        return self.wiring(self, self.conv(x))


def listed(m, x):
    features = [x]
    for _ in range(3):
        features.append(m.layer(torch.cat(features, 1)))
    return m.layer(torch.cat(features, 1))


def growing(m, x, prepends=False):
    for _ in range(3):
        x = torch.cat([m.layer(x), x] if prepends else [x, m.layer(x)], 1)
    return m.layer(x)


def branches(m, x):
    return m.conv(torch.cat([m.block(x), m.norm(m.widen(x)).relu(), m.block(x * 2)], 1))


def partial(m, x):
    parts = list(F.silu(m.norm(m.widen(x))).chunk(2, 1))
    return m.conv(torch.cat([*parts, parts[1] + m.block(parts[1])], 1))


WIRINGS = {
    # The parts that are copied, the chains that relay, and those that are given moments.
    "listed": (listed, [8] * 4, 3, 3),
    "growing": (growing, [8] * 4, 2, 2),
    "prepending": (lambda m, x: growing(m, x, True), [8] * 4, 2, 0),
    "branches": (branches, [], 0, 0),
    "partial": (partial, [8], 0, 0),
}
each_wiring = pytest.mark.parametrize("wiring", [row[0] for row in WIRINGS.values()], ids=WIRINGS)
both_kinds = pytest.mark.parametrize("wiring", [listed, partial])


def images(dtype=torch.float64, count=2, sizes=(4, 6)):
    return randn(count, 8, *sizes, dtype=dtype)


def targets(traces):
    return [node.target for module in traces for node in module.graph.nodes]


@pytest.mark.parametrize(("wiring", "widths", "relays", "reusing"), WIRINGS.values(), ids=WIRINGS)
def test_only_parts_that_no_norm_wrote_are_copied_and_only_once(traces, copied, wiring, widths, relays, reusing):
    assert_nothing_shows(Net(wiring), images(IN_PLACE), TOLERANCE)
    chains = fusions(traces[0].graph)
    assert torch.cat not in targets(traces) and copied == 2 * widths
    assert sum(chain.spec.passes_input for chain in chains) == relays
    assert sum(chain.operands.moments is not None for chain in chains) == reusing


def test_a_relays_result_may_be_part_of_a_later_cat(traces):
    def wiring(m, x):
        inner = torch.cat([x, m.layer(x)], 1)
        skip = F.relu(m.norm(inner))
        y = m.layer(torch.cat([inner, m.conv(skip)], 1))
        return m.conv(torch.cat([skip, m.block(y), m.block(y * 2)], 1))

    assert_nothing_shows(Net(wiring), images(IN_PLACE), TOLERANCE)
    assert torch.cat not in targets(traces) and any(chain.spec.passes_input for chain in fusions(traces[0].graph))


@both_kinds
@pytest.mark.parametrize("form", ["3-D", "channels-last", "eval", "no kernels", "one image"])
def test_other_forms(traces, monkeypatch, wiring, form):
    model, x = Net(wiring, 3 if form == "3-D" else 2), images(IN_PLACE, 1 if form == "one image" else 2)
    if form == "3-D":
        x = images(IN_PLACE, sizes=(2, 3, 2))
    if form == "channels-last":
        model, x = model.to(memory_format=torch.channels_last), channels_last(x)
    if form == "no kernels":
        monkeypatch.setattr(dispatch.ChainOp, "decide", lambda *_: Declined("for this test"))
    assert_nothing_shows(model.train(form != "eval"), x, TOLERANCE)
    assert concat.join in targets(traces)


STEPS = {
    "layer": lambda m, x, y: m.layer(x),
    "block": lambda m, x, y: m.block(y),
    "append": lambda m, x, y: torch.cat([y, x], 1),
    "prepend": lambda m, x, y: torch.cat([x, y], -3),
    "dense": lambda m, x, y: torch.cat([x, m.layer(x)], 1),
    "branches": lambda m, x, y: torch.cat([m.block(x), m.block(y)], 1),
    "halves": lambda m, x, y: torch.cat([*m.norm(m.widen(m.conv(x))).split(8, 1), y], 1),
    "swapped": lambda m, x, y: torch.cat(m.norm(m.widen(m.conv(x))).chunk(2, 1)[::-1], 1),
    "norm": lambda m, x, y: m.norm(y),
    "residual": lambda m, x, y: F.silu(m.norm(x) + x),
    "overwrite": lambda m, x, y: y.mul_(0.5),
    "detach": lambda m, x, y: y.detach(),
    "slice": lambda m, x, y: y[:, :8],
}


def programmed(steps, outputs):
    def wiring(m, x):
        values = [x]
        for step, earlier in steps:
            values.append(step(m, values[-1], values[-1 - earlier % len(values)]))
        return m.layer(values[-1]), *(values[index % len(values)] for index in outputs)

    return Net(wiring)


STEP = st.tuples(st.sampled_from(list(STEPS.values())[:7]) | st.sampled_from(list(STEPS.values())), st.integers(0, 3))


@given(st.lists(STEP, min_size=2, max_size=6), st.lists(st.integers(1, 7), max_size=1))
@settings(max_examples=EXAMPLES, derandomize=EXAMPLES < 100)
def test_nothing_shows_in_a_random_module(steps, outputs):
    x = images(sizes=(2, 3))
    try:
        observe(programmed(steps, outputs).to(x), x)
    except (RuntimeError, IndexError):  # It overwrites what backward needs, or grows too wide.
        assume(False)
    assert_nothing_shows(programmed(steps, outputs), x)


@pytest.mark.parametrize("ending", [lambda m, y: m.conv(y.mul_(2)), lambda m, y: y], ids=["overwritten", "returned"])
def test_a_result_that_may_be_overwritten_shares_no_memory_with_what_backward_reads(ending):
    def wiring(m, x):
        for _ in range(3):
            x = torch.cat([x, m.layer(x)], 1)
        return ending(m, x)

    x, found = channels_last(images()), []
    for model in pair(Net(wiring).to(memory_format=torch.channels_last), x.dtype):
        model(x).add_(1).square().sum().backward()
        found.append([parameter.grad for parameter in model.parameters()])
    torch.testing.assert_close(*found)


def test_a_part_that_changes_between_two_cats_is_read_again():
    def wiring(m, x):
        y = m.layer(torch.cat([x], 1))
        return m.layer(torch.cat([x.mul_(2), y], 1))

    assert_nothing_shows(Net(wiring), images())


def test_parts_that_do_not_match_raise_pytorchs_error():
    memory = concat.allocate(x := channels_last(images()), 16, x.dtype)
    with pytest.raises(RuntimeError, match="Sizes of tensors must match"):
        concat.join(memory, (8, 8), (False, False), x, x[:, :, :1])


def test_a_result_that_also_goes_to_a_cat_is_a_fork(traces):
    def wiring(m, x):
        y = m.block(x)
        return m.conv(torch.cat([y, m.conv(y)], 1))

    assert_nothing_shows(Net(wiring), images())
    assert [chain.spec.fork for chain in fusions(traces[0].graph)] == [True]


@both_kinds
def test_second_derivatives_and_repeated_backward(wiring):
    x, found = images().requires_grad_(), []
    for model in pair(Net(wiring), x.dtype):
        loss = model(x).square().sum()
        loss.backward(retain_graph=True)
        [slope] = torch.autograd.grad(loss, x, create_graph=True)
        slope.square().sum().backward()
        found.append([parameter.grad for parameter in model.parameters()])
    torch.testing.assert_close(*found, rtol=1e-6, atol=1e-6)


@both_kinds
@pytest.mark.parametrize("around", ["checkpoint", "offloading"])
def test_saved_tensors_may_be_recomputed_or_moved(wiring, around):
    x, found = images(), []
    for model in pair(Net(wiring), x.dtype):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().clone().contiguous(), lambda t: t):
            out = checkpoint(model, x, use_reentrant=False) if around == "checkpoint" else model(x)
        out.square().sum().backward()
        found.append([parameter.grad for parameter in model.parameters()])
    torch.testing.assert_close(*found)


@both_kinds
def test_changing_sizes_and_inference(traces, wiring):
    fused, stock = pair(Net(wiring), torch.float64)
    for count, sizes in ((2, (4, 6)), (3, (5, 3)), (4, (2, 7))):
        x = images(count=count, sizes=sizes)
        torch.testing.assert_close(observe(fused, x)[0], observe(stock, x)[0])
    with torch.inference_mode():
        torch.testing.assert_close(fused.eval()(x), stock.eval()(x))
    assert torch.cat not in targets(traces)


@both_kinds
def test_it_is_replayed(replays, wiring):
    fused, stock = pair(Net(wiring), IN_PLACE)
    for _ in range(6):
        x = images(IN_PLACE)
        torch.testing.assert_close(observe(fused, x)[0], observe(stock, x)[0], rtol=TOLERANCE, atol=TOLERANCE)
    assert replays


@each_wiring
@pytest.mark.newest_only
def test_under_autocast_errors_are_no_larger_than_eagers(traces, wiring):
    (fused, stock), x = pair(Net(wiring), torch.float32), images(torch.float32, 16)
    half = torch.bfloat16 if DEVICE == "cuda" else torch.float16
    exact, found = pair(Net(wiring), torch.float32)[1], []
    exact.load_state_dict(stock.state_dict())
    for model, enabled in ((fused, True), (stock, True), (exact, False)):
        with torch.autocast(DEVICE, half, enabled):
            out = model(x)
        out.float().square().sum().backward()
        found.append(torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None]))
    assert (found[0] - found[2]).norm() <= 2 * (found[1] - found[2]).norm() and concat.join in targets(traces)
