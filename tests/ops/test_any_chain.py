"""Whatever a chain's spec holds, the dispatcher computes all of it: in a route that lists it, or stage by stage."""

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from support import DEVICE, channels_last, randn

from normfuse.ops.chain import dispatch, reference
from normfuse.ops.chain.norms import NORMS, Norm
from normfuse.ops.chain.operands import BUFFERS, Gradients, Operands
from normfuse.ops.chain.plan import Declined
from normfuse.ops.chain.residual_unit import unit_reference
from normfuse.ops.chain.spec import GLOBAL_POOL, ChainSpec, Conv, Pool
from normfuse.ops.routes.table import ROUTES

SHAPE = (3, 8, 4, 4)
FIELDS = {
    "conv": [Conv("conv"), Conv("conv", padding=1, groups=8), Conv("conv", padding=1)],
    "activation": ["relu", "silu", "prelu"],
    "pool": [Pool(2), GLOBAL_POOL],
    "pre_activation": [("leaky_relu", 0.2)],
    "dtype": ["float32"],
    "fork_dtype": ["float32"],
    "stream": ["left", "right"],
    **{name: [True] for name, default in ChainSpec._field_defaults.items() if default is False},
}
ONLY_ALONG_ROWS = {"stream", "returns_sum", "branch_scale", "branch_drop", "held_bias"}
ALONG_ROWS = ONLY_ALONG_ROWS | {
    "activation",
    "dtype",
    "fork",
    "fork_dtype",
    "modulated",
    "passes_input",
    "replaces_eager",
}
NEEDS = {"fork_dtype": "fork", "embedding": "input_bias", "returns_sum": "stream"}


@st.composite
def specs(draw, kinds=("batch", *NORMS)):
    kind = draw(st.sampled_from(kinds))
    is_trailing = NORMS[kind].is_trailing
    training = kind == "group" or is_trailing or (kind not in ("frozen_batch", "identity") and draw(st.booleans()))
    cumulative = kind == "batch" and training and draw(st.booleans())
    names = draw(
        st.sets(st.sampled_from(sorted(ALONG_ROWS if is_trailing else FIELDS.keys() - ONLY_ALONG_ROWS)), max_size=5)
    )
    names |= {other for name, other in NEEDS.items() if name in names}
    fields = {name: draw(st.sampled_from(FIELDS[name])) for name in sorted(names)}
    assume(not is_trailing or fields.get("activation") != "prelu")
    return ChainSpec(Norm(kind, training, cumulative, groups=2 * (kind == "group")), **fields)


def values(*shape):
    return randn(*shape, dtype=torch.float32)


def operands_along_rows(spec):
    (count, *_, width), made = SHAPE, {"x": values(*SHAPE)}
    if spec.modulated or spec.norm.kind != "no":
        made |= {name: values(*[count] * spec.modulated, width) for name in ("weight", "bias")}
    made |= {name: values(width) for name in ("branch_scale", "held_bias") if getattr(spec, name)}
    made |= {"stream": values(*SHAPE)} if spec.stream else {}
    made = {name: value.requires_grad_() for name, value in made.items()}
    return Operands(**made, drop_scale=values(count) if spec.branch_drop else None, eps=1e-3)


def operands(spec):
    if spec.norm.row.is_trailing:
        return operands_along_rows(spec)
    rows = SHAPE[:2] if spec.modulated else SHAPE[1:2]
    made = {"x": channels_last(values(*SHAPE)), "weight": values(*rows), "bias": values(*rows)}
    if spec.conv:
        side = 1 + 2 * spec.conv.padding
        made |= {"conv_weight": values(8, 8 // spec.conv.groups, side, side), "conv_bias": values(8)}
    made |= {"input_bias": values(*SHAPE[1 - spec.embedding : 2])} if spec.input_bias else {}
    made |= {"residual": channels_last(values(*SHAPE))} if spec.residual and not spec.shortcut else {}
    made |= {"branch_scale": values(*SHAPE[:2])} if spec.gated else {}
    made |= {"slopes": values(8)} if spec.activation == "prelu" else {}
    frozen = ("weight", "bias") if spec.norm.row.is_frozen else ()
    made = {name: value.requires_grad_(name not in frozen) for name, value in made.items()}
    made |= {"drop_scale": values(3)} if spec.drop_path else {}
    if spec.norm.kind not in ("group", "identity"):
        made |= {"running_mean": values(8), "running_var": values(8).abs() + 1}
    made |= {"counter": torch.ones((), dtype=torch.int64, device=DEVICE)} if spec.norm.cumulative else {}
    return Operands(**made, momentum=0.3, eps=1e-3, slope=0.1)


def results(function, spec):
    """The outputs, gradients and buffers."""
    torch.manual_seed(0)
    branches = [operands(one) for one in (spec, spec.shortcut) if one]
    outputs = function(spec, *branches)
    outputs = [out for out in (outputs if isinstance(outputs, tuple) else [outputs]) if out.dim() == len(SHAPE)]
    given = [getattr(t, name) for t in branches for name in (*Gradients._fields, *BUFFERS)]
    leaves = [value for value in given if value is not None and value.requires_grad]
    incoming = [randn(*out.shape, dtype=out.dtype) for out in outputs]
    grads = torch.autograd.grad(outputs, leaves, incoming) if torch.is_grad_enabled() else ()
    return outputs, grads, [value for value in given if value is not None]


def plainly(spec, t, *side):
    return unit_reference(spec, t, *side) if side else reference.forward(spec, t).outputs(spec)


def compare(spec, launches):
    launches.clear()
    torch.testing.assert_close(results(dispatch.run, spec), results(plainly, spec), rtol=1e-3, atol=1e-3)
    assert launches or spec.modulated or not spec.norm.normalizes


@settings(max_examples=200)
@given(specs())
def test_the_dispatcher_equals_the_reference_and_says_why_it_declines(launches, spec):
    compare(spec, launches)
    op = dispatch.chain_op(spec)
    decision = op.decide(operands(spec))
    assert not isinstance(decision, Declined) or decision.reason or op.stage.is_free
    assert isinstance(decision, Declined) or dispatch.why_not(spec) is None


@given(specs(["batch", "frozen_batch", "instance", "identity"]))
def test_so_does_a_chain_without_gradients(launches, spec):
    with torch.no_grad():
        compare(spec._replace(norm=spec.norm._replace(training=False, cumulative=False)), launches)


IN_UNITS = specs(["batch", *(kind for kind, row in NORMS.items() if not row.is_trailing)])


@settings(max_examples=20)
@given(IN_UNITS, IN_UNITS)
def test_so_does_a_residual_unit(launches, main, side):
    activation = None if main.activation == "prelu" else main.activation
    side = ChainSpec(side.norm, side.conv, input_bias=side.input_bias, pre_activation=side.pre_activation)
    compare(ChainSpec(main.norm, main.conv, True, activation, shortcut=side, drop_path=main.drop_path), launches)


@pytest.mark.parametrize("route", ROUTES, ids=lambda route: route.__name__)
def test_a_route_lists_only_words_that_mean_something(route):
    words = {*ChainSpec._fields, *Norm._fields, *NORMS, "eval", "by_sample", "trailing", "prelu", "global"}
    words |= {"deferred", "adds_deferred", "destination", "sliced"}
    assert {word for takes in route.takes for word in " ".join(takes).split()} <= words


def test_a_new_field_of_the_spec_is_drawn():
    assert set(ChainSpec._fields) - FIELDS.keys() == {"norm", "shortcut", "role"}
