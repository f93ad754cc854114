"""Layer norm, RMS norm and the other chains along rows: the kernels, the public functions and the modules."""

import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from support import DEVICE, DTYPES, arranged, arrangements, assert_accurate, assert_values, randn, tensor
from torch import nn

import normfuse
from normfuse.ops import activations
from normfuse.ops.chain import dispatch
from normfuse.ops.chain.norms import Norm
from normfuse.ops.chain.operands import Operands
from normfuse.ops.chain.spec import ChainSpec
from normfuse.ops.routes.rows import tuning
from normfuse.runtime import backend

EPS, SLOPE = 1e-4, 0.2
KINDS = pytest.mark.parametrize("kind", ["layer", "rms"])


def chain(kind, float32_out=False, rounded=None, **others):
    return ChainSpec(Norm(kind, True, float32_out=float32_out, rounded=rounded), **others)


def formula(spec, t):
    """Written out, with a cast wherever a model's own operators would round."""

    def spread(values):
        return values if values.dim() == 1 else values[(slice(None), *[None] * (t.x.dim() - 2))]

    def cast(value, name):
        return value.to(getattr(torch, name)) if name and t.x.dtype != torch.float64 else value

    total = t.x + (t.held_bias - t.held_bias.detach()).to(t.x.dtype) if spec.held_bias else t.x
    total = total * spread(t.branch_scale) if spec.branch_scale else total
    total = total * spread(t.drop_scale[:, None]) if spec.branch_drop else total
    total = total + t.stream if spec.stream else total
    y = total.to(torch.promote_types(total.dtype, torch.float32))
    y = y - y.mean(-1, keepdim=True) if spec.norm.kind == "layer" else y
    y = y if spec.norm.kind == "no" else y * (y.square().mean(-1, keepdim=True) + EPS).rsqrt()
    y = cast(y, spec.norm.rounded).to(y.dtype)
    y = y if t.weight is None else y * spread(t.weight)
    y = y if t.bias is None else y + spread(t.bias)
    y = activations.reference(y if spec.norm.float32_out else y.to(total.dtype), spec.activation, SLOPE)
    results = [cast(y, spec.dtype), *[cast(y, spec.fork_dtype or spec.dtype)] * spec.fork]
    return results + [total] * spec.returns_sum + [t.x] * spec.passes_input


def compare(spec, x, launches, *, affine=("weight", "bias"), frozen=(), seconds=False, used=(0, 1), **given):
    width, wide = x.shape[-1], torch.promote_types(x.dtype, torch.float32)
    rows = (len(x), width) if spec.modulated else (width,)
    made = {name: 1 + randn(*rows, dtype=wide) for name in affine if spec.norm.kind != "no"}
    made |= {"stream": randn(*x.shape, dtype=x.dtype)} if spec.stream else {}
    made |= {"branch_scale": randn(width, dtype=x.dtype)} if spec.branch_scale else {}
    made |= {"held_bias": randn(width, dtype=wide)} if spec.held_bias else {}
    made |= (
        {"drop_scale": (torch.arange(len(x), device=DEVICE) % 3 != 1).to(x.dtype) * 1.25} if spec.branch_drop else {}
    )
    tensors = made | given | {"x": x}
    wanted = [name for name in tensors if name not in (*frozen, "drop_scale")]

    def operands(convert):
        copies = {name: convert(value).detach().requires_grad_(name in wanted) for name, value in tensors.items()}
        return Operands(**copies, eps=EPS, slope=SLOPE)

    def fused(spec, t):
        out = dispatch.run(spec, t)
        return list(out[:2]) if isinstance(out, tuple) else [out]

    grads = [(randn(*x.shape) + 0.25).to(out.dtype) for out in formula(spec, operands(lambda v: v))]

    def run(function, convert=lambda v: v):
        t = operands(convert)
        outputs, leaves = function(spec, t), [getattr(t, name) for name in wanted]
        places = [place for place in used if place < len(outputs) and outputs[place].requires_grad]
        roots, incoming = [outputs[place] for place in places], [convert(grads[place]) for place in places]
        found = torch.autograd.grad(roots, leaves, incoming, create_graph=seconds, allow_unused=True)
        results = {f"d{name}": one for name, one in zip(wanted, found, strict=True) if one is not None}
        if seconds:
            penalty = sum(one.square().sum() for one in results.values())
            again = torch.autograd.grad(penalty, leaves, materialize_grads=True)
            results |= dict(zip([f"dd{name}" for name in wanted], again, strict=True))
        results |= {f"out{place}": out for place, out in enumerate(outputs)}
        return {name: value.detach() for name, value in results.items()}

    before = [value.clone() for value in (*tensors.values(), *grads)]
    assert not isinstance(dispatch.chain_op(spec).decide(operands(lambda v: v)), dispatch.Declined)
    launches.clear()
    ours = run(fused)
    assert len(launches) >= 1 + (not seconds and 0 in used)
    if x.is_cuda and not seconds:  # The second call takes the direct launcher.
        assert all(torch.equal(again, ours[name]) for name, again in run(fused).items())
    assert all(map(torch.equal, (*tensors.values(), *grads), before))
    pytorch, exact = run(formula), run(formula, torch.Tensor.double)
    assert ours.keys() == exact.keys()
    # The terms of a narrow row's gradient cancel, and its inverse deviation may be large.
    terms = (x.numel() / width) ** 0.5 * (EPS**-0.5 if width < 8 else 1)
    for name, value in ours.items():
        scale = terms if value.shape != x.shape or (width < 8 and name[0] == "d") else 1
        assert_accurate(name, value, pytorch[name], exact[name], scale)


@KINDS
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(70, 1), (3, 5, 3), (150, 48), (5, 1000)], ids=str)
def test_any_width_is_accurate(kind, dtype, shape, launches):
    compare(chain(kind), 3 + randn(*shape, dtype=dtype), launches)


@KINDS
@pytest.mark.parametrize("width", [8192, 8200, 65537])
def test_wide_rows(kind, width, launches):
    x = 5 + randn(3, width) * torch.linspace(0.1, 3, width, device=DEVICE)
    compare(chain(kind, stream="right", returns_sum=True, activation="silu"), x, launches)
    assert any(
        launch.kernel.__name__ == "rows_forward_kernel" and launch.argument("PHASE") == "reduce" for launch in launches
    ) == (width > tuning.WIDEST_WHOLE)


BLOCK = {"stream": "left", "held_bias": True}
SPECS = {
    "before the next block": chain("layer", **BLOCK, returns_sum=True, dtype="bfloat16"),
    "after the sum": chain("layer", **BLOCK, fork=True, fork_dtype="bfloat16"),
    "with layer scale and drop-path": chain("layer", **BLOCK, returns_sum=True, branch_scale=True, branch_drop=True),
    "the same with no sum": chain("rms", **BLOCK, branch_scale=True, branch_drop=True, activation="gelu"),
    "modulated": chain("layer", True, **BLOCK, returns_sum=True, modulated=True, dtype="bfloat16"),
    "rounded": chain("rms", rounded="bfloat16", passes_input=True),
    "bias and gelu": chain("no", held_bias=True, activation="gelu"),
    "only a sum": chain("no", **BLOCK),
    "a scaled sum": chain("no", **BLOCK, branch_scale=True, fork=True, fork_dtype="bfloat16"),
}


@pytest.mark.parametrize("stream", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", SPECS)
def test_what_fuse_takes_in(name, stream, launches):
    spec, x = SPECS[name], randn(4, 37, 96, dtype=torch.bfloat16)
    given = {"stream": randn(*x.shape, dtype=stream)} if spec.stream else {}
    given |= {"branch_scale": randn(4, 96, dtype=x.dtype)} if spec.branch_scale and stream == x.dtype else {}
    compare(spec, x, launches, **given)


@pytest.mark.parametrize("name", SPECS)
def test_second_derivatives(name, launches):
    spec = SPECS[name]._replace(dtype=None, fork_dtype=None, norm=Norm(SPECS[name].norm.kind, True))
    affine = ("weight", "bias")[spec.norm.kind == "no" :]
    if spec.norm.kind != "no" or spec.activation or spec.branch_scale:
        compare(spec, randn(3, 2, 12, dtype=torch.float64), launches, affine=affine, seconds=True)
    else:  # Its gradients do not depend on its inputs.
        compare(spec, randn(3, 2, 12, dtype=torch.float64), launches, used=[0])


@pytest.mark.parametrize("used", [[0], [1]], ids=str)
@pytest.mark.parametrize("name", ["before the next block", "with layer scale and drop-path"])
def test_a_result_with_no_gradient_sends_none(name, used, launches):
    compare(SPECS[name], randn(3, 5, 16), launches, used=used)


@pytest.mark.parametrize("name", [name for name, row in activations.ACTIVATIONS.items()])
def test_every_activation(name, launches):
    compare(chain("layer", activation=name), randn(9, 40, dtype=torch.float64), launches)


def test_half_precision_gelu_is_as_close_as_pytorchs_for_every_value(launches):
    x = torch.arange(1 << 16, device=DEVICE).to(torch.int16).view(torch.float16).view(256, 256).requires_grad_()
    exact = x.detach().double().requires_grad_()
    found = [dispatch.run(chain("no", activation="gelu"), Operands(x)), F.gelu(exact)]
    found += [torch.autograd.grad(y.sum(), leaf)[0] for y, leaf in zip(found, (x, exact), strict=True)]
    finite = x.isfinite()
    for ours, wanted in (found[:2], found[2:]):
        torch.testing.assert_close(ours.double()[finite], wanted[finite], rtol=2**-10, atol=1e-6)
    assert launches and found[0][x.isnan()].isnan().all() and (found[0][x == torch.inf] == torch.inf).all()


@settings(max_examples=40)
@given(st.data())
def test_any_shape_strides_and_dtype(launches, data):
    shape = data.draw(st.lists(st.integers(1, 9), max_size=2)) + data.draw(
        st.lists(st.integers(8, 300), min_size=1, max_size=1)
    )
    x = arranged(randn(*shape, dtype=data.draw(st.sampled_from(DTYPES))), *data.draw(arrangements(len(shape))))
    affine = data.draw(st.sampled_from([(), ("weight",), ("bias",), ("weight", "bias")]))
    frozen = data.draw(st.sampled_from([(), ("x",), affine])) if affine else ()
    compare(chain(data.draw(st.sampled_from(["layer", "rms"]))), x, launches, affine=affine, frozen=frozen)


@pytest.mark.usefixtures("either_backend")
class TestValues:
    def test_a_large_mean(self):
        assert_values(normfuse.layer_norm(tensor([[9999, 10001]]), 2), [-1, 1], atol=1e-3)

    def test_squares_that_overflow_half_precision(self):
        assert_values(normfuse.rms_norm(tensor([[6e4, 6e4]], torch.float16), 2), [1, 1])

    @pytest.mark.parametrize("width", [1, 7, 768, 10000])
    @pytest.mark.parametrize("value", [0, 12345.678])
    def test_a_constant_row(self, width, value):
        if value and backend.backend() == "torch" and DEVICE == "cuda":
            pytest.skip("PyTorch's own kernel leaves its mean's rounding error, which this eps makes as large as 2")
        x = torch.full((2, width), value, device=DEVICE, dtype=torch.float32, requires_grad=True)
        y = normfuse.layer_norm(x, width, eps=1e-12)
        assert y.abs().max() < 1e-3 and torch.autograd.grad(y, x, torch.randn_like(y))[0].isfinite().all()

    @pytest.mark.parametrize("dtype", DTYPES, ids=str)
    def test_the_default_eps_is_pytorchs(self, dtype):
        x = torch.full((1, 4), 1e-8 if dtype == torch.float64 else 1e-3, dtype=dtype, device=DEVICE)
        torch.testing.assert_close(normfuse.rms_norm(x, 4), F.rms_norm(x, (4,)))

    @pytest.mark.parametrize("bad", [torch.nan, torch.inf])
    @pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
    def test_a_value_that_is_not_finite_stays_in_its_row(self, name, bad):
        x = randn(5, 12)
        x[2, 3] = bad
        ours, theirs = (getattr(space, name)(x, (12,)) for space in (normfuse, F))
        torch.testing.assert_close(ours, theirs, equal_nan=True)

    @pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
    def test_several_dimensions_of_a_transposed_input(self, name):
        x, weight = randn(4, 3, 5, 2).transpose(0, 2), randn(4, 2)
        ours, theirs = (getattr(space, name)(x, (4, 2), weight) for space in (normfuse, F))
        torch.testing.assert_close(ours, theirs)

    @pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
    @pytest.mark.parametrize(
        "residual",
        [
            lambda: randn(2, 3, 8),
            lambda: randn(8),
            lambda: randn(4, 2, 3, 8),
            lambda: randn(8, 3, 2).permute(2, 1, 0),
            lambda: torch.ones(2, 3, 8, dtype=torch.int64, device=DEVICE),
            lambda: randn(2, 3, 8, dtype=torch.float16),
        ],
    )
    def test_the_residual_broadcasts_and_promotes(self, name, residual):
        x, residual = randn(2, 3, 8, dtype=torch.bfloat16), residual()
        y, total = getattr(normfuse, f"add_{name}")(x, residual, 8)
        torch.testing.assert_close(total, x + residual, rtol=0, atol=0, check_stride=True)
        torch.testing.assert_close(y, getattr(F, name)(x + residual, (8,)))

    @pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
    @pytest.mark.filterwarnings("ignore:Mismatch dtype")
    def test_autocast_gives_eagers_dtypes_and_never_rounds_the_stream(self, name, dtype):
        x, stream, weight = randn(4, 8, dtype=torch.bfloat16), randn(4, 8, dtype=dtype), randn(8)
        with torch.autocast(DEVICE, torch.bfloat16):
            y, total = getattr(normfuse, f"add_{name}")(x, stream, 8, weight)
            torch.testing.assert_close(y, getattr(F, name)(x + stream, (8,), weight))
        assert torch.equal(total, x + stream)


@pytest.mark.parametrize("shape", [(0, 4), (3, 0)], ids=str)
@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
def test_an_empty_input(name, shape):
    assert getattr(normfuse, name)(randn(*shape), shape[1]).shape == shape


def test_a_sum_of_constants_needs_no_gradient():
    y, total = normfuse.add_layer_norm(randn(2, 4), randn(2, 4), 4, randn(4).requires_grad_())
    assert y.requires_grad and not total.requires_grad


def test_the_terms_may_be_overwritten_before_backward_as_in_eager():
    leaf, found = randn(3, 8).requires_grad_(), []
    for function in (normfuse.add_layer_norm, lambda a, b, shape: [F.layer_norm(a + b, shape)]):
        a, b = leaf * 1, leaf * 2
        y = function(a, b, (8,))[0]
        a.zero_(), b.zero_()
        found.append(torch.autograd.grad(y.sin().sum(), leaf))
    torch.testing.assert_close(*found)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: normfuse.layer_norm(randn(2, 4), 3), RuntimeError, "normalized_shape"),
        (lambda: normfuse.layer_norm(randn(2, 4), ()), RuntimeError, "normalized_shape"),
        (lambda: normfuse.layer_norm(randn(4), (1, 4)), RuntimeError, "normalized_shape"),
        (lambda: normfuse.layer_norm(randn(2, 4), 4.0), TypeError, "normalized_shape"),
        (lambda: normfuse.layer_norm(randn(2, 4), 4, randn(2, 4)), RuntimeError, "weight has shape"),
        (lambda: normfuse.layer_norm(randn(2, 4), 4, None, randn(4).double()), RuntimeError, "bias has dtype"),
        (lambda: normfuse.layer_norm(randn(2, 4), 4, eps=None), TypeError, "eps"),
        (lambda: normfuse.rms_norm(randn(2, 4).long(), 4), RuntimeError, "input has dtype"),
        (lambda: normfuse.rms_norm(randn(2, 4), 4, activation="swish"), ValueError, "activation"),
        (lambda: normfuse.add_rms_norm(randn(2, 4), None, 4), TypeError, "residual"),
        (lambda: normfuse.add_rms_norm(randn(2, 4), randn(3, 4), 4), RuntimeError, "broadcast"),
        (lambda: normfuse.nn.LayerNormAct(nn.RMSNorm(4)), TypeError, "LayerNorm"),
        (lambda: normfuse.nn.RMSNormAct(nn.LayerNorm(4)), TypeError, "RMSNorm"),
    ],
)
def test_bad_arguments_are_named(call, error, words):
    with pytest.raises(error, match=words):
        call()


@pytest.mark.parametrize(
    ("kind", "norm"), [(normfuse.nn.LayerNormAct, nn.LayerNorm), (normfuse.nn.RMSNormAct, nn.RMSNorm)]
)
def test_the_modules_follow_their_norm_and_its_hooks(kind, norm, launches):
    module, x = kind(norm((3, 4), eps=0.1), "leaky_relu", negative_slope=0.3).to(DEVICE), randn(2, 3, 4)
    nn.init.normal_(module.norm.weight)
    stock = copy.deepcopy(module.norm)
    torch.testing.assert_close(module(x), F.leaky_relu(stock(x), 0.3))
    assert launches
    module.norm.register_forward_hook(lambda *given: -given[2])
    torch.testing.assert_close(module(x), F.leaky_relu(-stock(x), 0.3))


@pytest.mark.parametrize("dynamic", [False, True])
def test_under_torch_compile(dynamic, launches):
    def block(space, x, stream, weight):
        y, total = (
            normfuse.add_layer_norm(x, stream, 8, weight)
            if space is normfuse
            else (F.layer_norm(x + stream, (8,), weight), x + stream)
        )
        return space.rms_norm(y * total, (8,), weight)

    leaves = [randn(*shape, dtype=torch.float64).requires_grad_() for shape in ((3, 5, 8), (3, 5, 8), (8,))]
    compiled, grad = torch.compile(block, backend="aot_eager", fullgraph=True, dynamic=dynamic), randn(3, 5, 8).double()
    found = [compiled(normfuse, *leaves), block(F, *leaves)]
    torch.testing.assert_close(*[(y, torch.autograd.grad(y, leaves, grad)) for y in found])
    assert len(launches) == 6


@pytest.mark.large
def test_more_than_two_billion_elements():
    x = torch.randn(2**21 + 3, 1024, dtype=torch.bfloat16, device=DEVICE).requires_grad_()
    y = normfuse.layer_norm(x, 1024)
    [dx] = torch.autograd.grad(y, x, x.detach().sin())
    last = x.detach()[-4:].float().requires_grad_()
    expected = F.layer_norm(last, (1024,))
    torch.testing.assert_close(y[-4:], expected.bfloat16())
    torch.testing.assert_close(
        dx[-4:].float(), torch.autograd.grad(expected, last, x.detach()[-4:].sin().float())[0], rtol=0.02, atol=0.01
    )


@pytest.mark.parametrize("shape", [(6,), (4, 6)], ids=str)
def test_rms_norm_keeps_channels_last_as_pytorchs_does(shape, launches):
    x = randn(2, 3, 4, 6).contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(normfuse.rms_norm(x, shape), F.rms_norm(x, shape), check_stride=True)
    assert launches
