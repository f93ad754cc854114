import dataclasses
import functools
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support import DEVICE, DTYPES, arranged, arrangements, assert_values, compare_function, randn, run_python, tensor

import normfuse
from normfuse import gate_blend_normalize, normalize
from normfuse.ops.small.normalize import tuning
from normfuse.runtime import profiles
from normfuse.runtime.plans import clear_plans

both = pytest.mark.usefixtures("either_backend")


def reference(a, b, gate, dim=-1, eps=1e-3, eps_mode="add"):
    v = gate * a + (1 - gate) * b
    return F.normalize(v, 2, dim, eps) if eps_mode == "clamp" else v / torch.sqrt((v * v).sum(dim, keepdim=True) + eps)


def compare(inputs, launches, dim=-1, eps_mode="add", **options):
    a, b, gate = (t.detach().double() for t in inputs)
    v = gate * a + (1 - gate) * b
    # A gradient is a difference of terms of about this size, and for a broadcast input a sum of such.
    term = v.norm(dim=dim).clamp_min(1e-3).min().reciprocal().item()
    scales = {index: term * (v.numel() / t.numel()) ** 0.5 for index, t in enumerate(inputs)}
    module = normfuse.nn.GateBlendNormalize(dim, 1e-3, eps_mode=eps_mode)
    compare_function(
        module, functools.partial(reference, dim=dim, eps_mode=eps_mode), inputs, launches, scales=scales, **options
    )


def operands(shape, gate_shape=None, dtype=torch.float32):
    gate = randn(*(shape if gate_shape is None else gate_shape), dtype=dtype).sigmoid()
    return [t.requires_grad_() for t in (randn(*shape, dtype=dtype), randn(*shape, dtype=dtype), gate)]


def make_waits_time_out(monkeypatch):
    """The interpreter runs one program at a time, so there a row's first programs time out however long they wait."""
    ordered = dataclasses.replace(profiles.interpreter_profile("nvidia"), ordered_dispatch=True, cores=6)
    monkeypatch.setattr(profiles, "interpreter_profile", lambda _: ordered)
    monkeypatch.setattr(tuning, "MAX_POLLS", 2 if DEVICE == "cpu" else 0)
    clear_plans()


@pytest.mark.parametrize("route", ["whole", "two launches", "timed out", pytest.param("shared", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("shape", "dim"), [((19, 72), 1), ((19, 77), 1), ((3, 70, 6), 1)], ids=["rows", "ragged", "columns"]
)
@pytest.mark.parametrize("gate", ["full", "row", "column", "scalar"])
def test_every_route_layout_and_gate_agrees_with_float64(monkeypatch, fresh_plans, launches, route, shape, dim, gate):
    monkeypatch.setattr(
        tuning, "choose_tiles", lambda *_: tuning.Tiles(4, 128 if route == "whole" else 32, 2, programs_per_core=1)
    )
    monkeypatch.setattr(tuning, "MAX_SHARED_CHUNKS", 64 * (route != "two launches"))
    if route == "timed out":
        make_waits_time_out(monkeypatch)
    gate_shape = [
        size if gate == "full" or gate == ("column" if d == dim else "row") else 1 for d, size in enumerate(shape)
    ]
    compare(operands(shape, gate_shape), launches, dim)
    routes = {launch.argument("WALK").route for launch in launches}
    assert routes == {"whole": {"whole"}, "two launches": {"reduce", "apply"}}.get(route, {"shared", "repair"})


@pytest.mark.skipif(DEVICE != "cpu", reason="counts the interpreter's loads")
def test_after_one_timeout_the_other_programs_wait_less(monkeypatch, fresh_plans):
    from triton.runtime.interpreter import interpreter_builder

    make_waits_time_out(monkeypatch)
    monkeypatch.setattr(tuning, "MAX_POLLS", 200)
    monkeypatch.setattr(tuning, "choose_tiles", lambda *_: tuning.Tiles(1, 32, 1))
    polls, load = [], interpreter_builder.create_masked_load

    def counting(pointers, *args):  # The last argument says whether the load is volatile.
        polls.append(args[-1] and pointers.data.size > 1)
        return load(pointers, *args)

    monkeypatch.setattr(interpreter_builder, "create_masked_load", counting)
    x = randn(3, 64)
    torch.testing.assert_close(normalize(x), F.normalize(x))
    assert 200 < sum(polls) < 300


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("length", [1, 3, 33, 1000, 4097, 20001])
def test_row_lengths_and_dtypes(launches, dtype, length):
    compare(operands((5, length), dtype=dtype), launches, eps_mode="clamp" if length % 2 else "add")


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("shape", "dim"), [((9, 35), 1), ((2, 130, 8), 1), ((40, 3), 0), ((2, 9000), -1)], ids=str)
def test_normalize_agrees_with_float64(launches, dtype, shape, dim):
    x = randn(*shape, dtype=dtype).requires_grad_()
    compare_function(normfuse.nn.Normalize(dim=dim), functools.partial(F.normalize, dim=dim), [x], launches)


@pytest.mark.parametrize("dtype", DTYPES[:3], ids=str)
@given(data=st.data(), shape=st.lists(st.sampled_from([2, 3, 8, 21]), min_size=1, max_size=3))
def test_any_broadcast_strides_and_dim(launches, dtype, data, shape):
    torch.manual_seed(0)
    inputs = []
    for _ in range(3):
        own = [data.draw(st.sampled_from([size, size, 1])) for size in shape][data.draw(st.sampled_from([0, 0, 1])) :]
        value = arranged(randn(*own, dtype=dtype).sigmoid(), *data.draw(arrangements(len(own))))
        inputs.append(value.requires_grad_(data.draw(st.booleans())))
    inputs[0] = inputs[0].expand(torch.broadcast_shapes(inputs[0].shape, [1] * len(shape)))
    dim, other = data.draw(st.integers(-len(shape), len(shape) - 1)), data.draw(arrangements(len(shape)))
    compare(
        inputs, launches, dim, data.draw(st.sampled_from(["add", "clamp"])), arrange_grad=lambda t: arranged(t, *other)
    )


def test_the_stride_of_a_dimension_of_size_one_counts_as_in_pytorch(launches):
    compare([arranged(randn(1, 2), [1, 0]).expand(1, 1, 2), randn(2, 2), randn(2, 2).sigmoid()], launches, 0)


def test_an_input_that_the_caller_expanded_gets_a_gradient_for_each_element(launches):
    a, b, gate = operands((5, 8), (5, 1))
    compare([a[:1].expand(5, 8), b, gate.expand(5, 8)], launches)


@both
@pytest.mark.parametrize(("eps_mode", "expected"), [("clamp", [0.6, 0.8]), ("add", [0.268, 0.358])])
def test_tiny_rows(eps_mode, expected):
    row = tensor([[3e-7, 4e-7]])
    assert_values(gate_blend_normalize(row, row, 0.3, eps_mode=eps_mode), expected, atol=5e-4)


@both
def test_half_precision_rows_neither_overflow_nor_give_nan():
    assert_values(normalize(tensor([[0, 0], [6e4, 6e4]], torch.float16)), [0, 0, 0.707, 0.707], atol=5e-4)


@both
def test_a_clamped_norm_is_a_constant_in_backward():
    x = tensor([[0, 0], [0.3, 0.4]], grad=True)
    normalize(x, eps=2.0).backward(tensor([[1, 2], [3, 4]]))
    assert_values(x.grad, [0.5, 1, 1.5, 2])


@pytest.mark.parametrize("length", [19, 20001])
def test_nan_stays_in_its_row(length):
    x = randn(3, length)
    x[1, -1] = math.nan
    assert normalize(x).isnan().sum(1).tolist() == [0, length, 0]


@both
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("gate_shape", [(), (4,)])
def test_the_dtype_is_pytorchs(autocast, gate_shape):
    a, gate = randn(3, 4, dtype=torch.bfloat16), randn(*gate_shape)
    with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
        assert normalize(a).dtype == F.normalize(a).dtype
        assert gate_blend_normalize(a, a, gate).dtype == reference(a, a, gate).dtype


@pytest.mark.parametrize("eps_mode", ["add", "clamp"])
def test_second_derivatives(eps_mode):
    function = functools.partial(gate_blend_normalize, eps_mode=eps_mode)
    assert torch.autograd.gradgradcheck(function, operands((2, 3), (3,), torch.float64), fast_mode=True)


def test_saved_tensors_may_come_back_with_other_strides():
    x, grad = randn(4, 3).t().requires_grad_(), randn(3, 4)
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved.contiguous(), lambda saved: saved):
        out = normalize(x)
    torch.testing.assert_close(*(torch.autograd.grad(y, x, grad) for y in (out, F.normalize(x))))


def test_other_norms_several_dimensions_and_empty_tensors_go_to_pytorch(monkeypatch, launches):
    x = randn(3, 4)
    assert torch.equal(normalize(x, p=1), F.normalize(x, p=1)) and normalize(x[:0]).shape == (0, 4)
    with pytest.raises(RuntimeError, match="along one dimension"):
        normalize(x, dim=(0, 1))
    monkeypatch.setenv("NORMFUSE_BACKEND", "auto")
    assert torch.equal(normalize(x, dim=(0, 1)), F.normalize(x, dim=(0, 1))) and not launches


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda: {"eps_mode": "max"}, ValueError, "eps_mode is 'max'"),
        (lambda: {"dim": 2}, IndexError, r"dim is 2, but must be in \[-2, 1\]"),
        (lambda: {"dim": 1.0}, TypeError, "dim is 1.0"),
        (lambda: {"eps": None}, TypeError, "eps is None"),
        (lambda: {"gate": None}, TypeError, "gate is None"),
        (lambda: {"gate": randn(2)}, RuntimeError, r"gate has shape \(2,\)"),
        (lambda: {"b": randn(3).long()}, RuntimeError, "b has dtype"),
        (lambda: {"b": torch.ones(3, device="meta")}, RuntimeError, "b is on meta"),
    ],
)
def test_bad_input_is_named(launches, change, error, message):
    with pytest.raises(error, match=message):
        gate_blend_normalize(**({"a": randn(2, 3), "b": randn(2, 3), "gate": randn(3)} | change()))
    assert not launches


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "gate_shape", "dim"),
    [
        ((70001, 33), None, 1), ((3000, 768), (768,), 1), ((700, 16383), (700, 1), 1), ((100, 131072), None, 1),
        ((90, 70000), (70000,), 1), ((2, 3000001), (), 1), ((16, 512, 28, 28), (512, 1, 1), 1), ((70001, 40), None, 0),
    ],
    ids=str,
)  # fmt: skip
def test_the_tuned_tiles_agree_with_float64(launches, shape, gate_shape, dim):
    compare(operands(shape, gate_shape, torch.bfloat16), launches, dim)


@pytest.mark.gpu
def test_programs_that_wait_for_each_other_finish_on_many_streams_at_once():
    x = randn(64, 2**18)
    expected, found = normalize(x), []
    torch.cuda.synchronize()
    for _ in range(16):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(2_000_000)
            found.append(normalize(x))
    torch.cuda.synchronize()
    assert all(torch.equal(out, expected) for out in found)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "gate_shape"), [((100, 131072), None), ((90, 70000), (70000,)), ((4, 2048, 14, 14), None)], ids=str
)
def test_a_wait_that_times_out_changes_no_bit(monkeypatch, fresh_plans, launches, shape, gate_shape):
    inputs, grad = operands(shape, gate_shape, torch.bfloat16), randn(*shape, dtype=torch.bfloat16)

    def results():
        out = gate_blend_normalize(*inputs, dim=1)
        return out, *torch.autograd.grad(out, inputs, grad)

    expected = results()
    make_waits_time_out(monkeypatch)
    assert all(map(torch.equal, results(), expected))
    assert sum(launch.argument("WALK").route == "repair" for launch in launches) == 4


ON_16_CORES = """
import faulthandler, sys, torch, normfuse
faulthandler.dump_traceback_later(120, exit=True)
torch.autograd.set_multithreading_enabled(False)  # The green context is current on this thread alone.
inputs = [torch.rand(8, 2**18, device="cuda", requires_grad=True) for _ in range(3)]
grad = torch.randn_like(inputs[0])

def results():
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    out = normfuse.gate_blend_normalize(*leaves)
    found = out, *torch.autograd.grad(out, leaves, grad)
    torch.cuda.current_stream().synchronize()
    return found

expected = results()
try:
    context = torch.cuda.green_contexts.GreenContext.create(num_sms=16, device_id=0)
except (AttributeError, RuntimeError) as error:
    print(error)
    sys.exit(77)
context.set_context()
found = results()
context.pop_context()
assert all(map(torch.equal, found, expected))
"""


@pytest.mark.gpu
def test_a_row_of_64_chunks_finishes_on_a_stream_with_16_cores():
    result = run_python("-c", ON_16_CORES, NORMFUSE_BACKEND="triton")
    if result.returncode == 77:
        pytest.skip(f"no green context: {result.stdout}")
    assert result.returncode == 0, result.stderr[-3000:]


@pytest.mark.large
def test_more_than_2_to_the_31_elements():
    x = torch.zeros(2**23 + 16, 256, dtype=torch.bfloat16, device=DEVICE)
    x[-1] = 1
    out = normalize(x.requires_grad_())
    grad = torch.zeros_like(out)
    grad[-1, 0], grad[-1, 1] = 1, -1
    out.backward(grad)
    assert (out[-1] == 0.0625).all() and not out[:-1].any()
    assert torch.equal(x.grad[-1], grad[-1] / 16) and not x.grad[:-1].any()


@pytest.mark.gpu
@pytest.mark.parametrize("length", [33, 5001, 70000])
def test_inputs_large_enough_to_be_prefetched(launches, length):
    inputs = [randn(2**22 // length, length, dtype=torch.bfloat16).requires_grad_() for _ in range(3)]
    compare_function(
        normfuse.gate_blend_normalize, lambda a, b, gate: F.normalize(gate * a + (1 - gate) * b), inputs, launches
    )
